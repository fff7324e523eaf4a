use std::sync::Arc;

use redb::{Database, TableDefinition, WriteTransaction};
use txoutbox::inbox::Marker;
use txoutbox::{Inbox, Result, async_trait};

use crate::blocking;

const MARKERS: TableDefinition<(&str, &str), ()> = TableDefinition::new("markers");
const VERSIONS: TableDefinition<(&str, &str), i64> = TableDefinition::new("versions");

/// redb has one writer at a time, so a second consumer waits for the first as the contract asks.
pub(crate) struct RedbInbox(pub Arc<Database>);

#[async_trait]
impl Inbox for RedbInbox {
    type Transaction = WriteTransaction;

    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<WriteTransaction>> {
        let database = Arc::clone(&self.0);
        let consumer = marker.consumer.to_owned();
        let event_id = marker.event_id.to_owned();
        let gate = marker.gate.map(|(key, version)| (key.to_owned(), version));
        blocking(move || {
            let transaction = database.begin_write()?;
            let mut new = transaction.open_table(MARKERS)?.insert((&*consumer, &*event_id), ())?.is_none();
            if let Some((key, version)) = gate {
                new &= transaction
                    .open_table(VERSIONS)?
                    .insert((&*consumer, &*key), version)?
                    .is_none_or(|last| last.value() < version);
            }
            Ok(new.then_some(transaction))
        })
        .await
    }

    async fn commit(&self, transaction: WriteTransaction) -> Result<()> {
        blocking(move || Ok(transaction.commit()?)).await
    }
}
