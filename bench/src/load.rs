//! The usual load, and the check that all of it came in key order.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, PgPool};
use tokio::sync::Notify;
use txoutbox::postgres::{PgOutbox, PgStore};
use txoutbox::{Event, PublishError, Publisher, Relay, Store, Uuid, async_trait};

pub(crate) const KEYS: u64 = 1000;
/// 256 bytes of JSON that start with the row's number.
pub(crate) const PAYLOAD: &str = r#"concat('"', rpad(lpad(concat(n, ''), 10, '0'), 254, 'x'), '"')"#;

pub(crate) fn variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set; run dev/bench"))
}

pub(crate) fn unique() -> String {
    format!("bench_{}", Uuid::now_v7().simple())
}

/// Runs a program, and returns the numbers that it prints.
pub(crate) async fn numbers_from(program: &str, arguments: &[&str]) -> Result<Vec<f64>> {
    let output = tokio::process::Command::new(program).args(arguments).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

/// In MiB, of the process with this id or of `self`.
pub(crate) fn peak_memory(process: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(peak.context("the process has ended")?.parse::<f64>()? / 1024.0)
}

/// The fields of `/proc/PID/stat` after the name, as numbers.
fn stat(process: u32) -> Result<Vec<f64>> {
    let line = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
    Ok(line
        .rsplit(") ")
        .next()
        .unwrap_or_default()
        .split(' ')
        .map(|field| field.parse().unwrap_or(0.0))
        .collect())
}

/// The processor time of a process, and of its children that have ended.
pub(crate) fn process_seconds(process: u32) -> Result<f64> {
    Ok(stat(process)?[11..15].iter().sum::<f64>() / 100.0)
}

/// The same for the whole server, with its log's writer, its vacuum and its decoding.
pub(crate) async fn postgres_seconds(pg: &Pg) -> Result<f64> {
    let session: i32 = sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&pg.pool).await?;
    let server = stat(session as u32)?[1] as u32;
    let processes =
        std::fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let children = processes.filter(|&process| stat(process).is_ok_and(|stat| stat[1] as u32 == server));
    let running: f64 = children.filter_map(|child| process_seconds(child).ok()).sum();
    Ok(process_seconds(server)? + running)
}

/// A new PostgreSQL database. Making one drops the last.
pub(crate) struct Pg {
    pub url: String,
    pub pool: PgPool,
}

impl Pg {
    pub(crate) async fn empty() -> Result<Self> {
        let server = variable("TEST_POSTGRES_URL")?;
        let admin = Self { pool: PgPool::connect(&server).await?, url: String::new() };
        admin.sql("SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots").await?;
        admin.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").await?;
        admin.sql("DROP DATABASE IF EXISTS bench WITH (FORCE)").await?;
        admin.sql("CREATE DATABASE bench").await?;
        let url = server.replace("/postgres?", "/bench?");
        Ok(Self { pool: PgPoolOptions::new().max_connections(40).connect(&url).await?, url })
    }

    pub(crate) async fn new() -> Result<Self> {
        let pg = Self::empty().await?;
        PgOutbox::default().migrate(&pg.pool).await?;
        Ok(pg)
    }

    pub(crate) fn store(&self) -> PgStore {
        PgOutbox::default().store(self.pool.clone())
    }

    pub(crate) async fn sql(&self, sql: &str) -> Result<()> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.pool).await.map(drop).with_context(|| sql.to_owned())
    }

    pub(crate) async fn fill(&self, table: &str, topic: &str, rows: u64, keys: u64) -> Result<()> {
        self.insert(table, topic, rows, keys).await?;
        self.sql(&format!("VACUUM ANALYZE {table}")).await
    }

    /// The usual backlog as log-only messages, in transactions of a thousand.
    pub(crate) async fn emitted(topic: &str, rows: u64) -> Result<Self> {
        let pg = Self::new().await?;
        txoutbox::postgres::create_slot(&PgOutbox::default(), &pg.pool, None).await?;
        for from in (0..rows).step_by(1000) {
            let emit = format!("outbox_emit('{topic}', convert_to({PAYLOAD}, 'UTF8'), 'k' || n % {KEYS})");
            pg.sql(&format!("SELECT count({emit}) FROM generate_series({from}, {from} + 999) n")).await?;
        }
        Ok(pg)
    }

    pub(crate) async fn insert(&self, table: &str, topic: &str, rows: u64, keys: u64) -> Result<()> {
        let select = format!(
            "SELECT '{topic}', 'k' || n % {keys}, convert_to({PAYLOAD}, 'UTF8') FROM generate_series(0, {rows} - 1) n"
        );
        self.sql(&format!("INSERT INTO {table} (topic, message_key, payload) {select}")).await
    }
}

/// Row `n` has the key `n % keys`, so each key's numbers must come `keys` apart.
pub(crate) struct Order {
    next: Vec<u64>,
    pub left: u64,
    broken: bool,
}

impl Order {
    pub(crate) fn new(rows: u64, keys: u64) -> Self {
        Self { next: (0..keys).collect(), left: rows, broken: false }
    }

    pub(crate) fn see(&mut self, payload: &[u8]) {
        let keys = self.next.len() as u64;
        let number = payload
            .get(1..11)
            .and_then(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok())
            .unwrap_or(u64::MAX);
        let next = &mut self.next[(number % keys) as usize];
        self.broken |= *next != number || self.left == 0;
        *next += keys;
        self.left = self.left.saturating_sub(1);
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.left == 0 && !self.broken, "messages were missing, repeated or out of order");
        Ok(())
    }
}

/// A publisher that only checks the order, and acknowledges after `delay`.
struct Checker {
    order: Mutex<Order>,
    delay: Duration,
    complete: Notify,
}

#[async_trait]
impl Publisher for Checker {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        let mut order = self.order.lock().unwrap();
        order.see(event.payload().map_or(&[], |payload| payload));
        if order.left == 0 {
            self.complete.notify_one();
        }
        Ok(())
    }
}

/// The seconds from starting a relay with default settings until it has settled every row and stopped.
pub(crate) async fn drain(store: impl Store + 'static, rows: u64, delay: Duration) -> Result<f64> {
    drain_by(|checker| Relay::new(store, checker), rows, delay).await
}

pub(crate) async fn drain_by(
    relay: impl FnOnce(Arc<dyn Publisher>) -> Relay,
    rows: u64,
    delay: Duration,
) -> Result<f64> {
    drain_in(Order::new(rows, KEYS), relay, delay).await
}

pub(crate) async fn drain_in(
    order: Order,
    relay: impl FnOnce(Arc<dyn Publisher>) -> Relay,
    delay: Duration,
) -> Result<f64> {
    let checker = Arc::new(Checker { order: order.into(), delay, complete: Notify::new() });
    let began = Instant::now();
    let shared = Arc::clone(&checker);
    let relay = relay(checker.clone());
    tokio::spawn(async move { relay.run_until(shared.complete.notified()).await }).await??;
    checker.order.lock().unwrap().check()?;
    Ok(began.elapsed().as_secs_f64())
}
