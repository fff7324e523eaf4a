//! A relay beside running writers: latency, the cost of enqueue, idle load and a large table.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use txoutbox::postgres::{CdcStore, PgOutbox, set_notify, wake_on_notify};
use txoutbox::{Admin, Event, Message, PublishError, Publisher, Relay, Store, Uuid, async_trait};

use crate::baselines::TEXTBOOK_TABLE;
use crate::load::{KEYS, Order, Pg, drain};
use crate::report::Report;

const SECOND: Duration = Duration::from_secs(1);

fn payload(n: u64) -> String {
    format!("\"{n:010}{}\"", "x".repeat(244))
}

fn message(n: u64) -> Message {
    Message::new("t", payload(n)).key(format!("k{}", n % KEYS))
}

#[derive(Default)]
struct Arrivals(Mutex<Vec<(Event, Instant)>>);

#[async_trait]
impl Publisher for Arrivals {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.0.lock().unwrap().push((event.clone(), Instant::now()));
        Ok(())
    }
}

/// From sending `COMMIT` until the publisher has the event, so it includes the commit's own flush.
pub(crate) async fn latency(report: &mut Report) -> Result<()> {
    for name in ["at 1,000 commits/s", "idle, polling", "idle, wake()", "idle, NOTIFY", "idle, CDC"] {
        let pg = Pg::new().await?;
        let outbox = PgOutbox::default();
        let arrivals = Arc::new(Arrivals::default());
        let (count, gap) = if name.starts_with("idle") { (40, SECOND / 14) } else { (4000, SECOND / 1000) };
        let store: Box<dyn Store> = if name.ends_with("CDC") {
            Box::new(CdcStore::new(&outbox, pg.pool.clone(), &pg.url)?)
        } else {
            Box::new(pg.store())
        };
        let relay = Relay::new(store, Arc::clone(&arrivals));
        let handle = relay.handle();
        let relay = tokio::spawn(relay.run_until(std::future::pending()));
        set_notify(&outbox, &pg.pool, name.ends_with("NOTIFY")).await?;
        let start = tokio::time::Instant::now() + SECOND / 2;
        let writer = async |first: u64| {
            let mut connection = pg.pool.acquire().await?;
            let mut commits = Vec::new();
            for n in (first..count).step_by(8) {
                tokio::time::sleep_until(start + gap * n as u32).await;
                let mut transaction = sqlx::Connection::begin(&mut *connection).await?;
                let id = outbox.enqueue(&mut transaction, message(n)).await?;
                commits.push((id.to_string(), Instant::now()));
                transaction.commit().await?;
                if name.ends_with("wake()") {
                    handle.wake();
                }
            }
            sleep(SECOND / 4).await;
            anyhow::Ok(commits)
        };
        let commits = tokio::select! {
            commits = try_join_all((0..8).map(writer)) => commits?.concat(),
            () = wake_on_notify(&outbox, &pg.pool, handle.clone()) => Vec::new(),
        };
        let commits = std::collections::HashMap::<_, _>::from_iter(commits);
        let mut order = Order::new(count, KEYS);
        let mut waits = Vec::new();
        for (event, at) in arrivals.0.lock().unwrap().iter() {
            order.see(event.payload().context("a tombstone")?);
            waits.push((*at - commits[event.id()]).as_secs_f64() * 1000.0);
        }
        order.check()?;
        waits.sort_by(f64::total_cmp);
        report.add(&format!("latency {name}, p50"), "ms", waits[waits.len() / 2]);
        if count > 1000 {
            report.add(&format!("latency {name}, p99"), "ms", waits[waits.len() * 99 / 100]);
        }
        relay.abort();
    }
    idle_load(report).await
}

async fn idle_load(report: &mut Report) -> Result<()> {
    for who in ["relay", "CDC relay", "consumer"] {
        let pg = Pg::new().await?;
        let outbox = PgOutbox::default();
        let mut options = vec![
            if who == "consumer" { "consume" } else { "relay" },
            "--publish",
            "stdout:",
            "--database",
            &pg.url,
        ];
        options.extend(if who == "consumer" {
            ["--consumer", "c"]
        } else {
            ["--source", if who == "relay" { "poll" } else { "cdc" }]
        });
        pg.fill("outbox", "t", 10, KEYS).await?;
        outbox.intake(pg.pool.clone(), ["c"]).publish(&Event::new("1", "t")).await?;
        let mut command = tokio::process::Command::new("target/release/outbox");
        let _running = command
            .args(options)
            .env("OUTBOX_LOG", "warn")
            .stdout(std::process::Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        sleep(3 * SECOND).await;
        let before = server_seconds(&pg).await?;
        sleep(4 * SECOND).await;
        report.add(
            &format!("an idle {who}'s load on PostgreSQL"),
            "% of a core",
            (server_seconds(&pg).await? - before) / 4.0 * 100.0,
        );
    }
    Ok(())
}

/// The processor time of this database's sessions.
pub(crate) async fn server_seconds(pg: &Pg) -> Result<f64> {
    let sessions: Vec<i32> = sqlx::query_scalar("SELECT pid FROM pg_stat_activity WHERE datname = 'bench'")
        .fetch_all(&pg.pool)
        .await?;
    let nanos = sessions.iter().filter_map(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    });
    Ok(nanos.sum::<f64>() / 1e9)
}

/// Commits per second, of one business statement and one message each.
async fn commit_rate(pg: &Pg, ours: bool) -> Result<f64> {
    let deadline = Instant::now() + 3 * SECOND;
    let writers = (0..32).map(|_| {
        let pool = pg.pool.clone();
        tokio::spawn(async move {
            let mut connection = pool.acquire().await?;
            let outbox = PgOutbox::default();
            let mut commits = 0;
            while Instant::now() < deadline {
                let mut transaction = sqlx::Connection::begin(&mut *connection).await?;
                sqlx::query("SELECT $1").bind(1).execute(&mut *transaction).await?;
                if ours {
                    outbox.enqueue(&mut transaction, message(commits)).await?;
                } else {
                    let insert = sqlx::query("INSERT INTO textbook (event_id, topic, message_key, payload) VALUES ($1::uuid, 't', $2, $3)");
                    let insert = insert.bind(Uuid::now_v7().to_string()).bind(format!("k{}", commits % KEYS));
                    insert.bind(payload(commits).into_bytes()).execute(&mut *transaction).await?;
                }
                transaction.commit().await?;
                commits += 1;
            }
            anyhow::Ok(commits)
        })
    });
    Ok(try_join_all(writers).await?.into_iter().sum::<Result<u64>>()? as f64 / 3.0)
}

pub(crate) async fn writers(report: &mut Report) -> Result<()> {
    let pg = Pg::new().await?;
    pg.sql(TEXTBOOK_TABLE).await?;
    report.add("32 writers, bare INSERT", "per s", commit_rate(&pg, false).await?);
    report.add("32 writers, enqueue", "per s", commit_rate(&pg, true).await?);
    Ok(())
}

/// A table of `rows` published rows, of which half have expired.
pub(crate) async fn large_table(report: &mut Report, rows: u64) -> Result<()> {
    const BACKLOG: u64 = 100_000;
    let pg = Pg::new().await?;
    pg.sql(&format!(
        "INSERT INTO outbox (event_id, topic, published_at)
         SELECT lpad(to_hex(n), 32, '0')::uuid, 't', now() - interval '2 days' * (1 - n::float / {rows}) FROM generate_series(1, {rows}) n"
    ))
    .await?;
    pg.sql("VACUUM ANALYZE outbox").await?;
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let arguments = ["relay", "--publish", "stdout:", "--database", &pg.url, "--listen", &address];
    let relay =
        tokio::process::Command::new("target/release/outbox").args(arguments).kill_on_drop(true).spawn()?;
    sleep(2 * SECOND).await;
    let began = Instant::now();
    let mut socket = tokio::net::TcpStream::connect(&address).await?;
    let mut metrics = String::new();
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    socket.read_to_string(&mut metrics).await?;
    ensure!(metrics.contains("outbox_pending"), "the backlog was not sampled");
    report.add("a scrape of the large table", "ms", began.elapsed().as_secs_f64() * 1000.0);
    drop(relay);

    let store = pg.store();
    let cleanup = async move { store.cleanup(86_400 * SECOND, &|_| ()).await };
    let pace = async |report: &mut Report, when: &str| {
        report.add(&format!("32 writers {when} cleanup"), "per s", commit_rate(&pg, true).await?);
        pg.sql("DELETE FROM outbox WHERE published_at IS NULL; DELETE FROM outbox_relays").await?;
        let select = format!(
            "SELECT 't', 'k' || n % {KEYS}, convert_to({}, 'UTF8') FROM generate_series(0, {BACKLOG} - 1) n",
            crate::load::PAYLOAD
        );
        pg.sql(&format!("INSERT INTO outbox (topic, message_key, payload) {select}")).await?;
        report.rate(
            &format!("marking {when} cleanup"),
            BACKLOG,
            drain(pg.store(), BACKLOG, Duration::ZERO).await?,
        );
        anyhow::Ok(())
    };
    pace(report, "before").await?;
    let began = Instant::now();
    let cleanup = tokio::spawn(cleanup);
    pace(report, "during").await?;
    ensure!(!cleanup.is_finished(), "cleanup ended too soon to be measured");
    report.rate("cleanup", cleanup.await??, began.elapsed().as_secs_f64());
    Ok(())
}
