//! Redis Streams, on Valkey.

use txoutbox::redis::RedisPublisher;
use txoutbox::redis::redis::{self, Connection, cmd};

use crate::broker::common::{classes, event};
use crate::support::{
    Db, Endpoint, Kind, PrivateServer, Process, assert_complete_and_ordered, eventually, outbox, unique,
    variable,
};

fn connect(url: &str) -> Connection {
    redis::Client::open(url).unwrap().get_connection().unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_loses_nothing_through_a_crash_a_full_memory_and_a_time_as_a_replica() {
    let server = PrivateServer::new("redis");
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let url = server.variable("TEST_REDIS_URL");
    let relay = db.spawn(&format!("relay --publish {url} --max-attempts 1"));
    let consume =
        format!("consume --consumer c --from {url} --topic t --publish {} --lease 1s", endpoint.url);
    let mut consumers = [db.spawn(&consume), db.spawn(&consume)];
    db.fill("t", 0..2000, 20).await;
    endpoint.receives(100).await;
    server.signal("KILL");
    consumers[0] = db.spawn(&consume);
    server.stop();
    server.start();

    let faults: [[&[&str]; 2]; 2] = [
        [&["CONFIG", "SET", "maxmemory", "1"], &["CONFIG", "SET", "maxmemory", "0"]],
        [&["REPLICAOF", "127.0.0.1", "0"], &["REPLICAOF", "NO", "ONE"]],
    ];
    for (first, [fault, cure]) in (2000..).step_by(100).zip(faults) {
        db.drained().await;
        cmd(fault[0]).arg(&fault[1..]).exec(&mut connect(&url)).unwrap();
        db.fill("t", first..first + 100, 20).await;
        let failed = format!("outbox WHERE id > {first} AND last_error IS NOT NULL");
        eventually("it is refused", async || db.count(&failed).await > 0).await;
        cmd(cure[0]).arg(&cure[1..]).exec(&mut connect(&url)).unwrap();
    }
    assert_complete_and_ordered(&endpoint.receives(2200).await, 2200, 20);
    db.assert_nothing_charged("outbox").await;
    relay.stop().await.ok();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn another_producers_redis_entries_are_read_over_tls_and_trimming_is_noticed() {
    let db = Db::new(Kind::Sqlite).await;
    let stream = unique("stream");
    let mut connection = connect(&variable("TEST_REDIS_URL"));
    let mut add = |fields: &[&str]| {
        cmd("XADD").arg(&stream).arg(&["MAXLEN", "2", "*"]).arg(fields).exec(&mut connection).unwrap()
    };
    let consume = async || {
        let from = variable("TEST_REDIS_TLS_URL");
        let mut command = outbox(&format!(
            "consume --consumer c --from {from} --topic {stream} --publish stdout: --until-empty"
        ));
        Process::spawn(
            command.env("DATABASE_URL", &db.url).env("SSL_CERT_FILE", variable("TEST_TLS_DIR") + "/ca.crt"),
        )
        .wait()
        .await
    };
    add(&["order", "42"]);
    add(&["order", "42"]);
    let first = consume().await;
    assert!(!first.stderr.contains("unread messages"));
    assert_eq!(first.ok().matches(r#""order":"42""#).count(), 2);
    ["lost", "a", "b"].into_iter().for_each(|payload| add(&["payload", payload]));
    let second = consume().await;
    assert!(second.stderr.contains("dropped unread messages, about 1,") && second.ok().lines().count() == 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_wrong_password_for_redis_is_a_refusal() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("t", 0..1, 1).await;
    let url = variable("TEST_REDIS_URL").replace("://", "://nobody:hunter2@");
    let relay = db.spawn(&format!("relay --publish {url} --listen 127.0.0.1:0"));
    eventually("it says so", async || {
        relay.get("/readyz").await.1.contains("refused the relay's credentials")
    })
    .await;
    assert!(!relay.log().contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_is_refused_while_it_would_lose_what_it_acknowledges() {
    let server = PrivateServer::new("redis");
    let db = Db::new(Kind::Sqlite).await;
    let url = server.variable("TEST_REDIS_URL");
    let set = |settings: &[&str]| cmd("CONFIG").arg("SET").arg(settings).exec(&mut connect(&url)).unwrap();
    let length = || cmd("XLEN").arg("t").query::<i64>(&mut connect(&url)).unwrap();
    set(&["appendonly", "no"]);
    db.fill("t", 0..20, 20).await;
    let relay = db.spawn(&format!("relay --publish {url} --max-attempts 1"));
    let faults: [(&[&str], _); 3] = [
        (&["appendonly", "no"], "appendonly yes"),
        (&["maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"], "noeviction"),
        (&["maxmemory", "0", "appendfsync", "no", "appendonly", "yes"], "appendfsync to always"),
    ];
    for (settings, fix) in faults {
        set(settings);
        eventually(fix, async || db.count(&format!("outbox WHERE last_error LIKE '%{fix}%'")).await > 0)
            .await;
        assert_eq!(length(), 0);
    }
    let report = db.run(&format!("doctor --publish {url}")).await.stdout;
    assert!(
        report.lines().any(|line| line.starts_with("problem") && line.contains("appendfsync")),
        "{report}"
    );
    set(&["appendfsync", "everysec"]);
    db.drained().await;
    db.assert_nothing_charged("outbox").await;
    relay.stop().await.ok();
    server.signal("KILL");
    server.stop();
    server.start();
    assert_eq!(length(), 20);

    set(&["appendonly", "no"]);
    db.fill("t", 20..25, 1).await;
    db.run(&format!("relay --publish {url}?accept_loss=true --until-empty")).await.ok();
    assert_eq!(length(), 25);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_shares_one_wait_for_the_disk_among_many_messages() {
    let server = PrivateServer::new("redis");
    let url = server.variable("TEST_REDIS_URL");
    cmd("CONFIG").arg(&["SET", "appendfsync", "everysec"]).exec(&mut connect(&url)).unwrap();
    let events = (0..500).map(|_| event("t", "x")).collect();
    assert_eq!(classes(&RedisPublisher::connect(&url).unwrap(), events).await, [None; 500]);
    let statistics: String = cmd("INFO").arg("commandstats").query(&mut connect(&url)).unwrap();
    let waits = statistics.split_once("cmdstat_waitaof:calls=").unwrap().1.split(',').next().unwrap();
    // One of them is the check before the first write.
    assert!((2..20).contains(&waits.parse::<u32>().unwrap()), "{waits}");
}
