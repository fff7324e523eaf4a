//! An outbox's tails, and the links that its rows keep.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use async_trait::async_trait;
use txoutbox_core::Result;
use txoutbox_core::store::{RowId, Tail, Tails};

use crate::after_publish::AfterPublish;
use crate::dialect::Dialect;
use crate::holes;
use crate::operations::{epoch_micros, id_and_stamp, period_of};
use crate::record::Record;
use crate::statement::Value;
use crate::store::SqlStore;

/// The links of so many ids share a row, which makes them cheap to write.
const GROUP: i64 = 16;

fn group_of(row: RowId) -> i64 {
    id_and_stamp(row).0.div_euclid(GROUP)
}

#[async_trait]
impl<D: Dialect> Tails for SqlStore<D> {
    fn place(&self, row: RowId) -> i64 {
        id_and_stamp(row).0
    }

    async fn tails(&self, key_hashes: &[i64]) -> Result<HashMap<i64, String>> {
        let holes = holes![key_hash = key_hashes.to_vec(), count = key_hashes.len()];
        let decode = |record: &mut Record| Ok((record.get("key_hash")?, record.get("link")?));
        Ok(self.database.select("tails", &holes, decode).await?.into_iter().collect())
    }

    async fn links(&self, rows: &[RowId]) -> Result<Vec<String>> {
        let groups = BTreeSet::from_iter(rows.iter().copied().map(group_of));
        let texts: Vec<String> =
            self.database.column("links", &holes![id_group = Vec::from_iter(groups)]).await?;
        Ok(texts.iter().flat_map(|text| text.lines()).map(str::to_owned).collect())
    }

    async fn write(&self, tails: &[Tail<'_>], links: &[(RowId, &str)]) -> Result<()> {
        let mut groups = BTreeMap::<_, String>::new();
        // A row that is deleted cannot be replayed.
        for &(row, link) in links.iter().filter(|_| self.after_publish != AfterPublish::Delete) {
            groups.entry(group_of(row)).or_default().extend([link, "\n"]);
        }
        let now = epoch_micros(SystemTime::now());
        let holes = holes![
            key_hash = Value::each(tails, |tail| tail.key_hash),
            place = Value::each(tails, |tail| tail.place),
            link = Value::each(tails, |tail| tail.link),
            id_group = (!groups.is_empty()).then(|| Value::each(groups.keys(), |&group| group)),
            links = Value::each(groups.values(), String::as_str),
            now,
            period = period_of(now),
        ];
        self.database.pool.script(&self.database.sql("write_links", &holes)?).await
    }
}
