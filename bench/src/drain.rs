//! Draining a backlog into a publisher that does nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use sqlx::{AssertSqlSafe, MySqlPool, SqlitePool};
use txoutbox::kafka::KafkaPublisher;
use txoutbox::mysql::MySqlOutbox;
use txoutbox::postgres::{AfterPublish, CdcStore, PgOutbox};
use txoutbox::sqlite::{SqliteOutbox, connect_options};
use txoutbox::{Event, PublishError, Publisher, Relay, Router, async_trait};

use crate::baselines;
use crate::load::{KEYS, Order, PAYLOAD, Pg, drain, drain_by, variable};
use crate::report::Report;

pub(crate) async fn usual(report: &mut Report, rows: u64) -> Result<()> {
    baselines::sql_alone(report, rows).await?;
    for (name, after_publish, delay) in [
        ("txoutbox, marking", AfterPublish::Mark, 0),
        ("txoutbox, deleting", AfterPublish::Delete, 0),
        ("txoutbox, 2 ms acknowledgement", AfterPublish::Mark, 2),
    ] {
        let pg = Pg::new().await?;
        pg.fill("outbox", "t", rows, KEYS).await?;
        report.rate(
            name,
            rows,
            drain(pg.store().after_publish(after_publish), rows, Duration::from_millis(delay)).await?,
        );
    }
    for (name, delay) in [("txoutbox, log-only", 0), ("txoutbox, log-only, 2 ms acknowledgement", 2)] {
        let pg = Pg::emitted("t", 2 * rows).await?;
        let store = CdcStore::new(&PgOutbox::default(), pg.pool.clone(), &pg.url)?;
        report.rate(name, 2 * rows, drain(store, 2 * rows, Duration::from_millis(delay)).await?);
    }
    Ok(())
}

struct Far(AtomicU64);

#[async_trait]
impl Publisher for Far {
    async fn publish(&self, _: &Event) -> Result<(), PublishError> {
        tokio::time::sleep(Duration::from_millis(100)).await;
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

/// Each is bound by its window. They are timed once they have shared out the keys.
async fn on_a_slow_link(report: &mut Report, rows: u64) -> Result<()> {
    const TIME: Duration = Duration::from_secs(3);
    for (name, count) in [("one relay on a slow link", 1), ("four relays on a slow link", 4)] {
        let pg = Pg::new().await?;
        let far = Arc::new(Far(AtomicU64::new(0)));
        pg.fill("outbox", "t", rows, rows).await?;
        let relays = (0..count)
            .map(|_| Relay::new(pg.store(), Arc::clone(&far)).window(256).run_until(std::future::pending()));
        let _running = tokio::task::JoinSet::from_iter(relays);
        tokio::time::sleep(TIME / 2).await;
        let before = far.0.load(Relaxed);
        tokio::time::sleep(TIME).await;
        report.rate(name, far.0.load(Relaxed) - before, TIME.as_secs_f64());
    }
    Ok(())
}

struct Down;

#[async_trait]
impl Publisher for Down {
    async fn publish(&self, _: &Event) -> Result<(), PublishError> {
        Err(PublishError::unavailable("down"))
    }
}

pub(crate) async fn stressed(report: &mut Report, rows: u64) -> Result<()> {
    let pg = Pg::new().await?;
    let mut snapshot = pg.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
    sqlx::raw_sql("SELECT 1").execute(&mut *snapshot).await?;
    pg.sql(&format!("INSERT INTO outbox (topic) SELECT 't' FROM generate_series(1, 3 * {rows}); UPDATE outbox SET published_at = now()")).await?;
    pg.fill("outbox", "t", rows, KEYS).await?;
    report.rate("under an old snapshot", rows, drain(pg.store(), rows, Duration::ZERO).await?);
    drop(snapshot);

    // As a relay leaves them: a dead row for each of 100 keys, and the rest parked behind.
    let pg = Pg::new().await?;
    pg.sql(&format!(
        "INSERT INTO outbox (topic, message_key, held_key, state, last_error)
         SELECT 't', 'h' || n % 100, 'h' || n % 100, 1 + (n < 100)::int, CASE WHEN n < 100 THEN 'dead' END FROM generate_series(0, 5 * {rows}) n"
    ))
    .await?;
    pg.fill("outbox", "t", rows, KEYS).await?;
    report.rate("beside held rows", rows, drain(pg.store(), rows, Duration::ZERO).await?);

    let pg = Pg::new().await?;
    pg.fill("outbox", "t", 10 * rows, KEYS).await?;
    report.rate("ten times the backlog", 10 * rows, drain(pg.store(), 10 * rows, Duration::ZERO).await?);

    let pg = Pg::new().await?;
    pg.fill("outbox", "t", rows, KEYS).await?;
    let all_parked = async {
        let sql = "SELECT EXISTS (SELECT FROM outbox WHERE state = 0 AND published_at IS NULL)";
        while sqlx::query_scalar(sql).fetch_one(&pg.pool).await.unwrap_or(true) {
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    Relay::new(pg.store(), Down).run_until(all_parked).await?;
    pg.sql("VACUUM ANALYZE outbox").await?;
    report.rate("the backlog of an outage", rows, drain(pg.store(), rows, Duration::ZERO).await?);

    // After each ten rows comes one for a Kafka that never answers.
    let pg = Pg::new().await?;
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    pg.sql(&format!(
        "INSERT INTO outbox (topic, message_key, payload)
         SELECT topic, topic || n % {KEYS}, convert_to({PAYLOAD}, 'UTF8') FROM generate_series(0, {rows} - 1) n,
         unnest(ARRAY['t', 'down']) topic WHERE topic = 't' OR n % 10 = 0 ORDER BY n; ANALYZE outbox"
    ))
    .await?;
    let down = KafkaPublisher::connect(&silent.local_addr()?.to_string())?;
    let relay = |checker| {
        let router = Router::new().route(["down"], down).route(["*"], checker);
        Relay::new(pg.store(), router).shutdown_grace(Duration::ZERO)
    };
    report.rate("beside a route that is down", rows, drain_by(relay, rows, Duration::ZERO).await?);
    on_a_slow_link(report, rows).await
}

/// The ceiling is on a table with only the public columns: read 1,000 rows, and mark them by id.
macro_rules! measure {
    ($report:expr, $name:literal, $rows:expr, $outbox:expr, $pool:expr, $textbook:expr, $hint:literal, $payload:expr) => {{
        let pool = $pool;
        let rows = $rows;
        let run = async |sql: String| sqlx::raw_sql(AssertSqlSafe(sql)).execute(&pool).await.map(drop);
        $outbox.migrate(&pool).await?;
        run($textbook.to_owned()).await?;
        let digits = "(SELECT 0 AS d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9)";
        let numbers = (0..=(rows - 1).ilog10()).fold("SELECT 0 AS n".to_owned(), |inner, _| format!("SELECT n * 10 + d AS n FROM ({inner}) a, {digits} b"));
        let select = format!("SELECT 't', concat('k', n % {KEYS}), {} FROM ({numbers}) c WHERE n < {rows} ORDER BY n", $payload);
        run(format!("INSERT INTO outbox (topic, message_key, payload) {select}")).await?;
        run("INSERT INTO textbook (event_id, topic, message_key, payload) SELECT event_id, topic, message_key, payload FROM outbox ORDER BY id".into()).await?;

        let mut order = Order::new(rows, KEYS);
        let began = Instant::now();
        while order.left > 0 {
            let select = concat!("SELECT id, topic, message_key, payload FROM textbook ", $hint, " WHERE published_at IS NULL ORDER BY id LIMIT 1000");
            let batch: Vec<(i64, String, String, Vec<u8>)> = sqlx::query_as(select).fetch_all(&pool).await?;
            batch.iter().for_each(|row| order.see(&row.3));
            let ids: Vec<_> = batch.iter().map(|row| row.0.to_string()).collect();
            run(format!("UPDATE textbook SET published_at = CURRENT_TIMESTAMP WHERE id IN ({})", ids.join(","))).await?;
        }
        order.check()?;
        $report.rate(concat!($name, ", SQL ceiling"), rows, began.elapsed().as_secs_f64());
        $report.rate($name, rows, drain($outbox.store(pool.clone()), rows, Duration::ZERO).await?);
    }};
}

pub(crate) async fn other_databases(report: &mut Report, rows: u64) -> Result<()> {
    let columns = "event_id CHAR(36) NOT NULL UNIQUE, topic TEXT, message_key TEXT, payload BLOB, published_at DATETIME";
    let server = variable("TEST_MYSQL_URL")?;
    sqlx::raw_sql("DROP DATABASE IF EXISTS bench; CREATE DATABASE bench")
        .execute(&MySqlPool::connect(&server).await?)
        .await?;
    let pool = MySqlPool::connect(&format!("{}/bench", server.trim_end_matches("/mysql"))).await?;
    let textbook = format!(
        "CREATE TABLE textbook (id BIGINT AUTO_INCREMENT PRIMARY KEY, {columns}, KEY pending (published_at, id))"
    );
    measure!(report, "MySQL", rows, MySqlOutbox::default(), pool, textbook, "FORCE INDEX (pending)", PAYLOAD);

    let folder = tempfile::tempdir()?;
    let pool = SqlitePool::connect_with(connect_options(folder.path().join("bench.db"))).await?;
    let textbook = format!(
        "CREATE TABLE textbook (id INTEGER PRIMARY KEY, {columns}); CREATE INDEX pending ON textbook (id) WHERE published_at IS NULL"
    );
    measure!(
        report,
        "SQLite",
        rows,
        SqliteOutbox::default(),
        pool,
        textbook,
        "INDEXED BY pending",
        "CAST(printf('\"%010d%.244c\"', n, 'x') AS BLOB)"
    );
    Ok(())
}
