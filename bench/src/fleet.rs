//! The binary over a thousand tenants: what they cost when idle, how soon one wakes, and how fast one drains.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};
use txoutbox::postgres::PgOutbox;

use crate::brokers::KafkaTopic;
use crate::live::server_seconds;
use crate::load::{KEYS, Pg, unique};
use crate::report::Report;

const TENANTS: usize = 1000;
const SETTLING: Duration = Duration::from_secs(10);
/// Long enough to hold the look at every table that is made twice a minute.
const IDLE: Duration = Duration::from_secs(30);

fn relay(pg: &Pg, table: &str, publish: &str) -> Result<tokio::process::Child> {
    let mut command = tokio::process::Command::new("target/release/outbox");
    command.args([
        "relay",
        "--database",
        &pg.url,
        "--table",
        table,
        "--publish",
        publish,
        "--listen",
        "127.0.0.1:0",
    ]);
    Ok(command.env("OUTBOX_LOG", "warn").stdout(Stdio::piped()).kill_on_drop(true).spawn()?)
}

async fn count(pg: &Pg, from: &str) -> Result<i64> {
    Ok(sqlx::query_scalar(sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {from}")))
        .fetch_one(&pg.pool)
        .await?)
}

fn peak_memory(relay: &tokio::process::Child) -> Result<f64> {
    crate::load::peak_memory(&relay.id().context("the relay has ended")?.to_string())
}

pub(crate) async fn with_tenants() -> Result<Pg> {
    let pg = Pg::empty().await?;
    for n in 0..TENANTS {
        pg.sql(&format!("CREATE SCHEMA tenant_{n}")).await?;
        pg.sql(&PgOutbox::new(&format!("tenant_{n}.outbox"))?.migration_sql(0)?).await?;
    }
    pg.sql("VACUUM ANALYZE pg_class, pg_attribute, pg_namespace, pg_depend").await?;
    Ok(pg)
}

pub(crate) async fn tenants(report: &mut Report, rows: u64) -> Result<()> {
    let pg = with_tenants().await?;
    idle(report, &pg).await?;
    for (name, table, tenant) in
        [("one outbox alone", "tenant_0.outbox", 0), ("one busy tenant among 1,000", "tenant_*.outbox", 1)]
    {
        busy(report, &pg, name, (table, tenant), 4 * rows).await?;
    }
    Ok(())
}

async fn idle(report: &mut Report, pg: &Pg) -> Result<()> {
    let mut relay = relay(pg, "tenant_*.outbox", "stdout:")?;
    let mut lines = BufReader::new(relay.stdout.take().context("no stdout")?).lines();
    sleep(SETTLING).await;
    let before = server_seconds(pg).await?;
    sleep(IDLE).await;
    report.add(
        "1,000 idle tenants, the database",
        "% of a core",
        (server_seconds(pg).await? - before) * 100.0 / IDLE.as_secs_f64(),
    );

    let mut waits = Vec::new();
    for n in 0..50 {
        sleep(Duration::from_millis(n * 37 % 200)).await;
        let began = Instant::now();
        pg.sql(&format!("INSERT INTO tenant_{}.outbox (topic) VALUES ('t')", n * 19 + 2)).await?;
        timeout(IDLE, lines.next_line()).await??.context("the relay has ended")?;
        waits.push(began.elapsed().as_secs_f64() * 1e3);
    }
    waits.sort_by(f64::total_cmp);
    report.add("1,000 idle tenants, a new message, p50", "ms", waits[waits.len() / 2]);
    report.add("1,000 idle tenants, a new message, the slowest", "ms", waits[waits.len() - 1]);
    let connections = count(pg, "pg_stat_activity WHERE application_name = 'txoutbox'").await?;
    report.add("1,000 idle tenants, connections", "open", connections as f64);
    report.add("1,000 idle tenants, memory", "MiB", peak_memory(&relay)?);
    Ok(())
}

/// Timed from the commit of a backlog under a relay that runs already, so waking counts.
async fn busy(
    report: &mut Report,
    pg: &Pg,
    name: &str,
    (table, tenant): (&str, usize),
    rows: u64,
) -> Result<()> {
    let topic = KafkaTopic::new(unique()).await?;
    let outbox = format!("tenant_{tenant}.outbox");
    let relay = relay(pg, table, &format!("kafka://{}", topic.brokers))?;
    sleep(SETTLING / 2).await;
    pg.insert(&outbox, &topic.name, rows, KEYS).await?;
    let began = Instant::now();
    let last = format!(
        "(SELECT published_at FROM {outbox} ORDER BY id DESC LIMIT {KEYS}) last WHERE published_at IS NOT NULL"
    );
    while count(pg, &last).await? < KEYS as i64 {
        ensure!(began.elapsed() < 10 * IDLE, "the backlog does not drain");
        sleep(Duration::from_millis(50)).await;
    }
    report.rate(name, rows, began.elapsed().as_secs_f64());
    report.add(&format!("{name}, memory"), "MiB", peak_memory(&relay)?);
    topic.check(rows, KEYS).await
}
