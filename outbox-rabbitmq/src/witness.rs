//! Asks another node whether ours is keeping messages from us.
//!
//! A node that is cut off from its cluster keeps its connections and subscriptions, and looks merely idle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lapin::Connection;
use lapin::types::ShortString;
use tokio::time::{sleep, timeout};

use crate::connect::Connector;
use crate::queue;

const INTERVAL: Duration = Duration::from_secs(1);
const WAIT: Duration = Duration::from_secs(2);

/// Ends when messages were ready at two looks in a row, while `delivered` stood still.
pub(crate) async fn starvation(connector: Arc<Connector>, queue: ShortString, delivered: Arc<AtomicUsize>) {
    let mut witness = None;
    let mut looks = 0;
    while looks < 2 {
        let before = delivered.load(Relaxed);
        sleep(INTERVAL).await;
        let is_starved = delivered.load(Relaxed) == before
            && matches!(timeout(WAIT, ready(&connector, &mut witness, &queue)).await, Ok(Ok(1..)))
            && delivered.load(Relaxed) == before;
        looks = if is_starved { looks + 1 } else { 0 };
    }
}

/// Keeps the connection only if it has answered.
async fn ready(
    connector: &Connector,
    witness: &mut Option<Connection>,
    queue: &ShortString,
) -> lapin::Result<u32> {
    let connection = match witness.take() {
        Some(connection) => connection,
        None => connector.connect_elsewhere().await?,
    };
    let ready = queue::length(&connection, queue).await?;
    *witness = Some(connection);
    Ok(ready)
}
