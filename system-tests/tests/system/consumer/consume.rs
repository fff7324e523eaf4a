//! `outbox consume`, and the operator's commands on a consumer.

use serde_json::json;
use txoutbox::Event;

use crate::support::{Db, Endpoint, assert_complete_and_ordered, eventually, texts, unique};

async fn an_operator_finds_and_mends_a_consumers_events(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.fill("orders", 0..30, 3).await;
    db.run("relay --publish inbox:billing,shipping --until-empty").await.ok();
    db.receive(
        "billing",
        [Event::new("Their/ID", "orders").with_payload("4").with_header("binary", "\u{1} ")],
    )
    .await;
    endpoint.refuse("4", 422);
    let consume = format!("consume --consumer billing --publish {} --until-empty", endpoint.url);
    db.run(&consume).await.ok();
    assert_eq!(endpoint.events().len(), 21);

    let counts = |status: &serde_json::Value| json!([status["pending"], status["held"], status["dead"]]);
    let status = db.run("status --json").await.json();
    assert_eq!(
        [&status, &status["consumers"][0], &status["consumers"][1]].map(counts),
        [[0, 0, 0], [8, 8, 2], [30, 0, 0]].map(|row| json!(row))
    );
    assert!(db.run("status").await.ok().contains("shipping"));
    db.run("status --consumer billing --max-dead 1").await.fails(1, "2 dead");
    db.run("status --max-dead 1").await.fails(1, r#""billing": 2 dead"#);
    let of_the_outbox = db.run("retry --key k1").await;
    assert!(of_the_outbox.stderr.contains("add --consumer NAME"), "{of_the_outbox:?}");
    assert_eq!(of_the_outbox.ok(), "0 retried\n");
    for command in ["status", "migrate"] {
        db.run(&format!("{command} --table outbox_received")).await.fails(1, "has the consumers' events");
    }
    db.run("status --consumer biling").await.fails(1, r#"["billing", "shipping"]"#);
    assert!(
        db.run("doctor --consumer billing").await.fails(1, "1 of").stdout.contains("no consumer is running")
    );
    let dead = db.run("list --consumer billing --state dead --json").await.json();
    assert_eq!((&dead[0]["event_id"], &dead[1]["held"]), (&json!("Their/ID"), &json!(8)));
    assert_eq!(db.run("show --consumer billing Their/ID --json").await.json()["payload"], "4");
    db.run("show --consumer shipping Their/ID").await.fails(1, "no event");
    db.run("replay --consumer billing --all").await.fails(2, "none to replay");
    assert_eq!(
        db.run("list --consumer shipping --key k1 --since 1h --topic orders --json")
            .await
            .json()
            .as_array()
            .unwrap()
            .len(),
        10
    );

    endpoint.answer(|_| 200);
    db.run("pause orders --consumer billing").await.ok();
    let id = dead[1]["event_id"].as_str().unwrap().to_uppercase();
    assert_eq!(db.run(&format!("retry --consumer billing {id}")).await.ok(), "1 retried\n");
    db.run(&format!("{consume} --max-runtime 1s")).await.fails(1, "messages remain");
    assert_eq!(db.received("billing").load().await.unwrap().runnable_rows, 0);
    db.run("resume orders --consumer billing").await.ok();
    db.run(&consume).await.ok();
    assert_complete_and_ordered(&endpoint.take(), 30, 3);
    db.run("retry --consumer billing --all").await.ok();
    db.run(&consume).await.ok();
    assert_eq!(endpoint.take()[0].header("binary"), Some("%01%20"));
    assert_eq!(db.run("discard --consumer shipping --key k0 --state all").await.ok(), "10 discarded\n");
    assert_eq!(db.count("outbox_received").await, 20);
}
on_every_database!(an_operator_finds_and_mends_a_consumers_events);

async fn a_service_that_only_consumes_needs_no_rights_on_the_outbox(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let role = unique("role");
    let grantee = db.pick([role.clone(), format!("{role}@'127.0.0.1'"), String::new()]);
    db.sql(&db.pick([
        format!("CREATE ROLE {role} LOGIN PASSWORD 's'"),
        format!("CREATE USER {grantee} IDENTIFIED BY 's'"),
        String::new(),
    ]))
    .await;
    let mut url = url::Url::parse(&db.url).unwrap();
    url.set_username(&role).and(url.set_password(Some("s"))).unwrap();
    for (rights, table) in [
        ("SELECT", "schema"),
        ("SELECT", "consumer_pauses"),
        ("SELECT, INSERT", "consumers"),
        ("SELECT", "expiries"),
        ("SELECT, INSERT", "claims"),
        ("SELECT, INSERT", "gaps"),
        ("SELECT, INSERT", "inbox"),
        ("SELECT, INSERT, UPDATE, DELETE", "consumer_relays"),
        ("SELECT, INSERT, UPDATE, DELETE", "received"),
    ] {
        db.sql(&format!("GRANT {rights} ON outbox_{table} TO {grantee}")).await;
    }
    assert!(
        db.run(&format!("doctor --consumer c --database {url}"))
            .await
            .fails(1, "problem")
            .stdout
            .contains("outbox_streams")
    );
    db.sql(&format!("GRANT SELECT, INSERT, UPDATE ON outbox_streams TO {grantee}")).await;
    db.run(&format!("migrate --database {url}")).await.ok();

    let brokers = crate::support::variable("TEST_NATS_URL");
    let topic = crate::support::brokers::NatsTopic::new(&brokers).await;
    let topic = crate::support::brokers::Topic::name(&topic);
    db.fill(topic, 0..5, 1).await;
    db.run(&format!("relay --publish {brokers} --until-empty")).await.ok();
    db.run(&format!(
        "consume --consumer c --from {brokers} --topic {topic} --publish {} --until-empty --database {url}",
        endpoint.url
    ))
    .await
    .ok();
    assert_complete_and_ordered(&endpoint.events(), 5, 1);

    let as_role = Db::connect(db.kind, url.as_str(), tempfile::tempdir().unwrap());
    let intake = txoutbox::Intake::new([as_role.received("c")]);
    let foreign = txoutbox::Event::new("another producer's id", "t");
    txoutbox::Publisher::publish(&intake, &foreign).await.expect("those rights are enough to claim an id");
}
on!([postgres, mysql, mariadb]: a_service_that_only_consumes_needs_no_rights_on_the_outbox);

async fn a_crash_repeats_only_the_request_that_was_open(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.receive("c", (0..4).map(|n| Event::new(n.to_string(), "t").with_key("k").with_payload(n.to_string())))
        .await;
    endpoint.refuse("2", Endpoint::HANG);
    let command = format!("consume --consumer c --publish {} --lease 1s --max-attempts 1", endpoint.url);
    let consumer = db.spawn(&format!("{command} --listen 127.0.0.1:0"));
    eventually("two have markers", async || db.count("outbox_inbox").await == 2).await;
    let age = r#"outbox_oldest_pending_seconds{outbox="outbox",consumer="c"}"#;
    eventually("the age of its oldest event is a metric", async || consumer.metric(age).await > 0.0).await;
    assert_eq!(consumer.get("/readyz").await.0, 200);
    drop(consumer);
    endpoint.answer(|_| 200);
    db.run(&format!("{command} --until-empty")).await.ok();
    assert_eq!(texts(&endpoint.events()), ["0", "1", "2", "3"]);
}

async fn wrong_usage_is_named(db: Db) {
    let db = db.migrated().await;
    for (arguments, cause) in [
        ("consume --publish stdout:", "--consumer NAME"),
        ("consume --consumer c", "--publish"),
        ("consume --consumer c --publish stdout: --topic t", "need --from"),
        ("consume --consumer c --publish stdout: --from kafka://127.0.0.1:1", "--topic"),
        ("consume --consumer c --publish stdout: --from http://127.0.0.1:1 --topic t", "--from must be"),
        ("consume --consumer c --publish stdout: --from sqs:// --topic t --start latest", "no history"),
        (
            "consume --consumer c --publish stdout: --from kafka://127.0.0.1:1?enable.auto.offset.store=true --topic t",
            "void a guarantee",
        ),
        (
            "consume --consumer c --publish stdout: --from kafka://127.0.0.1:1?auto.offset.reset=error --topic t",
            "earliest or latest",
        ),
        ("consume --consumer c --publish stdout: --retention 1d", "is for `outbox relay`"),
        ("consume --consumer c --publish stdout: --source cdc", "is for `outbox relay`"),
        ("consume --consumer c --publish stdout: --concurrency 0", "concurrency"),
        ("consume --consumer c --publish inbox:c", "itself"),
        ("relay --publish inbox:a,,b", "empty"),
        ("relay --publish stdout: --consumer c", "no --consumer"),
        ("show not-a-uuid", "UUID"),
    ] {
        db.run(arguments).await.fails(2, cause);
    }
}
on!([sqlite]: a_crash_repeats_only_the_request_that_was_open, wrong_usage_is_named);

async fn the_test_of_a_write_leaves_nothing_and_notices_a_full_disk(db: Db) {
    use txoutbox::consumer::Received;

    let db = db.migrated().await;
    with_pool!(db, |outbox, pool| {
        let received = outbox.received(pool.clone(), "c");
        received.try_writing().await.unwrap();
        assert_eq!(db.count("outbox_received").await, 0);
        assert_eq!(db.count("outbox_streams").await, 0);

        if db.kind == crate::support::Kind::Postgres {
            db.sql(
                "CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS \
                 $$ BEGIN RAISE 'no space left' USING ERRCODE = 'disk_full'; END $$; \
                 CREATE TRIGGER full_disk BEFORE INSERT ON outbox_received FOR EACH ROW EXECUTE FUNCTION full_disk()",
            )
            .await;
            let error = received.try_writing().await.unwrap_err();
            assert_eq!(error.kind(), txoutbox::ErrorKind::Unavailable);
        }
    });
}
on_every_database!(the_test_of_a_write_leaves_nothing_and_notices_a_full_disk);
