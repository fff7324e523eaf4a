//! The benchmark. `dev/bench` starts its servers and runs it.

mod baselines;
mod brokers;
mod consumer;
mod dashboard;
mod debezium;
mod drain;
mod fleet;
mod links;
mod live;
mod load;
mod reconcile;
mod report;
mod sustained;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use crate::report::Report;

#[derive(Parser)]
struct Options {
    /// Only these groups
    #[arg(value_parser = GROUPS)]
    groups: Vec<String>,
    /// How often each is measured
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Rows in the usual backlog
    #[arg(long, default_value_t = 100_000)]
    rows: u64,
    /// Run one consumer, as the group of that name does for each measure
    #[arg(long, hide = true, num_args = 4)]
    consume: Vec<String>,
    /// Run one role of the sustained load
    #[arg(long, hide = true, num_args = 3)]
    play: Vec<String>,
    /// Write a chart of the sustained rates to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

/// All but the last four run by default.
const GROUPS: [&str; 19] = [
    "sustained",
    "into-kafka",
    "drain",
    "links",
    "peers",
    "stress",
    "databases",
    "kafka",
    "cdc",
    "brokers",
    "consumer",
    "fleet",
    "latency",
    "writers",
    "debezium",
    "large",
    "dashboard",
    "reconcile",
    "soak",
];

#[tokio::main]
async fn main() -> Result<()> {
    let Options { groups, runs, rows, consume, play, chart } = Options::parse();
    let mut report = Report::default();
    if let [url, topic, way, concurrency] = &consume[..] {
        return consumer::process(url, topic, way, concurrency.parse()?).await;
    } else if let [role, url, topic] = &play[..] {
        return sustained::roles::play(role, url, topic).await;
    }
    let chosen = |group: &&str| {
        if groups.is_empty() {
            !matches!(*group, "large" | "dashboard" | "reconcile" | "soak")
        } else {
            groups.iter().any(|name| name == group)
        }
    };
    // Runs are interleaved, so that a slow minute falls on everything alike.
    for run in 0..runs {
        for group in GROUPS.into_iter().filter(chosen) {
            let report = &mut report;
            let measured = match group {
                "sustained" => sustained::whole_way(report).await,
                "into-kafka" => sustained::into_kafka(report).await,
                "soak" if run == 0 => sustained::soak(report).await,
                "drain" => drain::usual(report, rows).await,
                "links" => links::with_and_without(report, rows).await,
                "peers" => baselines::peers(report, rows).await,
                "stress" => drain::stressed(report, rows).await,
                "databases" => drain::other_databases(report, rows).await,
                "kafka" => brokers::kafka(report, rows).await,
                "cdc" => debezium::rates(report, 2 * rows).await,
                "brokers" => brokers::others(report, rows).await,
                "consumer" => consumer::from_kafka(report, rows).await,
                "fleet" => fleet::tenants(report, rows).await,
                "latency" => live::latency(report).await,
                "writers" => live::writers(report).await,
                "debezium" if run == 0 => debezium::same_bytes().await.and(debezium::cutover().await),
                "large" if run == 0 => live::large_table(report, 100 * rows).await,
                "dashboard" if run == 0 => dashboard::pages(report, 100 * rows).await,
                "reconcile" if run == 0 => reconcile::large_outbox(report, 100 * rows).await,
                _ => Ok(()),
            };
            measured.with_context(|| format!("in the group {group}"))?;
        }
    }
    print!("{report}");
    Ok(chart.map_or(Ok(()), |file| std::fs::write(file, report.chart()))?)
}
