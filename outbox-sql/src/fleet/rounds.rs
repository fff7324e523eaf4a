//! Looks at every outbox that sleeps, together.
//!
//! Planning a query of a table costs PostgreSQL a hundred times as much as reading its sequence. So an outbox that
//! was empty is left out while its sequence stands still. That is safe if no transaction had the sequence between
//! the reading of its value and the look at the table: see `floor.rs` in that crate.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};
use txoutbox_core::store::Prospect;
use txoutbox_core::{Error, ErrorKind, Result};

use crate::Table;
use crate::database::Database;
use crate::dialect::Dialect;

pub(super) const INTERVAL: Duration = Duration::from_millis(500);
/// A replayed row takes no id, so a mark lasts at most this long.
const MARK_LASTS: Duration = Duration::from_secs(30);
/// Frees a round from a stalled connection.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A statement locks each table and its indexes, or each sequence, and the server has room for some thousand locks.
const TABLES_AT_ONCE: usize = 50;
const SEQUENCES_AT_ONCE: usize = 500;

/// What the last look leaves for the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    sequence: Option<i64>,
    /// The sequence's value when the outbox was empty, and until when to trust that.
    empty_at: Option<(i64, Instant)>,
}

pub(super) enum Answer {
    Seen(Prospect, Mark),
    Outage(Error),
    /// A statement failed for one of its tables.
    LookAlone,
}

struct Question {
    table: Table,
    mark: Mark,
    reply: oneshot::Sender<Answer>,
}

pub(super) struct Rounds<D> {
    database: Database<D>,
    /// `None` while no task takes them. Each has a caller that waits, which bounds them.
    questions: Mutex<Option<Vec<Question>>>,
}

/// Lets the next question start a task, even if this one's runtime has ended.
struct Running<D>(Arc<Rounds<D>>);

impl<D> Drop for Running<D> {
    fn drop(&mut self) {
        *self.0.questions() = None;
    }
}

impl<D> Rounds<D> {
    fn questions(&self) -> std::sync::MutexGuard<'_, Option<Vec<Question>>> {
        self.questions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<D: Dialect> Rounds<D> {
    pub(super) fn new(database: Database<D>) -> Self {
        Self { database, questions: Mutex::default() }
    }

    pub(super) async fn join(self: &Arc<Self>, table: Table, mark: Mark) -> Answer {
        let (reply, answer) = oneshot::channel();
        let is_the_first = {
            let mut questions = self.questions();
            let is_the_first = questions.is_none();
            questions.get_or_insert_default().push(Question { table, mark, reply });
            is_the_first
        };
        if is_the_first {
            tokio::spawn(Self::run(Running(Arc::clone(self))));
        }
        answer.await.unwrap_or(Answer::LookAlone)
    }

    async fn run(running: Running<D>) {
        let (rounds, mut next) = (&running.0, Instant::now() + INTERVAL / 10);
        loop {
            sleep_until(next).await;
            let (began, questions) =
                (Instant::now(), rounds.questions().replace(Vec::new()).unwrap_or_default());
            if questions.is_empty() {
                return;
            }
            rounds.answer(questions).await;
            // Even a slow round leaves the connection free half the time, and its askers time to ask again.
            next = began + INTERVAL.max(2 * began.elapsed()).min(began.elapsed() + INTERVAL);
        }
    }

    async fn answer(&self, questions: Vec<Question>) {
        let values = self.sequence_values(&questions).await;
        let value = |mark: &Mark| values.get(&mark.sequence?).copied();
        let mut doubtful = Vec::new();
        for question in questions.into_iter().filter(|question| !question.reply.is_closed()) {
            match question.mark.empty_at {
                Some((then, until)) if value(&question.mark) == Some(then) && Instant::now() < until => {
                    let _ = question.reply.send(Answer::Seen(Prospect::Empty, question.mark));
                }
                _ => doubtful.push(question),
            }
        }
        let moved = Vec::from_iter(doubtful.iter().filter_map(|question| question.mark.sequence));
        let in_use = within_the_timeout(self.database.sequences_in_use(&moved)).await.unwrap_or(moved);
        let in_use = HashSet::<_>::from_iter(in_use);

        while !doubtful.is_empty() {
            let some = doubtful.split_off(doubtful.len().saturating_sub(TABLES_AT_ONCE));
            let tables = Vec::from_iter(some.iter().map(|question| &question.table));
            let Ok(sights) = within_the_timeout(self.database.look(&tables)).await else {
                if let Err(error) = within_the_timeout(self.database.pool.query("SELECT 1")).await {
                    for question in some.into_iter().chain(doubtful) {
                        let _ = question
                            .reply
                            .send(Answer::Outage(Error::new(error.kind(), format!("{error:#}"))));
                    }
                    return;
                }
                some.into_iter().for_each(|question| drop(question.reply.send(Answer::LookAlone)));
                continue;
            };
            for (Question { mark, reply, .. }, sight) in some.into_iter().zip(sights) {
                let is_settled = sight.prospect == Prospect::Empty
                    && sight.sequence.is_some_and(|id| Some(id) == mark.sequence && !in_use.contains(&id));
                let until = Instant::now() + MARK_LASTS.mul_f64(0.5 + fastrand::f64() / 2.0);
                let empty_at = value(&mark).filter(|_| is_settled).map(|value| (value, until));
                let _ = reply.send(Answer::Seen(sight.prospect, Mark { sequence: sight.sequence, empty_at }));
            }
        }
    }

    /// Those that it cannot read are left out, so their tables are looked at.
    async fn sequence_values(&self, questions: &[Question]) -> HashMap<i64, i64> {
        let mut values = HashMap::new();
        for some in Vec::from_iter(questions.iter().filter_map(|question| question.mark.sequence))
            .chunks(SEQUENCES_AT_ONCE)
        {
            values.extend(within_the_timeout(self.database.sequence_values(some)).await.unwrap_or_default());
        }
        values
    }
}

pub(super) async fn within_the_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent =
        |_| Error::new(ErrorKind::Unavailable, format!("the database did not answer within {TIMEOUT:?}"));
    timeout(TIMEOUT, call).await.map_err(silent)?
}
