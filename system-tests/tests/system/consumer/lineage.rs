//! What a handler's messages get from its event.

use txoutbox::{Enqueue, Event, Message, State, Uuid};
use txoutbox_testkit::{consume, enqueued};

use crate::support::Db;

async fn one<Tx, O: Enqueue<Tx>>(tx: &mut Tx, State(outbox): State<O>, _: Event) -> txoutbox::Result<()> {
    let next = || Message::new("next", "").key("k");
    outbox.enqueue(tx, next()).await?;
    outbox.enqueue_all(tx, vec![next(), next()]).await.map(drop)
}

async fn many<Tx, O: Enqueue<Tx>>(
    tx: &mut Tx,
    State(outbox): State<O>,
    events: Vec<Event>,
) -> txoutbox::Result<()> {
    for event in &events {
        outbox.enqueue_all(tx, vec![Message::new("next", "").key("k").caused_by(event); 3]).await?;
    }
    Ok(())
}

async fn handle(db: &Db, name: &str, cause: &Message, in_batches: bool) -> Vec<Event> {
    with_pool!(db, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), name).with_state(outbox.clone());
        let consumer = with_handler(consumer, outbox, in_batches);
        assert!(consume(consumer, [cause.clone()]).await.is_empty());
    });
    enqueued(&db.store()).await
}

fn with_handler<I, O>(consumer: txoutbox::Consumer<I>, _: &O, in_batches: bool) -> txoutbox::Consumer<I>
where
    I: txoutbox::Inbox<Transaction: 'static> + 'static,
    O: Enqueue<I::Transaction> + Clone + 'static,
{
    if in_batches {
        consumer.on_batch(many::<I::Transaction, O>)
    } else {
        consumer.on(one::<I::Transaction, O>)
    }
}

fn ids(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::id).collect()
}

async fn a_handler_that_runs_again_after_a_restore_enqueues_the_same_ids(db: Db) {
    let db = db.migrated().await;
    let cause = Message::new("t", "").event_id(Uuid::now_v7());
    let first = handle(&db, "c", &cause, false).await;
    for in_batches in [false, true] {
        db.sql("DELETE FROM outbox; DELETE FROM outbox_inbox").await;
        assert_eq!(ids(&handle(&db, "c", &cause, in_batches).await), ids(&first));
    }

    // An operator who deletes only the marker wants new effects. Another consumer has its own.
    db.sql("DELETE FROM outbox_inbox").await;
    assert_eq!(handle(&db, "c", &cause, false).await.len(), 6);
    db.sql("DELETE FROM outbox").await;
    assert!(ids(&handle(&db, "other", &cause, false).await).iter().all(|id| !ids(&first).contains(id)));
}

async fn a_correlation_id_passes_on_and_can_be_listed(db: Db) {
    let db = db.migrated().await;
    let root = db.enqueue([Message::new("t", ""), Message::new("unrelated", "")]).await[0];
    let children = handle(&db, "c", &Message::new("t", "").event_id(root), false).await.split_off(2);
    let root = root.to_string();
    assert_eq!((children[0].correlation_id(), children[0].causation_id()), (&*root, Some(&*root)));

    let child =
        Message::new("next", "").event_id(children[0].id().parse().unwrap()).header("Correlation-Id", &root);
    let grandchild = handle(&db, "c", &child, false).await.pop().unwrap();
    assert_eq!((grandchild.correlation_id(), grandchild.causation_id()), (&*root, Some(children[0].id())));

    db.receive("next", enqueued(&db.store()).await).await;
    for whose in ["", "--consumer next"] {
        let listed = db.run(&format!("list {whose} --correlation-id {root} --json")).await.json();
        assert_eq!(listed.as_array().unwrap().len(), 7, "{whose}");
    }
}

on_every_database!(
    a_handler_that_runs_again_after_a_restore_enqueues_the_same_ids,
    a_correlation_id_passes_on_and_can_be_listed,
);
