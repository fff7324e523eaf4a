//! Looks at every outbox that sleeps, together.
//!
//! Planning a query of a table costs PostgreSQL a hundred times as much as reading its sequence. So an outbox that
//! was empty is left out while its sequence stands still. That is safe if no transaction had the sequence between
//! the reading of its value and the look at the table: see `floor.rs` in that crate.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use txoutbox_core::store::Prospect;
use txoutbox_core::{Error, Result, within};

use crate::database::Database;
use crate::table::Table;

pub(super) const INTERVAL: Duration = Duration::from_millis(500);
/// A replayed row takes no id, so an outbox is taken for empty at most this long.
const TRUST_EMPTY_FOR: Duration = Duration::from_secs(30);
/// Frees a round from a stalled connection.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A statement locks each table and its indexes, or each sequence, and the server has room for some thousand locks.
const TABLES_AT_ONCE: usize = 50;
const SEQUENCES_AT_ONCE: usize = 500;

/// What the last look leaves for the next.
#[derive(Clone, Copy, Default)]
pub(super) struct LastLook {
    sequence: Option<i64>,
    empty: Option<Empty>,
}

/// The outbox was empty when its sequence had this value.
#[derive(Clone, Copy)]
struct Empty {
    at_value: i64,
    trusted_until: Instant,
}

pub(super) enum Answer {
    Seen(Prospect, LastLook),
    Outage(Error),
    /// A statement failed for one of its tables.
    LookAlone,
}

struct Request {
    table: Table,
    last_look: LastLook,
    reply: oneshot::Sender<Answer>,
}

pub(super) struct Rounds<D> {
    database: Database<D>,
    /// `None` while no task takes them. Each has a caller that waits, which bounds them.
    requests: Mutex<Option<Vec<Request>>>,
}

/// Lets the next request start a task, even if this one's runtime has ended.
struct Running<D>(Arc<Rounds<D>>);

impl<D> Drop for Running<D> {
    fn drop(&mut self) {
        *self.0.requests.lock() = None;
    }
}

impl<D: 'static> Rounds<D> {
    pub(super) fn new(database: Database<D>) -> Self {
        Self { database, requests: Mutex::default() }
    }

    pub(super) async fn join(self: &Arc<Self>, table: Table, last_look: LastLook) -> Answer {
        let (reply, answer) = oneshot::channel();
        let is_the_first = {
            let mut requests = self.requests.lock();
            let is_the_first = requests.is_none();
            requests.get_or_insert_default().push(Request { table, last_look, reply });
            is_the_first
        };
        if is_the_first {
            tokio::spawn(Self::run(Running(Arc::clone(self))));
        }
        answer.await.unwrap_or(Answer::LookAlone)
    }

    async fn run(running: Running<D>) {
        let rounds = &running.0;
        let mut next = Instant::now() + INTERVAL / 10;
        loop {
            sleep_until(next).await;
            let began = Instant::now();
            let requests = rounds.requests.lock().replace(Vec::new()).unwrap_or_default();
            if requests.is_empty() {
                return;
            }
            rounds.answer(requests).await;
            // Even a slow round leaves the connection free half the time, and its askers time to ask again.
            next = began + INTERVAL.max(2 * began.elapsed()).min(began.elapsed() + INTERVAL);
        }
    }

    async fn answer(&self, requests: Vec<Request>) {
        let values = self.sequence_values(&requests).await;
        let value = |last_look: &LastLook| values.get(&last_look.sequence?).copied();
        let mut doubtful = Vec::new();
        for request in requests.into_iter().filter(|request| !request.reply.is_closed()) {
            match request.last_look.empty {
                Some(empty)
                    if value(&request.last_look) == Some(empty.at_value)
                        && Instant::now() < empty.trusted_until =>
                {
                    let _ = request.reply.send(Answer::Seen(Prospect::Empty, request.last_look));
                }
                _ => doubtful.push(request),
            }
        }
        let moved = Vec::from_iter(doubtful.iter().filter_map(|request| request.last_look.sequence));
        let in_use = in_time(self.database.sequences_in_use(&moved)).await.unwrap_or(moved);
        let in_use = HashSet::<_>::from_iter(in_use);

        while !doubtful.is_empty() {
            let some = doubtful.split_off(doubtful.len().saturating_sub(TABLES_AT_ONCE));
            let tables = Vec::from_iter(some.iter().map(|request| &request.table));
            let Ok(states) = in_time(self.database.look(&tables)).await else {
                if let Err(error) = in_time(self.database.pool.query("SELECT 1")).await {
                    for request in some.into_iter().chain(doubtful) {
                        let _ = request
                            .reply
                            .send(Answer::Outage(Error::new(error.kind(), format!("{error:#}"))));
                    }
                    return;
                }
                some.into_iter().for_each(|request| drop(request.reply.send(Answer::LookAlone)));
                continue;
            };
            for (Request { last_look, reply, .. }, state) in some.into_iter().zip(states) {
                let is_settled = state.prospect == Prospect::Empty
                    && state
                        .sequence
                        .is_some_and(|id| Some(id) == last_look.sequence && !in_use.contains(&id));
                let trusted_until = Instant::now() + TRUST_EMPTY_FOR.mul_f64(0.5 + fastrand::f64() / 2.0);
                let empty = value(&last_look)
                    .filter(|_| is_settled)
                    .map(|at_value| Empty { at_value, trusted_until });
                let _ =
                    reply.send(Answer::Seen(state.prospect, LastLook { sequence: state.sequence, empty }));
            }
        }
    }

    /// Sequences that cannot be read are left out, so their tables are looked at.
    async fn sequence_values(&self, requests: &[Request]) -> HashMap<i64, i64> {
        let mut values = HashMap::new();
        for some in Vec::from_iter(requests.iter().filter_map(|request| request.last_look.sequence))
            .chunks(SEQUENCES_AT_ONCE)
        {
            values.extend(in_time(self.database.sequence_values(some)).await.unwrap_or_default());
        }
        values
    }
}

pub(super) async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(TIMEOUT, "the database", call).await
}
