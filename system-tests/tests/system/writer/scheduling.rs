//! The time of an enqueue, expiry, cancelling, and what is heard of deaths.

use std::time::{Duration, SystemTime};

use txoutbox::{Message, Uuid};

use crate::support::{Db, Endpoint, Kind, SECOND, texts};

async fn an_event_knows_when_it_was_enqueued(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.fill("t", 0..2, 2).await;
    db.sql(&format!("UPDATE outbox SET created_at = '2021-03-04 05:06:07.25{}'", db.pick(["+00", "", ""])))
        .await;
    let then = SystemTime::UNIX_EPOCH + Duration::from_millis(1_614_834_367_250);
    assert_eq!(txoutbox_testkit::enqueued(&db.store()).await[0].enqueued_at(), Some(then));
    // The second is read again, as a parked row.
    endpoint.answer(|_| 500);
    let relay = db.spawn(&format!("relay --publish {} --time-header", endpoint.url));
    relay.logs("will be retried").await;
    endpoint.answer(|_| 200);
    for event in endpoint.receives(2).await {
        assert_eq!(
            (event.header("event-time"), event.enqueued_at()),
            (Some("2021-03-04T05:06:07.250000Z"), Some(then))
        );
    }
}

async fn each_death_is_logged_and_gets_a_dead_letter(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let stale = (0..50).map(|_| Message::new("t", "stale").key("k").expires_at(SystemTime::now() - SECOND));
    let mut ids =
        db.enqueue(stale.chain([Message::new("t", "unreadable"), Message::new("t", "fresh").key("k")])).await;
    ids.pop();
    db.sql(&format!("UPDATE outbox SET message_key = '{}' WHERE event_id = '{}'", "k".repeat(300), ids[50]))
        .await;
    let morgue = Endpoint::start().await;
    let config =
        db.file("outbox.toml", &format!("[[routes]]\ntopics = ['dead']\npublish = '{}'", morgue.url));
    let output = db
        .run(&format!(
            "relay --publish {} --dead-letter-topic dead --until-empty --config {config}",
            endpoint.url
        ))
        .await;

    assert_eq!(texts(&endpoint.events()), ["fresh"]);
    let letters = morgue.events();
    for (place, id) in ids.iter().map(Uuid::to_string).enumerate() {
        let letter = letters.iter().find(|letter| letter.header("outbox-dead-id") == Some(&id)).unwrap();
        assert_eq!(letter.header("outbox-dead-stripped").is_some(), place == 50);
        assert!(letter.header("outbox-dead-error").unwrap().contains(if place < 50 {
            "expired"
        } else {
            "key"
        }));
        assert!(
            output
                .stderr
                .lines()
                .any(|line| line.contains("is dead") && line.contains(&id) && line.contains("topic=\"t\""))
        );
    }
    assert_eq!(db.status().await.backlog.dead, 51);
}
on!([postgres, mysql, mariadb, sqlite]: an_event_knows_when_it_was_enqueued, each_death_is_logged_and_gets_a_dead_letter);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_cdc_on_postgres_the_time_is_the_commits() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let relay = db.spawn(&format!("relay --source cdc --publish {} --time-header", endpoint.url));
    db.fill("t", 0..1, 1).await;
    endpoint.receives(1).await;
    let before = SystemTime::now();
    db.fill("t", 1..2, 1).await;
    let after = SystemTime::now();
    assert!((before..after).contains(&endpoint.receives(2).await.pop().unwrap().enqueued_at().unwrap()));
    relay.stop().await.ok();
    db.run("remove-slot --force").await.ok();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sql_on_postgres_cancels_and_passes_over_a_repeat() {
    let db = Db::empty(Kind::Postgres).await;
    db.sql("CREATE SCHEMA \"Shop\"").await;
    db.run("migrate --table Shop.outbox").await.ok();
    let ask = async |call: &str| -> String {
        db.records(&format!("SELECT \"Shop\".outbox_{call}::text")).await[0].first().unwrap()
    };
    let [due, later, unknown] = [1, 2, 3].map(Uuid::from_u128);
    for payload in ["'text'", "'{}'::json", "'{}'::jsonb", "'\\x00'::bytea"] {
        let is_the_first = payload == "'text'";
        assert_eq!(
            ask(&format!("enqueue_once('t', {payload}, '{due}', message_key => 'k')")).await,
            is_the_first.to_string()
        );
    }
    let tomorrow = "deliver_at => now() + interval '1 day'";
    ask(&format!("enqueue_once('t', '', '{later}', {tomorrow})")).await;
    for (id, answer) in [(due, "too late"), (later, "cancelled"), (unknown, "unknown")] {
        assert_eq!(ask(&format!("cancel('{id}')")).await, answer);
    }
    for topic in ["t", "t", "other"] {
        ask(&format!("enqueue('{topic}', '', 'k', {tomorrow})")).await;
    }
    assert_eq!((&*ask("cancel('t', 'k')").await, db.count("\"Shop\".outbox").await), ("2", 2));

    db.sql("CREATE UNIQUE INDEX theirs ON \"Shop\".outbox (topic)").await;
    let clash = db.try_sql(&format!("SELECT \"Shop\".outbox_enqueue_once('t', '', '{unknown}')")).await;
    assert!(clash.unwrap_err().to_string().contains("theirs"));
}

async fn cancelling_by_key_blocks_no_writer(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..50, 5).await;
    db.enqueue([Message::new("t", "").key("k1").deliver_after(600 * SECOND)]).await;
    with_pool!(db, |outbox, pool| {
        let mut open = pool.begin().await.unwrap();
        assert_eq!(outbox.cancel_key(&mut open, "t", "k1").await.unwrap(), 1);
        // With the gap or the rows locked, these would wait until their limit, and fail.
        db.fill("t", 50..60, 5).await;
        db.sql("UPDATE outbox SET attempts = 1 WHERE id = 2").await;
        open.commit().await.unwrap();
    });
    assert_eq!(db.count("outbox").await, 60);
}
on!([postgres, mysql, mariadb]: cancelling_by_key_blocks_no_writer);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_does_not_take_a_message_for_a_repeat_of_its_dead_letter() {
    use crate::support::brokers::{NatsTopic, Topic};

    let url = crate::support::variable("TEST_NATS_URL");
    let db = Db::new(Kind::Sqlite).await;
    let mut topic = NatsTopic::new(&url).await;
    db.enqueue([Message::new(topic.name(), "").expires_at(SystemTime::UNIX_EPOCH)]).await;
    let relay = format!("relay --publish {url} --dead-letter-topic {} --until-empty", topic.name());
    db.run(&relay).await.ok();
    db.sql("UPDATE outbox SET headers = NULL").await;
    db.run("retry --all").await.ok();
    db.run(&relay).await.ok();
    let mut events = Vec::new();
    crate::support::eventually("the letter and the message are both there", async || {
        events.extend(topic.receive().await);
        events.len() == 2
    })
    .await;
}
