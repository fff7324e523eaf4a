//! What is wrong with an outbox, why, and what to do about it.

use txoutbox_core::admin::{Failure, State};
use txoutbox_core::printable;

use crate::masking::{Masking, Sensitive};
use crate::text::{count, counted, seconds};
use crate::watch::{Member, Reading, ReadingState};

/// A message that has waited this long is not flowing, and then as the first alert rule has it, late.
const SLOW_SECONDS: f64 = 5.0;
const LATE_SECONDS: f64 = 60.0;
const HUNG_SECONDS: f64 = 15.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Good,
    /// Nothing is known to be wrong, and nothing shows that all is well.
    Idle,
    Unknown,
    Warn,
    Bad,
}

impl Level {
    pub(crate) fn class(self) -> &'static str {
        ["good", "idle", "unknown", "warn", "bad"][self as usize]
    }
}

#[derive(Clone)]
pub(crate) struct Trouble {
    pub level: Level,
    pub title: String,
    pub cause: String,
    pub remedy: String,
    /// The state of the rows to look at.
    pub rows: Option<State>,
}

impl Trouble {
    fn new(
        level: Level,
        title: impl Into<String>,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { level, title: title.into(), cause: cause.into(), remedy: remedy.into(), rows: None }
    }

    fn of_rows(self, state: State) -> Self {
        Self { rows: Some(state), ..self }
    }
}

/// The worst comes first. With no trouble, there is one entry that says how it is going.
pub(crate) fn diagnose(
    masking: Masking<'_>,
    member: &Member,
    state: &ReadingState,
) -> (Trouble, Vec<Trouble>) {
    let problem = member.listing.problem.as_ref().filter(|_| member.is_listed());
    let problem =
        problem.map(|problem| Trouble::new(Level::Bad, format!("Problem: {}.", printable(problem)), "", ""));
    let mut troubles = Vec::from_iter(
        of_the_reading(masking, state).filter(|_| member.listing.admin.is_some()).into_iter().chain(problem),
    );
    let sleeps = member.listing.sleeps && member.is_listed();
    let diagnosis = state.reading.as_deref().filter(|_| state.error.is_none()).map(|reading| Diagnosis {
        masking,
        reading,
        sleeps,
    });
    if let Some(diagnosis) = &diagnosis {
        let found = [diagnosis.set_up(), diagnosis.relays(), diagnosis.rows()].concat();
        troubles.extend(if found.is_empty() { Vec::from_iter(diagnosis.delay()) } else { found });
    }
    troubles.sort_by_key(|trouble| std::cmp::Reverse(trouble.level));
    let mut troubles = troubles.into_iter();
    let unread = || Trouble::new(Level::Unknown, "Not read yet.", "", "");
    (
        troubles.next().or(diagnosis.map(|diagnosis| diagnosis.no_trouble())).unwrap_or_else(unread),
        troubles.collect(),
    )
}

fn of_the_reading(masking: Masking<'_>, state: &ReadingState) -> Option<Trouble> {
    let running = state.running_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
    let usual = state.took.as_secs_f64();
    let age = state.reading.as_ref().map(|reading| reading.at.elapsed().as_secs_f64());
    if let Some(error) = &state.error {
        let remedy = "Mend the database, or this page's access to it, which `outbox doctor` checks. The page and the relays resume by themselves.";
        Some(Trouble::new(Level::Bad, "The database cannot be read.", masking.database_error(error), remedy))
    } else if running > SLOW_SECONDS.max(3.0 * usual) {
        let title = format!("The database has not answered for {}.", seconds(running));
        let cause = "It hangs, or the backlog takes this long to count.";
        Some(Trouble::new(
            if running > HUNG_SECONDS { Level::Bad } else { Level::Warn },
            title,
            cause,
            "Look at its load and its locks; `outbox doctor` names long transactions.",
        ))
    } else {
        let age = age.filter(|&age| age > 2.0 * LATE_SECONDS + usual)?;
        Some(Trouble::new(
            Level::Unknown,
            format!("Last read {} ago.", seconds(age)),
            "It is about to be read again.",
            "",
        ))
    }
}

struct Diagnosis<'a> {
    masking: Masking<'a>,
    reading: &'a Reading,
    sleeps: bool,
}

impl Diagnosis<'_> {
    fn sender(&self) -> &'static str {
        if self.reading.status.consumer.is_some() { "consumer" } else { "relay" }
    }

    fn receiver(&self) -> &'static str {
        if self.reading.status.consumer.is_some() { "handler" } else { "broker" }
    }

    fn set_up(&self) -> Vec<Trouble> {
        let status = &self.reading.status;
        let mut troubles = Vec::new();
        let mut bad = |title: &str, cause: &str, remedy: &str| {
            troubles.push(Trouble::new(Level::Bad, title, cause, remedy))
        };
        if status.slot.as_ref().is_some_and(|slot| slot.lost) {
            let cause =
                "The slot, its publication or log that it needs has gone, so messages may be missing.";
            bad("The replication slot is lost.", cause, "`outbox doctor` names the way back.");
        }
        for problem in &status.problems {
            bad(&format!("Problem: {}.", printable(problem)), "", "");
        }
        let is_explained =
            !self.reading.failures.is_empty() || status.topics.iter().any(|topic| topic.paused);
        let should_be_awake =
            !self.sleeps || status.backlog.oldest_pending_seconds > SLOW_SECONDS && !is_explained;
        if status.relays.is_empty() && should_be_awake {
            let command = if status.consumer.is_some() { "consume" } else { "relay" };
            bad(
                &format!("No {} is running.", self.sender()),
                "None holds a lease, so nothing moves. Nothing is lost meanwhile.",
                &format!(
                    "Start `outbox {command}`, or the service that embeds one. If it runs, read its log."
                ),
            );
        }
        if status.slot.as_ref().is_some_and(|slot| !slot.active && !slot.lost) {
            let cause = "The server keeps its log meanwhile, which can fill the disk.";
            bad(
                "Nothing reads the replication slot.",
                cause,
                "Start `outbox relay --source cdc`, or run `outbox remove-slot`.",
            );
        }
        troubles
    }

    fn relays(&self) -> Vec<Trouble> {
        let who = self.sender();
        let whom = self.receiver();
        let reports = &self.reading.reports;
        let log = |relay: &str| format!("The log of {} has the error.", printable(relay));
        let refused = reports.iter().find(|report| report.refused).map(|report| {
            let title = format!("A {who}'s credentials are refused.");
            Trouble::new(
                Level::Bad,
                title,
                log(&report.relay),
                "Mend its secret or its grants. Waiting will not help.",
            )
        });
        let cut_off = reports.iter().find(|report| report.store_fails).map(|report| {
            let title = format!("A {who} cannot read or write its rows.");
            Trouble::new(
                Level::Bad,
                title,
                log(&report.relay),
                "Look for a lock or a missing grant, with `outbox doctor`.",
            )
        });
        let cannot_receive = reports.iter().find(|report| report.unavailable_sources > 0).map(|report| {
            let remedy = "Mend the broker or the topic. Events wait there meanwhile.";
            Trouble::new(Level::Bad, "The consumer cannot receive.", log(&report.relay), remedy)
        });
        let stalled = reports.iter().find_map(|report| report.stall.as_ref()).map(|stall| {
            let others = if stall.topics > 1 { format!(" and {} more", stall.topics - 1) } else { String::new() };
            let topics = format!("On {}{others}", printable(&stall.topic));
            match &stall.error {
                Some(error) => self.outage(format!("{topics}: {}", self.masking.show(Sensitive::Error, error))),
                None => Trouble::new(
                    Level::Bad,
                    format!("The {whom} does not answer."),
                    format!("{topics}, nothing has been acknowledged for over 5 s."),
                    format!("See whether the {whom} is down, hangs or is overloaded. Messages wait, and are then sent in order."),
                ),
            }
        });
        [refused, cut_off, cannot_receive, stalled].into_iter().flatten().collect()
    }

    fn outage(&self, cause: String) -> Trouble {
        let remedy = "Mend it, and the backlog drains by itself. An outage counts no attempts.";
        Trouble::new(Level::Bad, format!("The {} is unavailable.", self.receiver()), cause, remedy)
    }

    fn rows(&self) -> Vec<Trouble> {
        let Reading { status, failures, reports, .. } = self.reading;
        let cause = |failure: &Failure| {
            format!(
                "On {}: {}",
                printable(&failure.topic),
                self.masking.show(Sensitive::Error, &failure.error)
            )
        };
        let of = |state| failures.iter().filter(move |failure| failure.state == state);
        let dead = (status.backlog.dead > 0).then(|| {
            let title = match (count(status.backlog.dead), status.backlog.held) {
                (dead, 0) => format!("{dead} dead."),
                (dead, held) => format!("{dead} dead, and {} held behind a failure.", count(held)),
            };
            let remedy = "Mend the cause and retry them, or discard them. Either releases their keys.";
            Trouble::new(Level::Bad, title, of(State::Dead).next().map(cause).unwrap_or_default(), remedy)
                .of_rows(State::Dead)
        });
        // An outage counts no attempts. It shows here too when no relay reports it.
        let is_reported = reports.iter().any(|report| report.stall.is_some());
        let outage = of(State::Failing).find(|failure| failure.attempts == 0 && !is_reported);
        let outage = outage.map(|failure| self.outage(cause(failure)).of_rows(State::Failing));
        let failing = of(State::Failing).find(|failure| failure.attempts > 0).map(|failure| {
            let remedy = "Mend what the error names. Retry skips the wait for the next attempt.";
            Trouble::new(
                Level::Warn,
                "Some messages are failing, and are being retried.",
                cause(failure),
                remedy,
            )
            .of_rows(State::Failing)
        });
        let paused = Vec::from_iter(status.topics.iter().filter(|topic| topic.paused));
        let paused = paused.first().map(|first| {
            let title = match paused.len() {
                1 => format!("The topic {} is paused.", printable(&first.topic)),
                all => format!("The topic {} and {} more are paused.", printable(&first.topic), all - 1),
            };
            let waiting = counted(paused.iter().map(|topic| topic.backlog.pending).sum::<u64>(), "message");
            let cause = format!(
                "Waiting: {waiting}, and any behind them in their keys. The audit trail says who paused, and why."
            );
            Trouble::new(Level::Warn, title, cause, "Resume, under Status, when the reason has passed.")
        });
        [dead, outage, paused, failing].into_iter().flatten().collect()
    }

    /// A wait that nothing else explains.
    fn delay(&self) -> Option<Trouble> {
        let oldest = Some(self.reading.status.backlog.oldest_pending_seconds)
            .filter(|&oldest| oldest > SLOW_SECONDS)?;
        let who = self.sender();
        let whom = self.receiver();
        let early = self.reading.status.backlog.early;
        let (cause, remedy) = match self.reading.rates.leaving {
            _ if early > 0 && early == self.reading.status.backlog.pending => (
                "Each waits for an earlier event of its key, which has not come yet.".to_owned(),
                "See whether a source lags. Retry lets one go on, out of order.".to_owned(),
            ),
            Some(rate) if rate > 0.0 => (
                "Messages are leaving, but there is a backlog.".to_owned(),
                format!("If it grows, add {who}s, or spread the messages over more keys."),
            ),
            _ => (
                format!("No {who} has reported progress, or an error."),
                format!("Read the {who}'s log, and see that the {whom} answers."),
            ),
        };
        let level = if oldest > LATE_SECONDS { Level::Bad } else { Level::Warn };
        Some(
            Trouble::new(level, format!("A message has waited {}.", seconds(oldest)), cause, remedy)
                .of_rows(State::Pending),
        )
    }

    fn no_trouble(&self) -> Trouble {
        let (level, title) = match (self.reading.rates.leaving, self.reading.status.backlog.pending) {
            (Some(rate), _) if rate > 0.0 => (Level::Good, "Messages are flowing.".to_owned()),
            (_, 0) => (Level::Idle, "Nothing is waiting.".to_owned()),
            (_, pending) => (Level::Idle, format!("{} just enqueued.", counted(pending, "message"))),
        };
        Trouble::new(level, title, "", "")
    }
}
