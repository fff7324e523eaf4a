//! `outbox reconcile`, as the end of a test that has compared the two ends in its own way.

use serde_json::Value;
use txoutbox::Event;

use super::{Db, Kind, Output};

/// Reconciles all that `writer` has published until now.
pub(crate) async fn reconcile(writer: &Db, inbox: &Db, consumer: &str, options: &str) -> Output {
    let sides = format!("--consumer {consumer} --consumer-database {}", inbox.url);
    writer.run(&format!("reconcile {sides} --until 0s {options}")).await
}

/// The numbers of applied, waiting, skipped, discarded and missing events in a JSON result.
pub(crate) fn accounts(result: &Value) -> [i64; 5] {
    ["applied", "waiting", "skipped", "discarded", "missing"].map(|name| result[name].as_i64().unwrap())
}

/// `reconcile` finds the consumer's topics by itself, and just `applied` events on them, none of which is in doubt.
/// Call it when both sides have drained.
pub(crate) async fn assert_reconciled(writer: &Db, inbox: &Db, consumer: &str, applied: i64) {
    assert_all_applied(&reconcile(writer, inbox, consumer, "--json").await.json(), applied);
}

/// The same for a test that reads the broker itself. What it has read becomes the markers of a new database.
pub(crate) async fn assert_reconciled_with(writer: &Db, topic: &str, arrived: &[Event], applied: i64) {
    let inbox = Db::new(Kind::Sqlite).await;
    for events in arrived.chunks(1000) {
        inbox.received("reader").mark(&Vec::from_iter(events.iter().map(Event::id))).await.unwrap();
    }
    let options = format!("--topic {topic} --json");
    assert_all_applied(&reconcile(writer, &inbox, "reader", &options).await.json(), applied);
}

#[track_caller]
fn assert_all_applied(result: &Value, applied: i64) {
    assert!(applied > 0, "there is nothing to reconcile");
    assert_eq!(accounts(result), [applied, 0, 0, 0, 0], "{result}");
    assert!(result["not_covered"].as_object().unwrap().values().all(|count| count == 0), "{result}");
}
