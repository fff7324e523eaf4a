//! Writes in rounds: all the entries that wait, and then one wait for the disk.
//!
//! `WAITAOF` blocks its connection, for up to a second with `appendfsync everysec`. So messages must share one.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Pipeline, RedisResult, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use txoutbox_core::PublishError;
use txoutbox_core::publisher::FailureClass;

use crate::durability::{self, Synced};
use crate::link::{Link, classified};

/// The most in one round, and the most that wait for the next.
const ROUND_ENTRIES: usize = 4096;
/// A server's settings can change while it runs.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Write {
    pub command: Cmd,
    pub outcome: oneshot::Sender<Result<(), PublishError>>,
}

/// Starts a task that ends when the sender is dropped.
pub(crate) fn spawn(link: Arc<Link>, accepts_loss: bool) -> mpsc::Sender<Write> {
    let (sender, writes) = mpsc::channel(ROUND_ENTRIES);
    tokio::spawn(Writer { link, accepts_loss, checked_at: None }.run(writes));
    sender
}

struct Writer {
    link: Arc<Link>,
    accepts_loss: bool,
    /// When the server was last found to keep its writes, unless a round has failed since.
    checked_at: Option<Instant>,
}

impl Writer {
    async fn run(mut self, mut writes: mpsc::Receiver<Write>) {
        let mut round = Vec::new();
        while writes.recv_many(&mut round, ROUND_ENTRIES).await > 0 {
            let mut pipeline = Pipeline::new();
            let mut waiters = Vec::new();
            for write in round.drain(..).filter(|write| !write.outcome.is_closed()) {
                pipeline.add_command(write.command);
                waiters.push(write.outcome);
            }
            if waiters.is_empty() {
                continue;
            }
            match self.write(pipeline).await {
                Ok(replies) => {
                    for (waiter, reply) in waiters.into_iter().zip(replies) {
                        let _ = waiter.send(reply);
                    }
                }
                Err(error) => {
                    self.start_anew();
                    for waiter in waiters {
                        let _ = waiter.send(Err(error.clone()));
                    }
                }
            }
        }
    }

    async fn write(&mut self, mut pipeline: Pipeline) -> Result<Vec<Result<(), PublishError>>, PublishError> {
        if !self.accepts_loss {
            self.check().await?;
            pipeline.add_command(durability::wait_for_disk());
        }
        let mut replies: Vec<RedisResult<Value>> = self.link.ask_all(pipeline.ignore_errors()).await?;
        if !self.accepts_loss {
            let reply =
                replies.pop().ok_or_else(durability::not_synced)?.map_err(PublishError::unavailable)?;
            if !matches!(redis::from_redis_value::<Synced>(reply), Ok((1.., _))) {
                return Err(durability::not_synced());
            }
        }
        let outcomes: Vec<_> = replies.into_iter().map(|reply| reply.map(drop).map_err(classified)).collect();
        let is_outage = |error: &PublishError| error.class() == FailureClass::Unavailable;
        if outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(is_outage)) {
            self.start_anew();
        }
        Ok(outcomes)
    }

    /// After a failover, the name leads to another server.
    fn start_anew(&mut self) {
        self.checked_at = None;
        self.link.disconnect();
    }

    /// The check comes before the writes, or each retry would add the entries again.
    async fn check(&mut self) -> Result<(), PublishError> {
        if self.checked_at.is_some_and(|at| at.elapsed() < CHECK_INTERVAL) {
            return Ok(());
        }
        if let Some(refusal) = durability::refusal(&self.link).await? {
            return Err(PublishError::unavailable(refusal));
        }
        self.checked_at = Some(Instant::now());
        Ok(())
    }
}
