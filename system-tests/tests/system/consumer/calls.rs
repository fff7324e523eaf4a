//! Handlers with no transaction.

use std::sync::Arc;

use tokio::sync::Barrier;
use txoutbox::{Event, Message, State};
use txoutbox_testkit::consume;

use super::handlers::{run_it, with_jobs};
use crate::support::Db;

/// That is more than any pool here has connections.
const CALLS: usize = 50;

async fn call(State(all): State<Arc<Barrier>>, event: Event) -> anyhow::Result<Event> {
    all.wait().await;
    Ok(event.with_payload("INSERT INTO jobs VALUES ('called')"))
}

async fn calls_hold_no_connection_and_their_second_steps_commit(db: Db) {
    let db = with_jobs(db).await;
    let messages = (0..CALLS).map(|key| Message::new("t", "").key(key.to_string()));
    let dead = with_pool!(db, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), "c").on_call_then(call, run_it);
        consume(consumer.with_state(Arc::new(Barrier::new(CALLS))), messages).await
    });
    assert!(dead.is_empty(), "{dead:?}");
    assert_eq!([db.count("jobs").await, db.count("outbox_inbox").await], [CALLS as i64; 2]);
}

on_every_database!(calls_hold_no_connection_and_their_second_steps_commit);
