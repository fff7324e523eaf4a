//! Carries out an action, and says in words what came of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use txoutbox_core::admin::{Action, Actor, Filter, Repair, State};
use txoutbox_core::{Admin, ErrorKind, Result, printable, tracing};

use crate::confirmations::Confirmation;
use crate::deeds::{Deed, Outcome, Verdict};
use crate::pages::Contents;
use crate::text::{count, counted};
use crate::watch::Member;

pub(super) enum Work {
    /// Each with the state in which the page showed it.
    Rows(Repair, Vec<(Option<State>, String)>),
    Confirmed(Arc<Confirmation>),
    Pause(String, bool),
    Reveal(String),
}

impl Work {
    pub(super) fn expected(&self) -> u64 {
        match self {
            Self::Rows(_, rows) => rows.len() as u64,
            Self::Confirmed(confirmed) => confirmed.messages(),
            _ => 1,
        }
    }
}

pub(super) fn past(action: Action) -> &'static str {
    match action {
        Action::Retry => "retried",
        Action::Discard => "discarded",
        Action::Replay => "replayed",
        Action::Pause => "paused",
        Action::Resume => "resumed",
        _ => "revealed",
    }
}

pub(super) struct Order {
    pub admin: Arc<dyn Admin>,
    pub member: Member,
    pub by: Actor,
    pub work: Work,
    pub deed: Arc<Deed>,
}

impl Order {
    pub(super) async fn carry_out(self) -> Outcome {
        let result = match &self.work {
            Work::Rows(repair, rows) => self.repair_rows(*repair, rows).await,
            Work::Confirmed(confirmed) => self.repair_all(confirmed).await,
            Work::Pause(topic, paused) => self.set_paused(topic, *paused).await,
            Work::Reveal(event_id) => self.reveal(event_id).await,
        };
        if !matches!(self.work, Work::Reveal(_)) {
            self.member.watched.outdate();
        }
        let mut outcome = result.unwrap_or_else(|error| {
            let after = Some(self.deed.done())
                .filter(|&done| done > 0)
                .map(|done| format!(" after {}", counted(done, "message")));
            let text = format!("The {} failed{}: {error:#}", self.deed.verb, after.unwrap_or_default());
            Outcome::new(Verdict::Failed, printable(&text))
        });
        if outcome.verdict == Verdict::Done
            && let Err(error) = self.admin.audit(None, 0).await
            && error.kind() == ErrorKind::Schema
        {
            outcome.text += &format!(" Note: {}.", printable(&error.to_string()));
        }
        outcome
    }

    async fn repair(&self, repair: Repair, filter: &Filter) -> Result<()> {
        let before = self.deed.done();
        let progress = |done| self.deed.done.store(before + done, Relaxed);
        self.admin.repair_as(&self.by, repair, filter, &progress).await.map(progress)
    }

    async fn repair_rows(&self, repair: Repair, rows: &[(Option<State>, String)]) -> Result<Outcome> {
        // A selection can have rows that this repair did not apply to when they were shown.
        let allowed = repair.states(&Filter::default().states(State::ALL));
        let meant =
            Vec::from_iter(rows.iter().filter(|(seen, _)| seen.is_none_or(|seen| allowed.contains(&seen))));
        // Only a discard could harm a row that has moved on. Dead rows go last, or they would release the held ones.
        let guard = |seen: Option<State>| seen.filter(|_| repair == Repair::Discard);
        for state in [State::Held]
            .iter()
            .chain(State::ALL.iter().filter(|&&state| state != State::Held))
            .copied()
            .map(Some)
            .chain([None])
        {
            let ids =
                Vec::from_iter(meant.iter().filter(|(seen, _)| guard(*seen) == state).map(|(_, id)| id));
            if !ids.is_empty() {
                self.repair(repair, &Filter::events_named(ids).states(state.as_slice())).await?;
            }
        }
        let ([(seen, event_id)], 0) = (rows, self.deed.done()) else { return Ok(self.account(repair)) };
        let now = self.admin.list(&Filter::events_named([event_id]), None, 1).await?.pop();
        let why = match (now, seen) {
            (None, _) => "the message is no longer here".to_owned(),
            (Some(now), Some(seen)) if now.state != *seen => {
                format!("the message is no longer {seen}; it is {}", now.state)
            }
            (Some(now), _) if now.state == State::Published && repair == Repair::Replay => {
                "a message that has expired cannot be replayed".to_owned()
            }
            (Some(now), _) => format!("a message that is {} cannot be {}", now.state, past(repair.into())),
        };
        Ok(Outcome::new(Verdict::Unchanged, format!("Nothing was done: {why}.")))
    }

    async fn repair_all(&self, confirmed: &Confirmation) -> Result<Outcome> {
        // The trail does not tell an action that was cut short from one that ended, but these two lines do.
        let (outbox, action) = (&*self.member.name, self.deed.verb);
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
        tracing::info!(outbox, action, rows = self.deed.done(), "the repair has ended");
        Ok(self.account(confirmed.repair))
    }

    fn account(&self, repair: Repair) -> Outcome {
        let (done, verb) = (self.deed.done(), past(repair.into()));
        let effect = match repair {
            Repair::Discard => "deleted for good",
            Repair::Replay => "to be sent again under the same event ids",
            _ => "to be sent again now",
        };
        let rest = match self.deed.expected.saturating_sub(done) {
            0 => String::new(),
            rest => format!(" {} had moved on, or could not be {verb}.", count(rest)),
        };
        match done {
            0 => Outcome::new(Verdict::Unchanged, format!("Nothing was done.{rest}")),
            _ => Outcome::new(Verdict::Done, format!("{} {verb}: {effect}.{rest}", counted(done, "message"))),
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
        Ok(Outcome::new(Verdict::Done, format!("The topic {} is {now} now.{doubt}", printable(topic))))
    }

    async fn reveal(&self, event_id: &str) -> Result<Outcome> {
        Ok(match self.admin.reveal(&self.by, event_id).await? {
            Some(event) => Outcome {
                revealed: Some(Contents::of(event_id, &event)),
                ..Outcome::new(Verdict::Done, "Revealed for five minutes.")
            },
            None => Outcome::new(Verdict::Unchanged, "Nothing was revealed: the message is no longer here."),
        })
    }
}
