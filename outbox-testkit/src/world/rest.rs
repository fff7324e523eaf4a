//! Whether a relay or a consumer has anything to do now.

use std::sync::Arc;
use std::time::Duration;

use txoutbox_core::Result;
use txoutbox_core::admin::State;
use txoutbox_core::consumer::Subscription;
use txoutbox_core::store::{Lease, Read, Scope, Shards};
use txoutbox_core::testing::{FOR_ANOTHER_PROCESS, Probe};

/// `published` is the length of the broker's log. Rows on `broken_circuits` wait for a probe, and so for time.
pub(super) async fn is_at_rest(probe: &Probe, published: u64, broken_circuits: Vec<String>) -> Result<bool> {
    if let Some(received) = &probe.received {
        let offsets = Subscription::new(Arc::clone(received), Duration::ZERO).offsets().await?;
        // Memory logs are named by the time, so the last is this test's.
        let read = offsets
            .iter()
            .rfind(|(stream, _)| stream.starts_with("memory/"))
            .map(|(_, offset)| offset.number);
        if probe.has_sources && read != Some(published) || received.load().await?.early_rows > 0 {
            return Ok(false);
        }
    }
    if let Some(rehearsal) = probe.store.rehearsal()
        && rehearsal.events_in(State::Failing).await?.iter().any(|(_, error)| error == FOR_ANOTHER_PROCESS)
    {
        return Ok(false);
    }
    let mut read = Read::new(Shards::ALL, 1);
    if !probe.store.fresh(&read).await?.is_empty() {
        return Ok(false);
    }
    probe.store.unblock(&Scope::Shards(Shards::ALL)).await?;
    read.skip_topics = broken_circuits;
    Ok(probe.store.due(&read).await?.is_empty())
}

/// After a crash, this spares the wait for the lease to expire.
pub(super) async fn end_leases(probe: &Probe) -> Result<()> {
    for lease in probe.store.lease(None).await?.live {
        probe.store.lease(Some(&Lease::new(lease.relay, Shards::NONE, Duration::ZERO))).await?;
    }
    Ok(())
}
