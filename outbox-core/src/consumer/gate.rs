//! The bounds on a consumer's backlog. Counting takes a scan, so each count buys room for many batches.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::{Gauge, gauge};
use tokio::time::Instant;

use super::{Received, call};
use crate::relay::{Settings, Throttle};
use crate::sync::lock;
use crate::{RelayHandle, Result};

const COUNT_INTERVAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
/// Other processes fill the table too, so room that is not used expires.
const ROOM_LASTS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub runnable_rows: u64,
    pub rows: u64,
    pub bytes: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { runnable_rows: 20_000, rows: 1_000_000, bytes: 2 << 30 }
    }
}

pub(super) struct Gate {
    received: Arc<dyn Received>,
    bounds: Bounds,
    handle: RelayHandle,
    /// Rows and bytes.
    room: Mutex<(u64, u64)>,
    counting: tokio::sync::Mutex<Counting>,
    fullness: Gauge,
}

struct Counting {
    not_before: Instant,
    expires: Instant,
    full: Throttle,
}

impl Gate {
    pub(super) fn new(
        received: Arc<dyn Received>,
        bounds: Bounds,
        settings: &Settings,
        handle: RelayHandle,
    ) -> Self {
        let counting =
            Counting { not_before: Instant::now(), expires: Instant::now(), full: Throttle::default() };
        let fullness = gauge!("outbox_received_fullness", settings.labels([]));
        Self { received, bounds, handle, room: Mutex::default(), counting: counting.into(), fullness }
    }

    /// Whether another batch may be taken.
    pub(super) async fn is_open(&self) -> Result<bool> {
        let has_room = || matches!(*lock(&self.room), (1.., 1..));
        let (mut counting, began) = (self.counting.lock().await, Instant::now());
        if has_room() && began < counting.expires || began < counting.not_before {
            return Ok(has_room());
        }
        let Bounds { runnable_rows, rows, bytes } = self.bounds;
        let mut load = call(self.received.load()).await?;
        // Most rows of a topic that is down have never been tried, so the table cannot tell that they are stuck.
        load.block(&lock(&self.handle.failing_topics));
        let fullness = (load.rows as f64 / rows as f64).max(load.bytes as f64 / bytes as f64);
        self.fullness.set(fullness);
        if fullness >= 1.0 && counting.full.pass(began).is_some() {
            let (rows, bytes) = (load.rows, load.bytes);
            tracing::error!(
                rows,
                bytes,
                "the backlog is at its hard bound, so nothing more is received; retry or discard what holds it"
            );
        }
        // A quarter of the soft bound must be free, or it would count again for every batch.
        let room = |all: u64, hard: u64, runnable: u64, soft: u64| {
            let free = soft.saturating_sub(runnable);
            if free >= soft.div_ceil(4) { free.min(hard.saturating_sub(all)) } else { 0 }
        };
        *lock(&self.room) = (
            room(load.rows, rows, load.runnable_rows, runnable_rows),
            room(load.bytes, bytes, load.runnable_bytes, bytes.div_ceil(8)),
        );
        let (now, rest) = (Instant::now(), (began.elapsed() * 10).clamp(COUNT_INTERVAL.0, COUNT_INTERVAL.1));
        counting.not_before = if has_room() { now } else { now + rest };
        counting.expires = now + ROOM_LASTS.max(began.elapsed() * 50);
        Ok(has_room())
    }

    pub(super) fn rows_left(&self) -> usize {
        lock(&self.room).0.try_into().unwrap_or(usize::MAX)
    }

    pub(super) fn spend(&self, rows: usize, bytes: usize) {
        let room = &mut *lock(&self.room);
        *room = (room.0.saturating_sub(rows as u64), room.1.saturating_sub(bytes as u64));
    }
}
