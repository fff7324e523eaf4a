//! The audit trail, and the operator's queries that the dashboard is built on.

use txoutbox::admin::{Action, Actor, Filter, Repair, State};
use txoutbox::{Event, Inbox, Message};

use super::record;
use crate::support::{Db, Endpoint, Kind, unique};

async fn every_action_is_recorded_and_an_erasure_leaves_no_key(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..2500, 1).await;
    let id = db.enqueue([Message::new("t", "secret payload").key("secret key")]).await[0];
    db.drain().await;
    for command in [
        "pause t",
        "pause t",
        "resume t",
        "replay --key k0 --reason é'\\",
        &format!("show {id}"),
        "retry --all",
        "discard --all --dry-run",
    ] {
        db.run(&format!("{command} --user ops")).await.ok();
    }
    db.run(&format!("pause t --reason {}", "x".repeat(1001))).await.fails(2, "over the limit");
    let admin = db.admin();
    let erasure = Filter::default().key("secret key").states(State::ALL);
    admin.event(id).await.unwrap().unwrap();
    admin
        .repair_as(&Actor::new("privacy").reason(" case 7\r\n"), Repair::Discard, &erasure, &|_| ())
        .await
        .unwrap();

    let commands = ["pause 1", "pause 0", "resume 1", "replay 2500 (é'\\)", "reveal 1", "retry 0"]
        .map(|line| format!("ops by command: {line}"));
    let library = [
        format!("{} by library: reveal 1", Actor::default().name),
        "privacy by library: discard 1 (case 7)".to_owned(),
    ];
    assert_eq!(record(&db, "").await, [&commands[..], &library].concat());
    let all = db.run("audit").await.ok();
    assert!(
        all.contains(&format!("event {id}")) && all.contains("one key") && !all.contains("secret"),
        "{all}"
    );
    let newest = admin.audit(None, 2).await.unwrap();
    assert_eq!(admin.audit(Some(newest[1].id), 1).await.unwrap()[0].action, Action::Retry);
}

async fn a_change_whose_record_fails_is_not_made(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..1, 1).await;
    db.receive("c", [Event::new("1", "t")]).await;
    db.sql(db.pick([
        "ALTER TABLE outbox_audit ADD CHECK (changed < 0)",
        "ALTER TABLE outbox_audit ADD CHECK (changed < 0)",
        "CREATE TRIGGER refuse BEFORE INSERT ON outbox_audit BEGIN SELECT RAISE(ABORT, 'no'); END",
    ]))
    .await;
    let by = Actor::new("ops");
    let all = Filter::default().states(State::ALL);
    let consumer: Box<dyn txoutbox::Admin> =
        with_pool!(db, |outbox, pool| Box::new(outbox.received(pool.clone(), "c").admin()));
    for admin in [db.admin(), consumer] {
        let event_id = admin.list(&all, None, 1).await.unwrap().remove(0).event_id;
        admin.repair_as(&by, Repair::Discard, &all, &|_| ()).await.unwrap_err();
        admin.set_paused_as(&by, "t", true).await.unwrap_err();
        admin.reveal(&by, &event_id).await.unwrap_err();
        let status = admin.status().await.unwrap();
        assert_eq!((status.backlog.pending, status.topics[0].paused), (1, false));
    }
    assert_eq!(db.count("outbox_inbox").await, 0);
}

async fn failures_are_grouped_and_a_blocker_is_found(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.fill("t", 0..9, 3).await;
    endpoint.answer(|event| if event.key() == Some("k0") { 400 } else { 422 });
    db.run(&format!("relay --publish {} --until-empty", endpoint.url)).await.ok();
    let admin = db.admin();
    let mut filter = Filter::default();
    let groups = admin.failures(10).await.unwrap();
    let summary = groups
        .iter()
        .map(|group| (group.state, &*group.topic, group.error.contains("422"), group.rows, group.attempts));
    assert_eq!(Vec::from_iter(summary), [(State::Dead, "t", true, 2, 1), (State::Dead, "t", false, 1, 1)]);
    filter = filter.error(&groups[0].error);
    assert_eq!(admin.repair(Repair::Retry, &filter, &|_| ()).await.unwrap(), 2);
    assert_eq!(admin.blocker("k0").await.unwrap().map(|entry| (entry.id, entry.held)), Some((1, 2)));
    assert!(admin.blocker("k1").await.unwrap().is_none());
}

async fn a_receipt_tells_a_discard_from_an_effect(db: Db) {
    let db = db.migrated().await;
    db.receive("shipping", [Event::new("1", "t"), Event::new("2", "t")]).await;
    db.run("discard 1 --consumer shipping --user ops").await.ok();
    with_pool!(db, |outbox, pool| drop(
        outbox.inbox(pool.clone()).once("billing", "1", async |_| Ok::<_, &str>(())).await.unwrap()
    ));
    let receipts = db.admin().receipts(&["1", "2"]).await.unwrap();
    let summary = receipts.iter().map(|receipt| (&*receipt.consumer, &*receipt.event_id, receipt.discarded));
    assert_eq!(Vec::from_iter(summary), [("billing", "1", false), ("shipping", "1", true)]);
    assert_eq!(
        (record(&db, "--consumer shipping").await, record(&db, "").await),
        (vec!["ops by command: discard 1".to_owned()], vec![])
    );
}

on_every_database!(
    every_action_is_recorded_and_an_erasure_leaves_no_key,
    a_change_whose_record_fails_is_not_made,
    failures_are_grouped_and_a_blocker_is_found,
    a_receipt_tells_a_discard_from_an_effect,
);

async fn a_row_with_any_event_id_can_be_shown_and_discarded(db: Db) {
    let db = db.migrated().await;
    let bytes = db.pick(["", "X'010a7f'", "X'00ff00ff00ff00ff00ff00ff00ff00ff'"]);
    let ids = ["'0123456789ABCDEF0123456789abcdef'", "'order-7'", bytes];
    for typed_as_listed in [true, false] {
        db.sql(&format!(
            "INSERT INTO outbox (topic, payload, event_id) VALUES ('t', 'x', {})",
            ids.join("), ('t', 'x', ")
        ))
        .await;
        let listed = db.run("list --json").await.json();
        for id in listed.as_array().unwrap().iter().map(|row| row["event_id"].as_str().unwrap()) {
            let typed =
                id.parse::<txoutbox::Uuid>().ok().filter(|_| !typed_as_listed && id.starts_with("0123"));
            let typed = typed.map_or(id.to_owned(), |id| id.to_string());
            assert_eq!(db.run(&format!("show {typed} --json")).await.json()["payload"], "x");
            assert_eq!(db.run(&format!("discard {typed}")).await.ok(), "1 discarded\n");
        }
        assert_eq!(db.count("outbox").await, 0);
    }
}

on!([mysql, mariadb, sqlite]: a_row_with_any_event_id_can_be_shown_and_discarded);

async fn an_action_is_refused_until_its_role_can_record_it(db: Db) {
    db.restore_version(1).await;
    let name = unique("role");
    let mut url = url::Url::parse(&db.url).unwrap();
    let role = db.pick([name.clone(), format!("{name}@'127.0.0.1'"), String::new()]);
    db.sql(&format!("CREATE USER {role} {} 'secret'", db.pick(["PASSWORD", "IDENTIFIED BY", ""]))).await;
    let tables = ["outbox", "outbox_relays", "outbox_schema", "outbox_pauses"]
        .into_iter()
        .chain((db.kind == Kind::Postgres).then_some("outbox_archive"));
    db.sql(
        &tables
            .map(|table| format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {role};"))
            .collect::<String>(),
    )
    .await;
    url.set_username(&name).and(url.set_password(Some("secret"))).unwrap();
    let is_recorded = async || {
        let output = db.run(&format!("pause t --database {url}")).await;
        let is_paused = db.count("outbox_pauses WHERE topic = 't'").await == 1;
        if is_paused {
            drop(output.ok())
        } else {
            drop(output.fails(1, "cannot be recorded"))
        }
        is_paused
    };
    db.run(&format!("pause t --database {url}")).await.fails(1, "outbox migrate");
    db.run("audit").await.fails(1, "outbox migrate");
    db.run("migrate").await.ok();
    // MySQL's migration cannot pass rights on.
    assert_eq!(is_recorded().await, db.kind == Kind::Postgres);
    db.sql(&format!("GRANT SELECT, INSERT ON outbox_audit TO {role}")).await;
    assert!(is_recorded().await);
}

on!([postgres, mysql, mariadb]: an_action_is_refused_until_its_role_can_record_it);

async fn show_records_its_user_or_nobody(db: Db) {
    let db = db.migrated().await;
    let id = db.enqueue([Message::new("orders", "secret payload")]).await[0];
    db.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE cannot_connect_now; END';
         CREATE TRIGGER refuse BEFORE INSERT ON outbox_audit FOR EACH ROW WHEN (NEW.actor = 'ops') EXECUTE FUNCTION refuse()",
    )
    .await;
    let output = db.run(&format!("show {id} --user ops")).await;
    assert_eq!(record(&db, "").await, [""; 0]);
    let shown = output.fails(1, "audit trail").stdout;
    assert!(shown.contains("orders") && !shown.contains("secret"), "{shown}");

    let (role, url) = db.role().await;
    db.sql(&format!("REVOKE INSERT ON outbox_audit FROM {role}")).await;
    let of_a_reader = db.run(&format!("show {id} --user reader --database {url}")).await;
    assert!(of_a_reader.stderr.contains("not recorded"), "{of_a_reader:?}");
    assert!(of_a_reader.ok().contains("secret payload"));
    assert_eq!(record(&db, "").await, [""; 0]);
}

on!([postgres]: show_records_its_user_or_nobody);
