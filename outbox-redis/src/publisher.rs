use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{Client, cmd};
use tokio::sync::{mpsc, oneshot};
use txoutbox_core::publisher::{Durability, FailureClass};
use txoutbox_core::{Event, PublishError, Publisher, Result};

use crate::link::{Link, client};
use crate::writer::{self, Write};
use crate::{durability, wire};

/// Adds each event to the stream of its topic's name, which is created if need be, and waits until it is on disk.
///
/// The example of [`RedisSource`](crate::RedisSource) publishes with one.
#[must_use]
pub struct RedisPublisher {
    link: Arc<Link>,
    accepts_loss: bool,
    /// Started at the first publish.
    writer: Mutex<Option<mpsc::Sender<Write>>>,
}

impl RedisPublisher {
    /// A publisher with a client that the service already has. It opens a connection of its own.
    pub fn new(client: Client) -> Self {
        Self { link: Arc::new(Link::new(client)), accepts_loss: false, writer: Mutex::default() }
    }

    /// A publisher for `redis://` or `rediss://`. It does not wait for the server. The option `?accept_loss=true`
    /// is the same as [`accept_loss`](Self::accept_loss).
    pub fn connect(url: &str) -> Result<Self> {
        let publisher = Self::new(client(url)?);
        let accepts_loss = redis::parse_redis_url(url).is_some_and(|url| {
            url.query_pairs().any(|(name, value)| name == "accept_loss" && value == "true")
        });
        Ok(if accepts_loss { publisher.accept_loss() } else { publisher })
    }

    /// Counts a message as published once it is in the server's memory, so that a crash or an eviction can lose it.
    /// Without this, a server that has no append-only file, or that evicts keys, is refused.
    pub fn accept_loss(self) -> Self {
        Self { accepts_loss: true, writer: Mutex::default(), ..self }
    }

    fn writer(&self) -> mpsc::Sender<Write> {
        let mut writer = self.writer.lock();
        // The writer's runtime may have ended.
        writer.take_if(|writer| writer.is_closed());
        writer.get_or_insert_with(|| writer::spawn(Arc::clone(&self.link), self.accepts_loss)).clone()
    }
}

#[async_trait]
impl Publisher for RedisPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let mut command = cmd("XADD");
        wire::add_fields(command.arg(event.topic()).arg("*"), event);
        let (outcome, written) = oneshot::channel();
        // If that fails, so does the wait.
        let _ = self.writer().send(Write { command, outcome }).await;
        written.await.map_err(|_| PublishError::unavailable("Redis gave no reply to the message"))?
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        // A user may lack the right to PING.
        Some(self.link.ask(&cmd("PING")).await.or_else(|error| match error.class() {
            FailureClass::Unavailable => Err(error),
            _ => Ok(()),
        }))
    }

    async fn durability(&self, _topic: &str) -> Option<Result<Durability, PublishError>> {
        let at_risk = |reason: &str| Durability::AtRisk(reason.to_owned());
        if self.accepts_loss {
            return Some(Ok(at_risk("accept_loss is set, so a crash can lose acknowledged messages")));
        }
        Some(durability::refusal(&self.link).await.map(|refusal| match refusal {
            Some(reason) => Durability::Refused(reason),
            None => at_risk("a crash loses nothing, and a failover loses what the replica lacks"),
        }))
    }
}

impl fmt::Debug for RedisPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisPublisher").finish_non_exhaustive()
    }
}
