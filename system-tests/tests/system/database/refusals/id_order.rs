//! Key order rests on ids that rise, so nothing is sent from a table whose ids may not.

use txoutbox::Event;
use txoutbox::consumer::Received;
use txoutbox::postgres::{Fleet, PgOutbox, Severity};
use txoutbox_testkit::drain;

use crate::support::{Db, Endpoint, eventually, texts};

const RELAY: &str = "relay --publish stdout: --until-empty";
const CONSUME: &str = "consume --consumer c --publish stdout: --until-empty";

async fn a_sequence_whose_ids_may_not_rise_is_refused(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..3, 1).await;
    db.receive("c", ["0", "1", "2"].map(|id| Event::new(id, "t"))).await;
    for (table, command) in [("outbox", RELAY), ("outbox_received", CONSUME)] {
        for setting in ["CACHE 20", "INCREMENT -1", "CYCLE", "RESTART"] {
            db.sql(&format!("ALTER SEQUENCE {table}_id_seq {setting}")).await;
            let refused = db.run(command).await.fails(1, "order");
            assert_eq!(refused.stdout, "", "{setting}");
            let (_, fix) = refused.stderr.rsplit_once("; run ").unwrap();
            db.sql(fix.lines().next().unwrap()).await;
        }
        assert_eq!(db.run(command).await.ok().lines().count(), 3);
    }
}

async fn a_sequence_that_gets_a_cache_stops_a_running_relay_before_it_sends(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let relay = db.spawn(&format!("relay --publish {}", endpoint.url));
    db.fill("t", 0..1, 1).await;
    endpoint.receives(1).await;
    db.sql("ALTER SEQUENCE outbox_id_seq CACHE 20").await;
    db.fill("t", 1..2, 1).await;
    eventually("it stops or sends", async || endpoint.events().len() > 1 || relay.log().contains("CACHE 1"))
        .await;
    assert_eq!(texts(&endpoint.events()), ["0"]);
    relay.wait().await.fails(1, "CACHE 1");
}

async fn the_user_can_vouch_for_the_ids(db: Db) {
    let db = db.migrated().await;
    db.sql("ALTER SEQUENCE outbox_id_seq CACHE 20; ALTER SEQUENCE outbox_received_id_seq CACHE 20").await;
    db.fill("t", 0..1, 1).await;
    db.receive("c", [Event::new("0", "t")]).await;
    let outbox = PgOutbox::default().trust_id_order();
    assert_eq!(drain(Fleet::new(db.pg().clone()).store(&outbox)).await.len(), 1);
    assert_eq!(drain(outbox.received(db.pg().clone(), "c").store()).await.len(), 1);
    let findings = outbox.doctor(db.pg()).await.unwrap();
    assert_eq!(
        findings.iter().find(|finding| finding.check == "sequence").unwrap().severity,
        Severity::Warning
    );
}

on!([postgres]:
    the_user_can_vouch_for_the_ids,
    a_sequence_whose_ids_may_not_rise_is_refused,
    a_sequence_that_gets_a_cache_stops_a_running_relay_before_it_sends,
);
