//! `rewind` and `close-gap`.

use anyhow::{Result, ensure};
use txoutbox::admin::{Actor, Positions};
use txoutbox::{Admin, printable};

use crate::args::RewindArgs;
use crate::error::usage;
use crate::output::line;

fn positions(admin: &dyn Admin) -> Result<&dyn Positions> {
    admin.positions().ok_or_else(|| usage("this command works on a consumer; give --consumer NAME"))
}

pub(super) async fn rewind(admin: &dyn Admin, args: RewindArgs) -> Result<()> {
    let stream = args.stream.as_deref().map(str::trim);
    for stream in positions(admin)?.rewind(&args.by.actor()?, stream, &args.to).await? {
        line(format!("{} is rewound to {}", printable(&stream), args.to))?;
    }
    if admin.status().await?.relays.is_empty() {
        tracing::info!("the consumer is not running; it will read from there when it starts");
    }
    Ok(())
}

pub(super) async fn close_gaps(admin: &dyn Admin, by: &Actor, id: Option<&str>) -> Result<()> {
    let closed = positions(admin)?.close_gaps(by, id.map(str::trim)).await?;
    ensure!(closed > 0 || id.is_none(), "no such gap is open; see `outbox status`");
    if let early @ 1.. = admin.status().await?.backlog.early {
        tracing::warn!(
            early,
            "closing a gap releases no key; list the events with `--state early`, and retry each key's first by its id"
        );
    }
    line(format!("{closed} closed"))
}
