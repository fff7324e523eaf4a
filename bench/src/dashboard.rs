//! How soon the dashboard's pages come, with a thousand outboxes of which one has ten million rows.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::report::Report;

const VISITS: usize = 20;
const PATIENCE: Duration = Duration::from_secs(600);
/// In a page that lacks a result, and will ask again.
const AWAITED: &str = " data-awaited>";

async fn visit(address: &str, query: &str) -> Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    let mut page = String::new();
    let request =
        format!("GET /?{query} HTTP/1.0\r\naccept: text/html\r\nauthorization: Bearer bench\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    stream.read_to_string(&mut page).await?;
    ensure!(page.starts_with("HTTP/1.0 200"), "{query}: {:?}", page.lines().next());
    Ok(page)
}

pub(crate) async fn pages(report: &mut Report, rows: u64) -> Result<()> {
    let pg = crate::fleet::with_tenants().await?;
    // Of the last hundredth, the first row of each key is dead, and holds the others.
    let unpublished = rows - rows / 100;
    let keys = rows / 1000;
    pg.sql(&format!(
        "INSERT INTO tenant_0.outbox (topic, message_key, payload, published_at, state, held_key, last_error)
         SELECT 't' || n % 10, 'k' || n % {keys}, 'x', CASE WHEN n < {unpublished} THEN now() END,
                CASE WHEN n < {unpublished} THEN 0 WHEN n < {unpublished} + {keys} THEN 2 ELSE 1 END,
                CASE WHEN n >= {unpublished} THEN 'k' || n % {keys} END,
                CASE WHEN n - {unpublished} BETWEEN 0 AND {keys} - 1 THEN 'refused' END
         FROM generate_series(0, {rows} - 1) n"
    ))
    .await?;
    pg.sql("VACUUM ANALYZE tenant_0.outbox").await?;

    let mut command = tokio::process::Command::new("target/release/outbox");
    command.args([
        "dashboard",
        "--database",
        &pg.url,
        "--table",
        "tenant_*.outbox",
        "--listen",
        "127.0.0.1:0",
    ]);
    let mut dashboard =
        command.env("OUTBOX_DASHBOARD_TOKEN", "bench").stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut log = BufReader::new(dashboard.stderr.take().context("no stderr")?).lines();
    let line = log.next_line().await?.context("the dashboard has ended")?;
    let address = line.split_once("address=").with_context(|| line.clone())?.1;

    for (name, query, wanted) in [
        ("the overview", "outbox=", "Trouble in 1 of 1,000.</h2>"),
        ("the status", "outbox=tenant_0.outbox", "rows-"),
        ("dead messages of a topic", "outbox=tenant_0.outbox&view=messages&state=dead&topic=t3", "rows-"),
        ("a deep page", "outbox=tenant_0.outbox&view=messages&state=published&before=100000", "rows-99999"),
        ("a count to confirm", "outbox=tenant_0.outbox&view=messages&state=dead&confirm=retry", "messages?"),
        ("a key", "outbox=tenant_0.outbox&find=k7", "This blocks it"),
        ("a key that is not there", "outbox=tenant_0.outbox&find=none", "Nothing matches"),
    ] {
        let began = Instant::now();
        let mut times = Vec::new();
        let mut whole_after = None;
        while times.len() < VISITS || whole_after.is_none() {
            let asked = Instant::now();
            let mut page = visit(address, query).await?;
            times.push(asked.elapsed().as_secs_f64() * 1e3);
            // The page's script asks again in this way.
            if page.contains(AWAITED) {
                page = visit(address, &format!("{query}&wait=true")).await?;
            }
            let is_whole =
                page.contains(wanted) && !page.contains(AWAITED) && !page.contains("still to be read");
            whole_after = whole_after.or(is_whole.then(|| began.elapsed()));
            ensure!(began.elapsed() < PATIENCE, "{name} never shows {wanted:?}");
            sleep(Duration::from_millis(200)).await;
        }
        times.sort_by(f64::total_cmp);
        report.add(&format!("{name}, p50"), "ms", times[times.len() / 2]);
        report.add(&format!("{name}, the slowest"), "ms", times[times.len() - 1]);
        report.add(
            &format!("{name}, whole after"),
            "ms",
            whole_after.unwrap_or_default().as_secs_f64() * 1e3,
        );
    }
    Ok(())
}
