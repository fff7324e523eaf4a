//! The plainest store that keeps the contract: every call reads all unpublished rows. One for
//! production would index fresh rows by id, held rows by key, and due rows by time.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use redb::{Database, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use txoutbox::store::{
    Change, Delivery, Key, Lease, Leases, Read, Readiness, Row, RowId, RowRef, Scope, Shards,
};
use txoutbox::{BoxError, Message, Result, Store, async_trait};

use crate::{Written, blocking};

const ROWS: TableDefinition<u64, &[u8]> = TableDefinition::new("rows");
const LAST_ID: TableDefinition<(), u64> = TableDefinition::new("last_id");
const LEASES: TableDefinition<&str, (u64, u128)> = TableDefinition::new("leases");

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    Fresh,
    Parked { due: Option<SystemTime> },
    Dead { hold: bool },
}

#[derive(Serialize, Deserialize)]
struct Stored {
    event: Written,
    key: Option<String>,
    not_before: SystemTime,
    stage: Stage,
    version: u32,
    attempts: u32,
}

impl Stored {
    fn is_held(&self) -> bool {
        matches!(self.stage, Stage::Parked { .. } | Stage::Dead { hold: true })
    }
}

type Rows = BTreeMap<u64, Stored>;

pub(crate) struct RedbStore(pub Arc<Database>);

impl RedbStore {
    /// Enqueue belongs to the database's own transaction type, not to the trait.
    pub(crate) fn enqueue(transaction: &WriteTransaction, messages: Vec<Message>) -> Result<(), BoxError> {
        let mut last_id = transaction.open_table(LAST_ID)?;
        for message in messages {
            let row = message.into_row()?;
            let id = last_id.get(())?.map_or(1, |last| last.value() + 1);
            let not_before = match row.delivery {
                Some(Delivery::At(time)) => time,
                Some(Delivery::After(delay)) => SystemTime::now() + delay,
                None => SystemTime::now(),
            };
            let event = (&row.event).into();
            let key = row.effective_order_key().map(Into::into);
            save(
                transaction,
                id,
                &Stored { event, key, not_before, stage: Stage::Fresh, version: 0, attempts: 0 },
            )?;
            last_id.insert((), id)?;
        }
        Ok(())
    }

    async fn with_rows<T: Send + 'static>(
        &self,
        work: impl FnOnce(&WriteTransaction, Rows) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T> {
        let database = Arc::clone(&self.0);
        blocking(move || {
            let transaction = database.begin_write()?;
            let mut rows = Rows::new();
            for entry in transaction.open_table(ROWS)?.iter()? {
                let (id, json) = entry?;
                rows.insert(id.value(), serde_json::from_slice(json.value())?);
            }
            let result = work(&transaction, rows)?;
            transaction.commit()?;
            Ok(result)
        })
        .await
    }
}

fn save(transaction: &WriteTransaction, id: u64, row: &Stored) -> Result<(), BoxError> {
    transaction.open_table(ROWS)?.insert(id, &*serde_json::to_vec(row)?)?;
    Ok(())
}

/// The first held row of each key. A row with no key is its own.
fn heads(rows: &Rows) -> impl Iterator<Item = (&u64, &Stored)> {
    let mut seen = HashSet::new();
    rows.iter().filter(move |(_, row)| row.is_held() && row.key.as_ref().is_none_or(|key| seen.insert(key)))
}

fn hand_over<'a>(
    rows: impl Iterator<Item = (&'a u64, &'a Stored)>,
    read: &Read,
    readiness: impl Fn(&Stored) -> Readiness,
) -> Vec<Row> {
    let mut bytes = 0;
    let wanted = rows.filter(|(id, _)| read.shards.contains(0) && !read.skip.contains(&RowId((**id).into())));
    let rows = wanted.take(read.rows).map_while(|(&id, stored)| {
        let event = (bytes < read.bytes).then(|| txoutbox::Event::from(stored.event.clone()))?;
        bytes += event.size();
        let reference = RowRef { id: RowId(id.into()), version: stored.version };
        let mut row = Row::new(reference, 0, stored.key.as_ref().map(Key::new), Ok(event));
        row.readiness = readiness(stored);
        row.attempts = stored.attempts;
        row.age = stored.not_before.elapsed().unwrap_or_default();
        Some(row)
    });
    rows.collect()
}

#[async_trait]
impl Store for RedbStore {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        let claim = claim.cloned();
        self.with_rows(move |transaction, _| {
            let mut table = transaction.open_table(LEASES)?;
            let now = SystemTime::UNIX_EPOCH.elapsed()?;
            let mut live = Vec::new();
            if let Some(claim) = claim {
                table.insert(&*claim.relay, (claim.shards.bits(), (now + claim.ttl).as_nanos()))?;
            }
            table.retain(|_, (_, expiry)| expiry > now.as_nanos())?;
            for entry in table.iter()? {
                let (relay, (bits, expiry)) = entry.map(|(relay, lease)| (relay, lease.value()))?;
                live.push(Lease::new(
                    relay.value(),
                    Shards::from_bits(bits),
                    Duration::from_nanos_u128(expiry) - now,
                ));
            }
            Ok(Leases::new(live))
        })
        .await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let read = read.clone();
        self.with_rows(move |_, rows| {
            let held: HashSet<_> = heads(&rows).filter_map(|(_, row)| row.key.as_ref()).collect();
            Ok(hand_over(rows.iter().filter(|(_, row)| row.stage == Stage::Fresh), &read, |row| {
                match &row.key {
                    Some(key) if held.contains(key) => Readiness::Held,
                    None if row.not_before > SystemTime::now() => Readiness::NotDue,
                    _ => Readiness::Ready,
                }
            }))
        })
        .await
    }

    /// Runs of one row are allowed, and simplest.
    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        let read = read.clone();
        self.with_rows(move |_, rows| {
            let due_at = |row: &Stored| if let Stage::Parked { due } = row.stage { due } else { None };
            let is_due = |row: &Stored| due_at(row).is_some_and(|due| due <= SystemTime::now());
            let mut due: Vec<_> = heads(&rows)
                .filter(|(_, row)| is_due(row) && !read.skip_topics.contains(&row.event.topic))
                .collect();
            due.sort_by_key(|(_, row)| due_at(row));
            Ok(hand_over(due.into_iter(), &read, |_| Readiness::Ready))
        })
        .await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let changes = changes.to_vec();
        self.with_rows(move |transaction, mut rows| {
            for (reference, change) in changes {
                let id = reference.id.0 as u64;
                let now = SystemTime::now();
                let Some(row) = rows.get_mut(&id).filter(|row| row.version == reference.version) else {
                    continue;
                };
                match change {
                    Change::Published => {
                        rows.remove(&id);
                        transaction.open_table(ROWS)?.remove(id)?;
                        continue;
                    }
                    Change::Park { .. } if row.stage != Stage::Fresh => continue,
                    Change::Park { due } => {
                        row.stage = Stage::Parked { due: due.then(|| row.not_before.max(now)) }
                    }
                    Change::Retry { after, counted, .. } => {
                        row.stage = Stage::Parked { due: Some(now + after) };
                        row.version += 1;
                        row.attempts += u32::from(counted);
                    }
                    Change::Dead { hold, .. } => {
                        (row.stage, row.version, row.attempts) =
                            (Stage::Dead { hold }, row.version + 1, row.attempts + 1)
                    }
                }
                save(transaction, id, row)?;
            }
            Ok(())
        })
        .await
    }

    /// Unblocking more keys than were asked for does no harm.
    async fn unblock(&self, _: &Scope) -> Result<()> {
        self.with_rows(|transaction, mut rows| {
            let blocked = heads(&rows).filter(|(_, row)| row.stage == Stage::Parked { due: None });
            for id in blocked.map(|(id, _)| *id).collect::<Vec<_>>() {
                let row = rows.get_mut(&id).ok_or("it was just read")?;
                row.stage = Stage::Parked { due: Some(SystemTime::now()) };
                save(transaction, id, row)?;
            }
            Ok(())
        })
        .await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.with_rows(|_, rows| {
            let mut next = rows.iter().filter(|(_, row)| row.stage == Stage::Fresh).chain(heads(&rows));
            Ok(next.all(|(_, row)| {
                row.not_before > SystemTime::now() || matches!(row.stage, Stage::Dead { .. })
            }))
        })
        .await
    }

    fn shard_count(&self) -> u8 {
        1
    }
}
