//! What links cost.

use std::time::Duration;

use anyhow::Result;
use txoutbox::Relay;

use crate::load::{KEYS, Order, Pg, drain_in};
use crate::report::Report;
use crate::sustained;

pub(crate) async fn with_and_without(report: &mut Report, rows: u64) -> Result<()> {
    for (load, keys) in [("1,000 keys", KEYS), ("every key new", rows)] {
        for (way, has_links) in [("with links", true), ("without links", false)] {
            let pg = Pg::new().await?;
            pg.fill("outbox", "t", rows, keys).await?;
            let relay = |checker| Relay::new(pg.store(), checker).links(has_links);
            let seconds = drain_in(Order::new(rows, keys), relay, Duration::ZERO).await?;
            report.rate(&format!("drain, {load}, {way}"), rows, seconds);
        }
    }
    sustained::with_and_without_links(report).await
}
