//! Carries out an action, and says in words what came of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use txoutbox_core::admin::{Action, Actor, Filter, Repair, State};
use txoutbox_core::{Admin, ErrorKind, Result, printable, tracing};

use crate::confirmations::Confirmation;
use crate::contents::Contents;
use crate::jobs::{Job, Outcome, OutcomeKind};
use crate::text::{count, counted};
use crate::watch::Member;

/// A message that a form names.
pub(super) struct Selected {
    pub event_id: String,
    /// The state in which the page showed it.
    pub seen: State,
}

pub(super) enum Operation {
    Rows(Repair, Vec<Selected>),
    Confirmed(Arc<Confirmation>),
    SetPaused { topic: String, paused: bool },
    Reveal(String),
    Amend { event_id: String, payload: String },
}

impl Operation {
    pub(super) fn expected(&self) -> u64 {
        match self {
            Self::Rows(_, rows) => rows.len() as u64,
            Self::Confirmed(confirmed) => confirmed.messages(),
            _ => 1,
        }
    }
}

fn past(action: Action) -> &'static str {
    match action {
        Action::Retry => "retried",
        Action::Discard => "discarded",
        Action::Replay => "replayed",
        Action::Pause => "paused",
        Action::Resume => "resumed",
        _ => "revealed",
    }
}

pub(super) struct Runner {
    pub admin: Arc<dyn Admin>,
    pub member: Member,
    pub by: Actor,
    pub operation: Operation,
    pub job: Arc<Job>,
}

impl Runner {
    pub(super) async fn run(self) -> Outcome {
        let result = match &self.operation {
            Operation::Rows(repair, rows) => self.repair_rows(*repair, rows).await,
            Operation::Confirmed(confirmed) => self.repair_all(confirmed).await,
            Operation::SetPaused { topic, paused } => self.set_paused(topic, *paused).await,
            Operation::Reveal(event_id) => self.reveal(event_id).await,
            Operation::Amend { event_id, payload } => self.amend(event_id, payload).await,
        };
        if !matches!(self.operation, Operation::Reveal(_)) {
            self.member.watched.outdate();
        }
        let mut outcome = result.unwrap_or_else(|error| {
            let after = Some(self.job.done())
                .filter(|&done| done > 0)
                .map(|done| format!(" after {}", counted(done, "message")));
            let text = format!("The {} failed{}: {error:#}", self.job.verb, after.unwrap_or_default());
            Outcome::new(OutcomeKind::Failed, printable(&text))
        });
        if outcome.kind == OutcomeKind::Done
            && let Err(error) = self.admin.audit(None, 0).await
            && error.kind() == ErrorKind::Schema
        {
            outcome.text += &format!(" Note: {}.", printable(&error.to_string()));
        }
        outcome
    }

    async fn repair(&self, repair: Repair, filter: &Filter) -> Result<()> {
        let before = self.job.done();
        let progress = |done| self.job.done.store(before + done, Relaxed);
        self.admin.repair_as(&self.by, repair, filter, &progress).await.map(progress)
    }

    async fn repair_rows(&self, repair: Repair, rows: &[Selected]) -> Result<Outcome> {
        // A selection can have rows that this repair did not apply to when they were shown.
        let allowed = repair.states(&Filter::events_named(rows.iter().map(|row| &row.event_id)));
        let mut meant = Vec::from_iter(rows);
        meant.retain(|row| allowed.contains(&row.seen));
        if repair == Repair::Discard {
            // Only a discard could harm a row that has moved on. Held rows go first, or the dead ones would release them.
            let others = State::ALL.iter().filter(|&&state| state != State::Held);
            for &state in [State::Held].iter().chain(others) {
                let ids =
                    Vec::from_iter(meant.iter().filter(|row| row.seen == state).map(|row| &row.event_id));
                if !ids.is_empty() {
                    self.repair(repair, &Filter::events_named(ids).states(&[state])).await?;
                }
            }
        } else if !meant.is_empty() {
            self.repair(repair, &Filter::events_named(meant.iter().map(|row| &row.event_id))).await?;
        }
        match rows {
            [only] if self.job.done() == 0 => self.explain_no_change(repair, only).await,
            _ => Ok(self.summary(repair)),
        }
    }

    async fn explain_no_change(&self, repair: Repair, row: &Selected) -> Result<Outcome> {
        let now = self.admin.list(&Filter::events_named([&row.event_id]), None, 1).await?.pop();
        let why = match now {
            None => "the message is no longer here".to_owned(),
            Some(now) if now.state != row.seen => {
                format!("the message is no longer {}; it is {}", row.seen, now.state)
            }
            Some(now) if now.state == State::Published && repair == Repair::Replay => {
                "a message that has expired cannot be replayed".to_owned()
            }
            Some(now) => format!("a message that is {} cannot be {}", now.state, past(repair.into())),
        };
        Ok(Outcome::new(OutcomeKind::Unchanged, format!("Nothing was done: {why}.")))
    }

    async fn repair_all(&self, confirmed: &Confirmation) -> Result<Outcome> {
        // The trail does not tell an action that was cut short from one that ended, but these two lines do.
        let outbox = &*self.member.name;
        let action = self.job.verb;
        tracing::info!(
            outbox,
            action,
            user = self.by.name,
            rows = confirmed.messages(),
            "a repair of a whole filter begins"
        );
        for batch in confirmed.batches() {
            self.repair(confirmed.repair, &batch).await?;
        }
        tracing::info!(outbox, action, rows = self.job.done(), "the repair has ended");
        Ok(self.summary(confirmed.repair))
    }

    fn summary(&self, repair: Repair) -> Outcome {
        let done = self.job.done();
        let verb = past(repair.into());
        let effect = match repair {
            Repair::Discard => "deleted for good",
            Repair::Replay => "to be sent again under the same event ids",
            _ => "to be sent again now",
        };
        let rest = match self.job.expected.saturating_sub(done) {
            0 => String::new(),
            rest => format!(" {} had moved on, or could not be {verb}.", count(rest)),
        };
        match done {
            0 => Outcome::new(OutcomeKind::Unchanged, format!("Nothing was done.{rest}")),
            _ => Outcome::new(
                OutcomeKind::Done,
                format!("{} {verb}: {effect}.{rest}", counted(done, "message")),
            ),
        }
    }

    async fn set_paused(&self, topic: &str, paused: bool) -> Result<Outcome> {
        self.admin.set_paused_as(&self.by, topic, paused).await?;
        let now = if paused { "paused" } else { "not paused" };
        let reading = self.member.watched.state.borrow().reading.clone();
        let is_seen =
            reading.is_none_or(|reading| reading.status.topics.iter().any(|one| one.topic == topic));
        let doubt =
            if paused && !is_seen { " No waiting message has it, so check its spelling." } else { "" };
        Ok(Outcome::new(OutcomeKind::Done, format!("The topic {} is {now} now.{doubt}", printable(topic))))
    }

    async fn amend(&self, event_id: &str, payload: &str) -> Result<Outcome> {
        Ok(match self.admin.amend(&self.by, event_id, payload.as_bytes()).await? {
            true => Outcome::new(
                OutcomeKind::Done,
                "The payload is replaced, and the message is tried again now.",
            ),
            false => Outcome::new(
                OutcomeKind::Unchanged,
                "Nothing was done: the message is not dead, failing or skipped.",
            ),
        })
    }

    async fn reveal(&self, event_id: &str) -> Result<Outcome> {
        Ok(match self.admin.reveal(&self.by, event_id).await? {
            Some(event) => Outcome {
                revealed: Some(Contents::of(event_id, &event)),
                ..Outcome::new(OutcomeKind::Done, "Revealed for five minutes.")
            },
            None => {
                Outcome::new(OutcomeKind::Unchanged, "Nothing was revealed: the message is no longer here.")
            }
        })
    }
}
