//! The relay's reads.

use std::collections::HashSet;

use txoutbox_core::Result;
use txoutbox_core::store::{Key, Lease, Leases, Read, RowId, Shards};

use super::rows::{Found, id_and_stamp};
use crate::database::Database;
use crate::holes;
use crate::owner::Owner;
use crate::statement::{Hole, Value};
use crate::version::Version;

/// The `due_topic` of scheduled rows, and of retries, until their time comes. Looking for due rows visits
/// each value of that column, so it would slow down if thousands of topics each had one that waits.
pub(crate) const SHELVES: [&[u8]; 2] = [b"", b"\x01"];

/// The first held row of a key, or a keyless row, that is due.
pub(crate) struct DueHead {
    pub id: i64,
    pub key: Option<Key>,
    pub delayed: bool,
}

/// The first held row of a key.
pub(crate) struct Head {
    pub id: i64,
    pub key: Key,
    pub shard: u8,
    /// Otherwise it is dead.
    pub parked: bool,
    pub timed: bool,
}

/// `shards` is NULL for all of them, and `skip` has stamps.
fn wanted<'a>(read: &Read, more: &[Hole<'a>]) -> Vec<Hole<'a>> {
    let shards = (read.shards != Shards::ALL).then(|| Value::each(read.shards.iter(), i64::from));
    let skip = (!read.skip.is_empty()).then(|| Value::each(&read.skip, |&id| id_and_stamp(id).1));
    [&holes![shards, skip], more].concat()
}

impl<D: 'static> Database<D> {
    /// The first `limit` fresh rows, with the contents of those that have at most `share` bytes.
    pub(crate) async fn fresh(
        &self,
        read: &Read,
        limit: usize,
        share: usize,
        own: &[Hole<'_>],
    ) -> Result<Vec<Found>> {
        let holes = wanted(read, &[&holes![limit, share], own].concat());
        self.select("fresh", &holes, |record| Found::decode(record, share, &self.owner)).await
    }

    /// Whether [`fresh`](Self::fresh) would find a row. It is cheaper to plan.
    pub(crate) async fn any_fresh(&self, read: &Read, own: &[Hole<'_>]) -> Result<bool> {
        self.exists("any_fresh", &wanted(read, own)).await
    }

    /// These rows, with the readiness that they have as held ones.
    pub(crate) async fn rows_by_id(&self, ids: Vec<i64>, share: usize) -> Result<Vec<Found>> {
        let holes = holes![count = ids.len(), id = ids, share];
        self.select("rows_by_id", &holes, |record| Found::decode(record, share, &self.owner)).await
    }

    /// Each `due_topic` that has a due row.
    pub(crate) async fn due_topics(&self) -> Result<Vec<Key>> {
        self.column("due_topics", &[]).await
    }

    pub(crate) async fn due_heads(&self, read: &Read, topics: &[Key], limit: usize) -> Result<Vec<DueHead>> {
        let holes = wanted(read, &holes![topics = Value::each(topics, Key::as_bytes), limit]);
        self.select("due_heads", &holes, |record| {
            Ok(DueHead {
                id: record.get("id")?,
                key: record.get("held_key")?,
                delayed: record.get("is_delayed")?,
            })
        })
        .await
    }

    /// Returns those of the rows that no open transaction has cancelled.
    pub(crate) async fn uncancelled(&self, ids: Vec<i64>) -> Result<Vec<i64>> {
        self.column("uncancelled", &holes![count = ids.len(), id = ids]).await
    }

    /// Returns those of the rows that no longer exist.
    pub(crate) async fn deleted(&self, rows: &[RowId]) -> Result<Vec<RowId>> {
        // A consumer's discard leaves a marker, which stops the handler.
        if rows.is_empty() || self.owner != Owner::Outbox {
            return Ok(Vec::new());
        }
        let id_of = |row: &RowId| id_and_stamp(*row).0;
        let holes = holes![count = rows.len(), id = Value::each(rows, id_of)];
        let existing: HashSet<i64> = self.column("existing", &holes).await?.into_iter().collect();
        Ok(rows.iter().filter(|row| !existing.contains(&id_of(row))).copied().collect())
    }

    /// The first `limit` held rows of each key.
    pub(crate) async fn held_ids(&self, keys: &[Key], limit: usize) -> Result<Vec<i64>> {
        let holes =
            holes![key = Value::each(keys, Key::as_bytes), limit, count = keys.len().saturating_mul(limit)];
        self.column("held_ids", &holes).await
    }

    /// The heads of the next `limit` held keys, without reading the rows behind them.
    pub(crate) async fn heads(&self, after: Option<&Key>, limit: usize) -> Result<Vec<Head>> {
        self.select("heads", &holes![after = after.map(Key::as_bytes), limit], |record| {
            let id = record.get("id")?;
            let key = record.get("held_key")?;
            let shard = record.get("shard")?;
            Ok(Head { id, key, shard, parked: record.get("is_parked")?, timed: record.get("is_timed")? })
        })
        .await
    }

    /// Whether a fresh row of any shard has no delivery time in the future.
    pub(crate) async fn any_fresh_to_send(&self) -> Result<bool> {
        self.exists("any_fresh_to_send", &[]).await
    }

    /// The same, of the parked rows that have no key.
    pub(crate) async fn any_keyless_to_send(&self) -> Result<bool> {
        self.exists("any_keyless_to_send", &[]).await
    }

    /// The live leases and the paused topics, and the schema's version.
    pub(crate) async fn leases(&self) -> Result<(Leases, Version)> {
        let mut leases = Leases::default();
        let mut version = Version::NONE;
        self.select("leases", &[], |record| {
            if let Some(relay) = record.get::<Option<String>>("relay")? {
                let shards = Shards::from_bits(record.get::<i64>("shards")? as u64);
                match record.get("remaining")? {
                    Some(remaining) => {
                        let mut lease = Lease::new(relay, shards, remaining);
                        if self.owner != Owner::Outbox {
                            lease.role = record.get::<Option<String>>("role")?.unwrap_or_default();
                        }
                        leases.live.push(lease);
                    }
                    None => leases.abandoned = leases.abandoned | shards,
                }
            } else if let Some(topic) = record.get("paused")? {
                leases.paused_topics.push(topic);
            } else {
                version = Version::decode(record)?;
            }
            Ok(())
        })
        .await?;
        Ok((leases, version))
    }
}
