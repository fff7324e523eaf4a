//! The names under which the consumer stores positions. They must not change.

use txoutbox_core::Result;
use txoutbox_core::consumer::Subscription;

#[derive(Default)]
pub(crate) struct Names {
    pub server_label: Option<String>,
}

/// What earlier releases stored for a subject of a limits stream.
#[derive(Clone, Copy)]
pub(crate) struct OldPosition {
    /// When the stream was created, in nanoseconds.
    pub created: i128,
    /// The sequence number up to which the subject is stored.
    pub sequence: u64,
}

impl Names {
    /// The name of a stream, or of a subject in whichever streams.
    pub(crate) fn of(&self, what: &str) -> String {
        match &self.server_label {
            Some(server) => format!("jetstream@{server:?}/{what}"),
            None => format!("jetstream/{what}"),
        }
    }

    pub(crate) fn log(&self, stream: &str, subject: &str) -> String {
        self.of(&format!("{stream}/{subject}"))
    }

    /// Whether the consumer has ever taken the subject from this stream.
    pub(crate) async fn was_read(
        &self,
        stream: &str,
        subject: &str,
        subscription: &Subscription,
    ) -> Result<bool> {
        Ok(subscription.position(&self.log(stream, subject)).await?.is_some()
            || subscription.position(&self.of(stream)).await?.is_some()
            || OldPosition::of(stream, subject, subscription).await?.is_some())
    }
}

impl OldPosition {
    pub(crate) async fn of(stream: &str, subject: &str, subscription: &Subscription) -> Result<Option<Self>> {
        let stored = subscription.position(&format!("nats/{stream}/{subject}")).await?;
        let parse = |stored: &str| {
            let (created, sequence) = stored.split_once('/')?;
            Some(Self { created: created.parse().ok()?, sequence: sequence.parse().ok()? })
        };
        // Text that cannot be read is the position of no stream.
        Ok(stored.map(|stored| parse(&stored).unwrap_or(Self { created: 0, sequence: 0 })))
    }
}
