//! A store and an inbox on redb, and a publisher to a file, from the public API alone. Running it puts
//! them through the conformance suites:
//! `cargo run -p txoutbox-examples --features custom --bin custom-adapters`.

mod inbox;
mod publisher;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};
use txoutbox::{BoxError, Error, ErrorKind, Event};
use txoutbox_testkit::{check_inbox, check_publisher, check_store};

use crate::inbox::RedbInbox;
use crate::publisher::FilePublisher;
use crate::store::RedbStore;

const JOBS: TableDefinition<&str, u64> = TableDefinition::new("jobs");

/// An event as these adapters write it down.
#[derive(Clone, Serialize, Deserialize)]
struct Written {
    id: String,
    topic: String,
    key: Option<String>,
    event_type: Option<String>,
    headers: BTreeMap<String, String>,
    payload: Option<Vec<u8>>,
}

impl From<&Event> for Written {
    fn from(event: &Event) -> Self {
        Self {
            id: event.id().into(),
            topic: event.topic().into(),
            key: event.key().map(Into::into),
            event_type: event.event_type().map(Into::into),
            headers: event.headers().clone(),
            payload: event.payload().map(|payload| payload.to_vec()),
        }
    }
}

impl From<Written> for Event {
    fn from(written: Written) -> Self {
        let mut event = Event::new(written.id, written.topic).with_headers(written.headers);
        if let Some(key) = written.key {
            event = event.with_key(key);
        }
        if let Some(event_type) = written.event_type {
            event = event.with_event_type(event_type);
        }
        if let Some(payload) = written.payload {
            event = event.with_payload(payload);
        }
        event
    }
}

/// redb blocks, so its work runs off the runtime.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, BoxError> + Send + 'static,
) -> txoutbox::Result<T> {
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    result.map_err(|cause| Error::new(ErrorKind::Other, "redb failed").with_source(cause))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let database = Arc::new(Database::create(folder.path().join("example.redb"))?);

    let enqueue = async |messages| {
        let transaction = database.begin_write().unwrap();
        RedbStore::enqueue(&transaction, messages).unwrap();
        transaction.commit().unwrap();
    };
    check_store(RedbStore(Arc::clone(&database)), enqueue).await;
    println!("the store conforms");

    let work = async |transaction: &mut redb::WriteTransaction, name: &str| {
        let mut jobs = transaction.open_table(JOBS).unwrap();
        let count = jobs.get(name).unwrap().map_or(0, |count| count.value());
        jobs.insert(name, count + 1).unwrap();
    };
    let count = async |name: &str| {
        let jobs = database.begin_read().unwrap().open_table(JOBS).unwrap();
        jobs.get(name).unwrap().map_or(0, |count| count.value() as usize)
    };
    check_inbox(RedbInbox(Arc::clone(&database)), work, count).await;
    println!("the inbox conforms");

    let path = folder.path().join("events.jsonl");
    let mut seen = 0;
    let receive = async || {
        let text = std::fs::read_to_string(&path).unwrap();
        let lines = text.split_inclusive('\n').skip(seen).filter(|line| line.ends_with('\n'));
        let events: Vec<Event> =
            lines.map(|line| serde_json::from_str::<Written>(line).unwrap().into()).collect();
        seen += events.len();
        events
    };
    check_publisher(FilePublisher::create(&path)?, "orders", receive).await;
    println!("the publisher conforms");
    Ok(())
}
