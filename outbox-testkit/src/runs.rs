//! The conformance suite for [`Publisher::publish_run`].

use std::time::Duration;

use tokio::time::timeout;
use txoutbox_core::{Event, Publisher, Uuid};

use crate::eventually;

/// Checks that consumers see a prefix of a run, whether it ends, fails or is dropped.
///
/// `topic` and `receive` are as for [`check_publisher`](crate::check_publisher). `spoil` changes an event so
/// that it cannot be sent.
///
/// # Panics
/// At the first breach, or if the publisher takes no runs.
pub async fn check_publisher_runs(
    publisher: impl Publisher,
    topic: &str,
    spoil: impl Fn(Event) -> Event,
    mut receive: impl AsyncFnMut() -> Vec<Event>,
) {
    let length = publisher.limits(topic).run.min(20);
    assert!(length > 1, "the publisher takes no runs");
    let event = || Event::new(Uuid::now_v7().to_string(), topic).with_key("busy").with_payload("x");
    let whole = [None, Some(0), Some(1), Some(length / 2), None].map(|spoilt| (spoilt, Duration::MAX));
    let dropped = [0, 1, 3, 10].map(|millis| (None, Duration::from_millis(millis)));
    for (spoilt, patience) in whole.into_iter().chain(dropped) {
        let run: Vec<_> =
            (0..length).map(|place| if spoilt == Some(place) { spoil(event()) } else { event() }).collect();
        let acknowledged = match timeout(patience, publisher.publish_run(&run)).await {
            Ok(Ok(count)) => {
                assert!(
                    (1..=spoilt.unwrap_or(length)).contains(&count),
                    "a run counts only the events that were sent"
                );
                count
            }
            Ok(Err(error)) => {
                assert!(spoilt.is_some() || patience < Duration::MAX, "a plain run failed: {error:?}");
                0
            }
            Err(_) => 0,
        };
        // The key keeps its order, so whatever arrives of the run does so before this.
        let (last, mut arrived) = (event(), Vec::new());
        eventually("the publisher goes on", async || publisher.publish(&last).await.is_ok()).await;
        eventually("the event after the run has arrived", async || {
            arrived.extend(receive().await);
            arrived.iter().any(|event| event.id() == last.id())
        })
        .await;
        let mut seen = 0;
        for place in arrived.iter().filter_map(|event| run.iter().position(|sent| sent.id() == event.id())) {
            assert!(place <= seen, "event {place} of a run arrived without event {seen}");
            seen = seen.max(place + 1);
        }
        assert!(seen >= acknowledged, "{acknowledged} events of a run were acknowledged, and {seen} arrived");
    }
}
