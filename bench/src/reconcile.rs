//! How fast `outbox reconcile` accounts for a large outbox, and in how much memory.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::sleep;

use crate::load::{KEYS, PAYLOAD, Pg, peak_memory};
use crate::report::Report;

/// One event in this many has no marker.
const LOST_EVERY: u64 = 10_000;

pub(crate) async fn large_outbox(report: &mut Report, rows: u64) -> Result<()> {
    let pg = Pg::new().await?;
    pg.sql(&format!(
        "INSERT INTO outbox (topic, message_key, payload, published_at)
         SELECT 'orders', 'k' || n % {KEYS}, convert_to({PAYLOAD}, 'UTF8'), now() - interval '1 hour' FROM generate_series(1, {rows}) n;
         INSERT INTO outbox_inbox (consumer, event_id) SELECT 'shipping', event_id FROM outbox WHERE id % {LOST_EVERY} <> 1;
         INSERT INTO outbox_consumers VALUES ('shipping'), ('billing')"
    ))
    .await?;
    pg.sql("VACUUM ANALYZE").await?;
    pg.sql("CHECKPOINT").await?;
    for (name, consumer, missing) in
        [("reconcile", "shipping", rows.div_ceil(LOST_EVERY)), ("reconcile, all missing", "billing", rows)]
    {
        let began = Instant::now();
        let (counts, peak) = run(&pg, consumer).await?;
        report.rate(name, rows, began.elapsed().as_secs_f64());
        report.add(&format!("{name}, peak memory"), "MiB", peak);
        for wanted in [format!("\"applied\":{},", rows - missing), format!("\"missing\":{missing},")] {
            ensure!(counts.contains(&wanted), "{name} did not find {wanted} {counts}");
        }
    }
    Ok(())
}

/// Returns the last line of the result, which has the counts, and the peak memory.
async fn run(pg: &Pg, consumer: &str) -> Result<(String, f64)> {
    let mut command = tokio::process::Command::new(std::env::current_exe()?.with_file_name("outbox"));
    command.args(["reconcile", "--database", &pg.url, "--consumer", consumer, "--topic", "orders", "--json"]);
    let mut process = command.env("OUTBOX_LOG", "warn").stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let id = process.id().context("it has ended")?.to_string();
    let mut lines = BufReader::new(process.stdout.take().context("no stdout")?).lines();
    let reading = async {
        let mut last = String::new();
        while let Some(line) = lines.next_line().await? {
            last = line;
        }
        anyhow::Ok(last)
    };
    let watching = async {
        let mut peak = 0.0;
        while let Ok(so_far) = peak_memory(&id) {
            peak = so_far;
            sleep(Duration::from_millis(20)).await;
        }
        peak
    };
    let (last, peak) = tokio::join!(reading, watching);
    Ok((last?, peak))
}
