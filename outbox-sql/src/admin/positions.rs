//! The operator's view of a consumer's positions and gaps, and the acts on them.

use async_trait::async_trait;
use txoutbox_core::admin::{Action, Actor, Positions, Rewind, Status, StreamStatus};
use txoutbox_core::{Error, ErrorKind, Result, limits, tracing};

use crate::database::Database;
use crate::dialect::Dialect;
use crate::holes;
use crate::store::SqlStore;

const GAPS_SHOWN: usize = 20;
const STREAMS_NAMED: usize = 10;

pub(super) async fn describe<D: Dialect>(
    database: &Database<D>,
    consumer: &str,
    status: &mut Status,
) -> Result<()> {
    let positions = database.positions().await?;
    status.streams = positions.iter().filter_map(|(name, stored)| StreamStatus::read(name, stored)).collect();
    status.open_gaps = database.gaps(GAPS_SHOWN).await?;
    status.gaps = status.open_gaps.len() as u64;
    if status.open_gaps.len() == GAPS_SHOWN {
        status.gaps = database.value("count_gaps", &[]).await?;
    }
    status.problems.extend(status.streams.iter().filter_map(|stream| stream.problem(consumer)));
    status.problems.extend(status.open_gaps.iter().map(|gap| gap.problem(consumer)));
    Ok(())
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

#[async_trait]
impl<D: Dialect> Positions for SqlStore<D> {
    async fn rewind(&self, by: &Actor, stream: Option<&str>, to: &Rewind) -> Result<Vec<String>> {
        let database = self.checked().await?;
        let mut logs = database.positions().await?;
        logs.retain(|name, stored| StreamStatus::read(name, stored).is_some());
        let known = format!("{:?}", Vec::from_iter(logs.keys().take(STREAMS_NAMED)));
        if logs.is_empty() {
            return Err(invalid(
                "this consumer has read no log, so it has nothing to rewind; a queue keeps no message, so replay its \
                 events from the writer's outbox"
                    .to_owned(),
            ));
        }
        // A name begins with its broker's. What follows stands for the streams that have it, as a topic does.
        let is_meant = |name: &str, meant: &str| {
            format!("{name}/").starts_with(&format!("{meant}/"))
                || format!("{name}/").contains(&format!("/{meant}/"))
        };
        match stream {
            Some(meant) if logs.contains_key(meant) => logs.retain(|name, _| name == meant),
            Some(meant) => logs.retain(|name, _| is_meant(name, meant)),
            None => {}
        }
        if logs.is_empty() {
            return Err(invalid(format!(
                "this consumer has no such stream; `outbox status` lists them: {known}"
            )));
        } else if matches!(to, Rewind::Position(_)) && logs.len() > 1 {
            return Err(invalid(format!("a position is that of one stream, so name one of {known}")));
        }
        let requests =
            logs.iter().map(|(name, stored)| to.request(name, stored)).collect::<Result<Vec<_>>>()?;
        let target = match stream {
            Some(stream) => format!("stream {stream}, to {to}"),
            None => format!("all streams, to {to}"),
        };
        let mut trail = database.begin_trail(by, Action::Rewind, target).await?;
        for (stream, position) in logs.keys().zip(requests) {
            database.change_on_record("rewind", &holes![stream = &**stream, position], &mut trail).await?;
        }
        if database.history().await?.markers_expired_before.is_some() {
            tracing::warn!(
                "some of this consumer's markers have expired, so events that old take effect again"
            );
        }
        Ok(logs.into_keys().collect())
    }

    async fn close_gaps(&self, by: &Actor, id: Option<&str>) -> Result<u64> {
        if let Some(id) = id {
            limits::check_name("gap's id", id).map_err(invalid)?;
        }
        let database = self.checked().await?;
        // The gap's row goes, so its record says what it was.
        let gaps = database.gaps(if id.is_some() { usize::MAX } else { STREAMS_NAMED }).await?;
        let closing = gaps.iter().filter(|gap| id.is_none_or(|id| id == gap.id));
        let described =
            Vec::from_iter(closing.map(|gap| format!("gap {} in {}: {}", gap.id, gap.stream, gap.detail)));
        if described.is_empty() {
            return Ok(0);
        }
        let target = format!("{}{}", if id.is_none() { "all; " } else { "" }, described.join("; "));
        let mut trail = database.begin_trail(by, Action::CloseGap, target).await?;
        database.change_on_record("close_gaps", &holes![id], &mut trail).await
    }
}
