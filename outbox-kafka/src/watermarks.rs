//! Where the partitions end if what waits behind open transactions is counted.
//!
//! A client that reads only committed messages is told the last stable offset, and a predecessor may be past that. So
//! this takes a client of its own, which is made when an event first waits.

use txoutbox_core::consumer::Subscription;

use crate::connection::Connector;
use crate::survey::{Survey, Surveyor};

#[derive(Default)]
pub(crate) struct Watermarks {
    pub surveyor: Surveyor,
}

impl Watermarks {
    /// A survey whose extents end at the high watermarks. It is empty if no event waits, or if Kafka does not answer.
    pub(crate) async fn survey(
        &mut self,
        connector: &Connector,
        topics: &[String],
        subscription: &Subscription,
    ) -> Survey {
        if !subscription.has_early_events() {
            self.serve();
            return Survey::default();
        }
        let mut connector = connector.clone();
        connector.config.set("isolation.level", "read_uncommitted");
        self.surveyor.survey(&connector, topics).await.unwrap_or_default()
    }

    /// Runs the client's callbacks.
    pub(crate) fn serve(&self) {
        if let Some(connection) = &self.surveyor.connection {
            connection.serve();
        }
    }
}
