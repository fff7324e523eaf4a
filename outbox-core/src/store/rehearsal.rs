use std::time::Duration;

use async_trait::async_trait;

use crate::admin::State;
use crate::{Event, Result};

/// What the test kit's `World` needs of a store, to test the services that use it.
#[async_trait]
pub trait Rehearsal: Send + Sync {
    /// Text that is the same for two stores exactly if they have the same rows.
    async fn place(&self) -> Result<String>;

    /// Makes each delayed or failing row due this much sooner. The test moves Tokio's clock by as much, so a store that
    /// follows that clock does nothing.
    async fn pass_time(&self, time: Duration) -> Result<()>;

    /// How long until the first of the scheduled, or of the failing, rows is due. It is `None` if there are none.
    async fn next_due(&self, state: State) -> Result<Option<Duration>>;

    /// The events that are scheduled, failing, dead or skipped, in their order, each with its last error or empty text.
    async fn events_in(&self, state: State) -> Result<Vec<(Event, String)>>;
}
