//! Each installs its handler at once, so that an early signal is not missed.

use anyhow::Result;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

#[cfg(unix)]
pub(super) fn termination() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move { drop(futures::future::select(terminate.recv().boxed(), interrupt.recv().boxed()).await) })
}

#[cfg(not(unix))]
pub(super) fn termination() -> Result<impl Future<Output = ()>> {
    Ok(tokio::signal::ctrl_c().map(drop))
}

/// Where they are not `wanted`, a hang-up ends the process as usual.
pub(super) fn hang_ups(wanted: bool) -> Result<BoxStream<'static, ()>> {
    #[cfg(unix)]
    if wanted {
        let mut hang_ups = signal(SignalKind::hangup())?;
        return Ok(stream::poll_fn(move |context| hang_ups.poll_recv(context)).boxed());
    }
    let _ = wanted;
    Ok(stream::pending().boxed())
}
