//! One outbox's processes, from the writers to the effect, and the meters on them.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::{RETENTION, Way};
use crate::brokers::KafkaTopic;
use crate::debezium;
use crate::load::{KEYS, Pg, postgres_seconds, process_seconds, unique, variable};

const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Rig {
    pub pg: Pg,
    pub topic: KafkaTopic,
    processes: Vec<(&'static str, Child)>,
}

/// Totals so far.
pub(super) struct Meters {
    pub at: Instant,
    pub written: f64,
    pub applied: f64,
    pub log_bytes: f64,
    /// Processor time, by process.
    pub seconds: Vec<(&'static str, f64)>,
}

impl Rig {
    /// With no consumer, the writers do not wait for effects.
    pub(super) async fn start(way: Way, consumes: bool) -> Result<Self> {
        let (pg, topic) = match way {
            Way::Debezium => debezium::alone().await?,
            _ => (Pg::new().await?, KafkaTopic::new(unique()).await?),
        };
        pg.sql(&format!(
            "CREATE TABLE accounts (k bigint PRIMARY KEY, written bigint) WITH (fillfactor = 20);
             CREATE TABLE totals (k bigint PRIMARY KEY, applied bigint, sent bigint) WITH (fillfactor = 20);
             INSERT INTO accounts SELECT k, 0 FROM generate_series(0, {KEYS} - 1) k; INSERT INTO totals SELECT k, 0 FROM accounts;
             CREATE TABLE pace AS SELECT 0::bigint AS rate, {consumes} AS waits; ANALYZE accounts, totals"
        ))
        .await?;
        if way == Way::LogOnly {
            txoutbox::postgres::create_slot(&Default::default(), &pg.pool, None).await?;
            pg.sql("SELECT outbox_begin_emitting(secret) FROM outbox_signing").await?;
        }
        let own = std::env::current_exe()?;
        let command = |program: &dyn AsRef<std::ffi::OsStr>, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.args(arguments).env("OUTBOX_LOG", "warn");
            command
        };
        let role = |role| command(&own, &["--play", role, &pg.url, &topic.name]);
        let kafka = format!("kafka://{}", topic.brokers);
        let retention = format!("{}s", if consumes { RETENTION.as_secs() } else { 0 });
        let relay = |source| {
            command(
                &"target/release/outbox",
                &[
                    "relay",
                    "--database",
                    &pg.url,
                    "--publish",
                    &kafka,
                    "--source",
                    source,
                    "--retention",
                    &retention,
                    "--links",
                    &(way != Way::RowsWithoutLinks).to_string(),
                ],
            )
        };
        let mut commands = match way {
            Way::NoOutbox => vec![("writers", role("nothing"))],
            Way::Rows | Way::RowsWithoutLinks | Way::OnceLoop => {
                vec![("writers", role("enqueue")), ("relay", relay("poll"))]
            }
            Way::LogOnly => vec![("writers", role("emit")), ("relay", relay("cdc"))],
            Way::Debezium => {
                vec![("writers", role("outboxevent")), ("relay", debezium::endless(&pg, &topic.brokers)?)]
            }
            Way::Obix => vec![(
                "writers",
                command(&"target/peers/obix", &[&pg.url, &variable("BENCH_PEER_SOURCES")?, "sustained"]),
            )],
        };
        if consumes && way != Way::Obix {
            commands.push(("consumer", role(if way == Way::OnceLoop { "once" } else { "consumer" })));
        }
        let spawn = |(name, mut command): (_, Command)| {
            Ok((name, command.stdout(Stdio::null()).kill_on_drop(true).spawn()?))
        };
        Ok(Self { processes: commands.into_iter().map(spawn).collect::<Result<_>>()?, pg, topic })
    }

    /// `None` is as fast as they can.
    pub(super) async fn pace(&self, rate: Option<f64>) -> Result<()> {
        self.pg.sql(&format!("UPDATE pace SET rate = {}", rate.map_or(-1, |rate| rate as i64))).await
    }

    pub(super) async fn number(&self, query: &'static str) -> Result<f64> {
        Ok(sqlx::query_scalar(query).fetch_one(&self.pg.pool).await?)
    }

    pub(super) async fn meters(&mut self) -> Result<Meters> {
        let mut seconds =
            vec![("PostgreSQL", postgres_seconds(&self.pg).await?), ("Kafka", self.topic.broker_seconds()?)];
        for (name, process) in &mut self.processes {
            ensure!(process.try_wait()?.is_none(), "the {name} ended");
            seconds.push((name, process_seconds(process.id().context("it has ended")?)?));
        }
        Ok(Meters {
            written: self.number("SELECT sum(written)::float8 FROM accounts").await?,
            applied: self.number("SELECT sum(applied)::float8 FROM totals").await?,
            log_bytes: self.number("SELECT (pg_current_wal_lsn() - '0/0')::float8").await?,
            at: Instant::now(),
            seconds,
        })
    }

    pub(super) async fn until(
        &mut self,
        what: &str,
        is_so: impl AsyncFn(&Self, &Meters) -> Result<bool>,
    ) -> Result<Meters> {
        let began = Instant::now();
        loop {
            let meters = self.meters().await?;
            if is_so(self, &meters).await? {
                return Ok(meters);
            }
            ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
            sleep(Duration::from_millis(100)).await;
        }
    }

    pub(super) async fn stop_writing(&self) -> Result<()> {
        self.pace(Some(0.0)).await?;
        sleep(Duration::from_millis(200)).await;
        Ok(())
    }

    /// This is also the check that each message had its effect once, and in order.
    pub(super) async fn settle(&mut self) -> Result<()> {
        self.stop_writing().await?;
        self.until("every message has had its effect", async |_, now| Ok(now.applied == now.written))
            .await
            .map(drop)
    }
}
