//! Writers that share their keys, and three relay processes that are killed and frozen, while the shards change.

use std::collections::BTreeMap;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use txoutbox::Message;

use super::{EVERY_SHARD, Keyspace, change, pool};
use crate::support::{Endpoint, Process, SECOND, by_key, distinct, eventually, first_arrivals, steadily};

const ACCOUNTS: i64 = 60;
/// Their events are refused until the end, so that failing and held rows are among those that move.
const FAILING: i64 = 12;

struct Run {
    keyspace: Keyspace,
    endpoint: Endpoint,
    relays: Vec<Process>,
}

impl Run {
    fn relay(&self) -> Process {
        self.keyspace.db.spawn(&format!("relay {EVERY_SHARD} --publish {} --lease 2s", self.endpoint.url))
    }

    /// Waits until each shard that serves has sent events that were written after this call.
    async fn flows(&self) {
        for name in self.keyspace.shards().await {
            let shard = self.keyspace.shard(&name);
            let sent = format!(
                "outbox WHERE published_at IS NOT NULL AND id > {}",
                shard.int("SELECT MAX(id) FROM outbox").await
            );
            eventually(&format!("{name} sends"), async || shard.count(&sent).await >= 20).await;
        }
    }

    async fn kill_and_freeze(&mut self) {
        for victim in 0..self.relays.len() {
            self.relays[victim] = self.relay();
            let frozen = &self.relays[(victim + 1) % 3];
            frozen.signal("STOP");
            self.flows().await;
            frozen.signal("CONT");
        }
    }

    /// The manual's procedure. One relay is frozen across the switch, and wakes with rows of the old shards.
    async fn reshard(&mut self, workflow: &str, from: &str, to: &str) {
        let reshard = |run: &Self, step: &[&str]| {
            run.keyspace
                .server
                .control(&[&["Reshard", "--workflow", workflow, "--target-keyspace", "shop"], step].concat());
        };
        let before = self.keyspace.shards().await;
        let model = format!("shop/{}", from.split(',').next().unwrap());
        for shard in to.split(',') {
            self.keyspace.server.control(&["add", shard]);
            self.keyspace.server.control(&[
                "CopySchemaShard",
                "--skip-verify",
                &model,
                &format!("shop/{shard}"),
            ]);
            for command in ["migrate", "pause later"] {
                self.keyspace.db.run(&format!("{command} --table shop:{shard}.outbox")).await.ok();
            }
        }
        let shards = [format!("--source-shards={from}"), format!("--target-shards={to}")];
        reshard(self, &["create", "--skip-schema-copy", &shards[0], &shards[1]]);
        self.kill_and_freeze().await;
        assert_eq!(self.keyspace.shards().await, before, "a shard that is only a copy is not relayed");

        self.relays[0].signal("STOP");
        reshard(self, &["SwitchTraffic"]);
        eventually("vtgate lists the new shards", async || self.keyspace.shards().await != before).await;
        self.relays[0].signal("CONT");
        self.kill_and_freeze().await;
        reshard(self, &["complete"]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn nothing_is_lost_or_reordered_through_kills_a_split_and_a_merge() {
    let mut run =
        Run { keyspace: Keyspace::start().await, endpoint: Endpoint::start().await, relays: Vec::new() };
    run.endpoint
        .answer(|event| if event.key().unwrap().parse::<i64>().unwrap() < FAILING { 500 } else { 200 });
    for shard in run.keyspace.shards().await {
        run.keyspace.db.run(&format!("pause later --table {shard}.outbox")).await.ok();
    }
    for key in 1000..1020 {
        run.keyspace.db.enqueue([Message::new("later", "1").key(key.to_string())]).await;
    }
    run.relays = vec![run.relay(), run.relay(), run.relay()];
    let stop = watch::Sender::new(false);
    let mut writers = JoinSet::new();
    for _ in 0..4 {
        let pool = pool(&run.keyspace.db).clone();
        let stop = stop.subscribe();
        writers.spawn(async move {
            while !*stop.borrow() {
                // Whether it committed is for the database to say.
                let _ = change(&pool, fastrand::i64(0..ACCOUNTS), fastrand::u8(..10) > 0).await;
                sleep(SECOND / 50).await;
            }
        });
    }
    run.endpoint.receives(100).await;
    run.kill_and_freeze().await;
    run.reshard("split", "80-", "80-c0,c0-").await;
    assert_eq!(run.keyspace.shards().await, ["shop:-80", "shop:80-c0", "shop:c0-"]);
    run.reshard("merge", "-80,80-c0", "-c0").await;
    assert_eq!(run.keyspace.shards().await, ["shop:-c0", "shop:c0-"]);
    stop.send_replace(true);
    writers.join_all().await;
    run.endpoint.answer(|_| 200);

    let versions = by_key(&run.keyspace.db, "SELECT CAST(id AS CHAR) AS k, version AS n FROM accounts").await;
    let committed =
        BTreeMap::from_iter(versions.into_iter().map(|(key, last)| (key, Vec::from_iter(1..=last[0]))));
    let total = committed.values().map(Vec::len).sum::<usize>();
    for name in run.keyspace.shards().await {
        let shard = run.keyspace.shard(&name);
        // They would wait for up to a minute.
        shard.sql("UPDATE outbox SET due_at = UTC_TIMESTAMP(6) WHERE due_at IS NOT NULL").await;
        steadily(&format!("{name} drains"), async || {
            Some(shard.count("outbox WHERE published_at IS NULL AND topic <> 'later'").await)
                .filter(|&pending| pending > 0)
        })
        .await;
    }
    let events = run.endpoint.events();
    println!("{total} committed, {} delivered", events.len());
    assert_eq!((committed.len(), distinct(&events)), (ACCOUNTS as usize, total));
    assert!(first_arrivals(&events) == committed, "an event is lost, invented or out of order");
    assert_eq!(run.keyspace.db.count("outbox WHERE published_at IS NULL").await, 20, "the paused ones wait");
}
