//! What `consume` adds to a relay.

use std::sync::Arc;

use anyhow::Result;
use txoutbox::Publisher;
use txoutbox::consumer::{DEFAULT_HARD_BACKLOG_BYTES, DEFAULT_HARD_BACKLOG_ROWS};

use super::relay::{Work, work};
use crate::args::ConsumeArgs;
use crate::config::Settings;
use crate::database::{Database, on};
use crate::values::{AfterPublish, Source};
use crate::{sources, usage};

/// It refuses the flags that only a relay can heed. A config file may have them for one.
pub(super) fn flags(args: &ConsumeArgs) -> Result<Settings> {
    let flags = args.settings();
    for (option, is_given) in [
        ("--source cdc", flags.source == Some(Source::Cdc)),
        ("--source-table", flags.source_table.is_some()),
        ("--map", flags.map.is_some()),
        ("--skip-existing", flags.skip_existing == Some(true)),
        ("--notify", flags.notify == Some(true)),
        ("--after-publish", flags.after_publish.is_some_and(|after| after != AfterPublish::Delete)),
    ] {
        if is_given {
            return Err(usage(format!(
                "{option} is for `outbox relay`; a consumer polls its own table, and deletes what it has handled"
            )));
        }
    }
    Ok(flags)
}

pub(super) async fn work(
    name: &str,
    settings: &Settings,
    database: &Database,
    publisher: Arc<dyn Publisher>,
) -> Result<Work> {
    let sources = sources::connect(settings).await.map_err(usage)?;
    Ok(on!(database, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), name).forward(publisher).hard_backlog(
            settings.hard_backlog.unwrap_or(DEFAULT_HARD_BACKLOG_ROWS),
            settings.hard_backlog_bytes.unwrap_or(DEFAULT_HARD_BACKLOG_BYTES),
        );
        let mut consumer = sources.into_iter().fold(consumer, |consumer, source| consumer.from(source));
        if let Some(header) = &settings.id_header {
            consumer = consumer.id_header(header.trim());
        }
        work!(@apply consumer settings concurrency backlog);
        work!(consumer, settings)
    }))
}
