//! The bounds on a consumer's backlog. Counting takes a scan, so each count buys room for many batches.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Received;
use super::calls::call;
use crate::engine::{Engine, Throttle};
use crate::{RelayHandle, Result};

/// While the backlog is full, the consumer waits at least this long between counts.
const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(1);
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

pub(super) struct Backpressure {
    pub received: Arc<dyn Received>,
    bounds: Bounds,
    handle: RelayHandle,
    room: Mutex<Room>,
    counting: tokio::sync::Mutex<CountSchedule>,
    fullness: Gauge,
    stored: Counter,
}

#[derive(Clone, Copy, Default)]
struct Room {
    rows: u64,
    bytes: u64,
    /// Early rows have a hard bound of their own, or they would keep their predecessors out.
    is_full_of_early: bool,
}

struct CountSchedule {
    not_before: Instant,
    expires: Instant,
    full: Throttle,
}

impl Backpressure {
    pub(super) fn new(received: Arc<dyn Received>, bounds: Bounds, engine: &Engine) -> Self {
        let counting =
            CountSchedule { not_before: Instant::now(), expires: Instant::now(), full: Throttle::default() };
        Self {
            received,
            bounds,
            handle: engine.handle.clone(),
            room: Mutex::default(),
            counting: counting.into(),
            fullness: gauge!("outbox_received_fullness", engine.labels([])),
            stored: counter!("outbox_received_total", engine.labels([])),
        }
    }

    /// Whether another batch may be taken.
    pub(super) async fn has_room(&self) -> Result<bool> {
        let mut counting = self.counting.lock().await;
        let began = Instant::now();
        if self.knows_of_room() && began < counting.expires || began < counting.not_before {
            return Ok(self.knows_of_room());
        }
        let mut load = call(self.received.load()).await?;
        // Most rows of a topic that is down have never been tried, so the table cannot tell that they are stuck.
        load.block(&self.handle.failing_topics.lock());

        let Bounds { runnable_rows, rows, bytes } = self.bounds;
        let fullness = (load.rows as f64 / rows as f64).max(load.bytes as f64 / bytes as f64);
        let early = (load.early_rows as f64 / rows as f64).max(load.early_bytes as f64 / bytes as f64);
        self.fullness.set(fullness.max(early));
        if fullness >= 1.0 && counting.full.pass(began).is_some() {
            tracing::error!(
                rows = load.rows,
                bytes = load.bytes,
                "the backlog is at its hard bound, so nothing more is received; retry or discard what holds it"
            );
        }
        *self.room.lock() = Room {
            rows: soft_room(load.runnable_rows, runnable_rows).min(rows.saturating_sub(load.rows)),
            bytes: soft_room(load.runnable_bytes, bytes.div_ceil(8)).min(bytes.saturating_sub(load.bytes)),
            is_full_of_early: early >= 1.0,
        };
        let now = Instant::now();
        let took = now - began;
        counting.not_before =
            if self.knows_of_room() { now } else { now + (took * 10).clamp(SHORTEST_REST, LONGEST_REST) };
        counting.expires = now + ROOM_LASTS.max(took * 50);
        Ok(self.knows_of_room())
    }

    fn knows_of_room(&self) -> bool {
        let room = *self.room.lock();
        room.rows > 0 && room.bytes > 0
    }

    pub(super) fn is_full_of_early(&self) -> bool {
        self.room.lock().is_full_of_early
    }

    pub(super) fn rows_left(&self) -> usize {
        self.room.lock().rows.try_into().unwrap_or(usize::MAX)
    }

    /// Takes stored messages off the room, and wakes the engine for them.
    pub(super) fn note_stored(&self, rows: usize, bytes: usize) {
        let mut room = self.room.lock();
        room.rows = room.rows.saturating_sub(rows as u64);
        room.bytes = room.bytes.saturating_sub(bytes as u64);
        self.stored.increment(rows as u64);
        self.handle.wake();
    }
}

/// A quarter of the bound must be free, or it would count again for every batch.
fn soft_room(used: u64, bound: u64) -> u64 {
    let free = bound.saturating_sub(used);
    if free >= bound.div_ceil(4) { free } else { 0 }
}
