//! The core's simulation, over the SQL stores. Databases keep their own time, so it runs on the real clock,
//! many seeds at once. A seed decides the set-up and the first steps. `SQL_SIMULATION_SEEDS` asks for more,
//! and `SQL_SIMULATION_AT_ONCE` says how many run together.

#[path = "../../../../outbox-core/tests/relay/faults.rs"]
mod faults;
#[path = "../../../../outbox-core/tests/relay/ledger.rs"]
mod ledger;
#[expect(clippy::module_inception, reason = "it is the core's file")]
#[path = "../../../../outbox-core/tests/relay/simulation.rs"]
mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;

use txoutbox::admin::{Filter, Repair, State};
use txoutbox::postgres::{CdcStore, PgOutbox, create_slot};
use txoutbox::{Message, Store, Uuid, async_trait};

use self::faults::{Commit, Table};
use self::simulation::Simulation;
use crate::support::{Db, Kind, PrivateServer, begin, commit, eventually};

impl Db {
    async fn numbers_in(&self, states: &[State]) -> Vec<usize> {
        let entries = self.admin().list(&Filter::default().states(states), None, 1000).await.unwrap();
        entries.iter().map(|entry| entry.event_id.parse::<Uuid>().unwrap().as_u128() as usize).collect()
    }

    async fn repairs(&self, repair: Repair, event_id: Uuid) -> bool {
        self.admin().repair(repair, &Filter::event(event_id), &|_| ()).await.unwrap() > 0
    }
}

#[async_trait]
impl Table for Db {
    fn is_instant(&self) -> bool {
        false
    }

    fn store(&self) -> Arc<dyn Store> {
        Db::store(self).into()
    }

    /// SQLite has one writer at a time, so there the whole transaction happens at its commit.
    async fn begin(&self, messages: Vec<Message>) -> Commit {
        with_pool!(self, |outbox, pool| {
            let outbox = outbox.clone();
            let pool = pool.clone();
            let begun = async move {
                let mut transaction = begin(&outbox, &pool).await;
                outbox.enqueue_all(&mut transaction, messages).await.unwrap();
                Some(Box::pin(async move { commit(&outbox, &pool, transaction).await }) as Commit)
            };
            if self.kind == Kind::Sqlite {
                Box::pin(async { begun.await.unwrap().await }) as Commit
            } else {
                begun.await.unwrap()
            }
        })
    }

    async fn dead(&self) -> Vec<usize> {
        self.numbers_in(&[State::Dead]).await
    }

    async fn first_unsent(&self) -> Option<usize> {
        self.numbers_in(&[State::Pending, State::Scheduled, State::Dead]).await.pop()
    }

    async fn send_again(&self, event_id: Uuid) -> bool {
        self.repairs(Repair::Retry, event_id).await || self.repairs(Repair::Replay, event_id).await
    }

    async fn discard(&self, event_id: Uuid) -> bool {
        self.repairs(Repair::Discard, event_id).await
    }
}

/// An outbox that is read from the log, and in which half of the messages have no row.
struct Logged(Db);

#[async_trait]
impl Table for Logged {
    fn is_instant(&self) -> bool {
        false
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(CdcStore::new(&PgOutbox::default(), self.0.pg().clone(), &self.0.url).unwrap())
    }

    async fn begin(&self, messages: Vec<Message>) -> Commit {
        let outbox = PgOutbox::default();
        let mut transaction = self.0.pg().begin().await.unwrap();
        for message in messages {
            if fastrand::bool() {
                outbox.emit(&mut transaction, message).await
            } else {
                outbox.enqueue(&mut transaction, message).await
            }
            .unwrap();
        }
        Box::pin(async { transaction.commit().await.unwrap() })
    }

    async fn dead(&self) -> Vec<usize> {
        self.0.dead().await
    }

    async fn first_unsent(&self) -> Option<usize> {
        self.0.first_unsent().await
    }

    async fn send_again(&self, event_id: Uuid) -> bool {
        self.0.send_again(event_id).await
    }

    async fn discard(&self, event_id: Uuid) -> bool {
        match self.0.admin().repair(Repair::Discard, &Filter::event(event_id), &|_| ()).await {
            // The slot is behind, so the message could still be sent.
            Err(error) if error.to_string().starts_with("nothing is discarded") => false,
            // The message went out during the wait, so it needs no excuse.
            Err(error) if error.to_string().contains("the CDC relay sent 1 ") => false,
            discarded => discarded.unwrap() > 0,
        }
    }
}

enum SetUp {
    Polled(Kind),
    /// The URL of a server that may have slots.
    Logged(String),
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn run(table: impl Table + 'static, seed: u64) -> BTreeMap<&'static str, u64> {
    fastrand::seed(seed);
    let world = Simulation::new(table).run().await;
    let mut ledger = world.ledger();
    assert!(ledger.breaches.is_empty(), "seed {seed}: {}", ledger.breaches[0]);
    std::mem::take(&mut ledger.seen)
}

fn simulate(set_up: &SetUp, seed: u64) -> BTreeMap<&'static str, u64> {
    let server = match set_up {
        SetUp::Polled(kind) => return runtime().block_on(async { run(Db::new(*kind).await, seed).await }),
        SetUp::Logged(server) => server,
    };
    // The relays end with this runtime.
    let (name, seen) = runtime().block_on(async {
        let db = Db::on_server(Kind::Postgres, server).await.migrated().await;
        create_slot(&PgOutbox::default(), db.pg(), None).await.unwrap();
        db.sql("SELECT outbox_begin_emitting(secret) FROM outbox_signing").await;
        (db.name(), run(Logged(db), seed).await)
    });
    // A server has few slots.
    runtime().block_on(async {
        let server = Db::connect(Kind::Postgres, server, tempfile::TempDir::new().unwrap());
        let drop = format!(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = '{name}'"
        );
        eventually("the slot is dropped", async || server.try_sql(&drop).await.is_ok()).await;
    });
    seen
}

/// What the seeds must meet between them, or they prove little.
const SITUATIONS: [&str; 9] = [
    "published",
    "parked",
    "retried",
    "dead",
    "duplicate",
    "late commit",
    "crash",
    "discard",
    "retry or replay",
];

/// On the real clock a seed may miss a situation that it met before, so further seeds run until all are met.
fn every_guarantee_holds(set_up: &SetUp, at_once: u64, seeds: u64) {
    let seeds = std::env::var("SQL_SIMULATION_SEEDS").map_or(seeds, |count| count.parse().unwrap());
    let at_once = std::env::var("SQL_SIMULATION_AT_ONCE").map_or(at_once, |count| count.parse().unwrap());
    let mut seen = BTreeMap::<_, u64>::new();
    for end in (1..=10).map(|round| round * seeds) {
        let share = move |first| {
            (end - seeds + first..end)
                .step_by(at_once as usize)
                .flat_map(|seed| simulate(set_up, seed))
                .collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            for worker in Vec::from_iter((0..at_once).map(|first| scope.spawn(move || share(first)))) {
                worker
                    .join()
                    .unwrap()
                    .into_iter()
                    .for_each(|(what, count)| *seen.entry(what).or_default() += count);
            }
        });
        println!("{end} seeds: {seen:?}");
        if SITUATIONS.iter().all(|what| seen.contains_key(what)) {
            return;
        }
    }
    panic!("one of {SITUATIONS:?} is not in {seen:?}");
}

#[test]
fn on_sqlite() {
    every_guarantee_holds(&SetUp::Polled(Kind::Sqlite), 25, 100);
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn on_postgres() {
    every_guarantee_holds(&SetUp::Polled(Kind::Postgres), 5, 5);
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn on_mysql() {
    every_guarantee_holds(&SetUp::Polled(Kind::MySql), 5, 5);
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn on_mariadb() {
    every_guarantee_holds(&SetUp::Polled(Kind::MariaDb), 5, 5);
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn with_log_only_messages() {
    let server = PrivateServer::new("postgres");
    every_guarantee_holds(&SetUp::Logged(server.variable("TEST_POSTGRES_URL")), 5, 5);
}
