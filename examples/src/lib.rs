//! What the examples share. The programs are in `src/bin`.

#[cfg(all(doctest, feature = "manual"))]
mod manual;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use txoutbox::{Event, Kind, PublishError, Publisher, Relay, Store, async_trait};

/// The event that the shop publishes, and that shipping consumes.
#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "orders", key = order_id)]
pub struct OrderPaid {
    /// Which order.
    pub order_id: i64,
}

/// Runs a relay, and drops it after the broker's first acknowledgement, before it can mark the row.
pub async fn crash_before_the_mark(
    store: impl Store + 'static,
    publisher: impl Publisher + 'static,
) -> txoutbox::Result<()> {
    static ACKNOWLEDGED: Notify = Notify::const_new();
    struct Doomed<P>(P);

    #[async_trait]
    impl<P: Publisher> Publisher for Doomed<P> {
        async fn publish(&self, event: &Event) -> Result<(), PublishError> {
            self.0.publish(event).await?;
            ACKNOWLEDGED.notify_one();
            Err(PublishError::unavailable("the relay has crashed"))
        }
    }

    let relay = Relay::new(store, Doomed(publisher)).lease(std::time::Duration::from_secs(1));
    tokio::select! {
        result = relay.drain() => result,
        () = ACKNOWLEDGED.notified() => Ok(()),
    }
}

#[cfg(feature = "avro")]
pub mod avro;
