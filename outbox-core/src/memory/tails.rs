use std::collections::HashMap;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::Result;
use crate::store::{RowId, Tail, Tails};

/// The links of a [`MemoryStore`](super::MemoryStore). Like its rows, they are kept for ever.
#[derive(Debug, Default)]
pub(super) struct MemoryTails {
    tails: Mutex<HashMap<i64, (i64, String)>>,
    links: Mutex<HashMap<RowId, Vec<String>>>,
}

#[async_trait]
impl Tails for MemoryTails {
    fn place(&self, row: RowId) -> i64 {
        row.0 as i64
    }

    async fn tails(&self, key_hashes: &[i64]) -> Result<HashMap<i64, String>> {
        let tails = self.tails.lock();
        Ok(key_hashes.iter().filter_map(|hash| Some((*hash, tails.get(hash)?.1.clone()))).collect())
    }

    async fn links(&self, rows: &[RowId]) -> Result<Vec<String>> {
        let links = self.links.lock();
        Ok(rows.iter().filter_map(|row| links.get(row)).flatten().cloned().collect())
    }

    async fn write(&self, tails: &[Tail<'_>], links: &[(RowId, &str)]) -> Result<()> {
        let mut stored = self.tails.lock();
        for tail in tails {
            if stored.get(&tail.key_hash).is_none_or(|(place, _)| *place <= tail.place) {
                stored.insert(tail.key_hash, (tail.place, tail.link.to_owned()));
            }
        }
        let mut stored = self.links.lock();
        links.iter().for_each(|&(row, link)| stored.entry(row).or_default().push(link.to_owned()));
        Ok(())
    }
}
