use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::Serialize;

use super::WrittenEvent;
use crate::admin::Outcome;
use crate::consumer::links::topics::matches;
use crate::time;

const MOST_OTHER_TOPICS: usize = 10;

/// What a [`Reconciliation`](super::Reconciliation) has found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Events that a handler has applied.
    pub applied: u64,
    /// Events that the consumer has stored and not yet handled, the dead among them.
    pub waiting: u64,
    /// Events that no handler took.
    pub skipped: u64,
    /// Events that an operator has discarded from the consumer.
    pub discarded: u64,
    /// Events that the consumer should have, and has not.
    pub missing: u64,
    /// How many of the missing a repair has sent again. One that has expired cannot be.
    pub replayed: u64,
    /// The topics that were covered. Those that the consumer's sources name may have wildcards.
    pub topics: Vec<String>,
    /// The rows that are in none of the counts above.
    pub not_covered: NotCovered,
    #[serde(skip)]
    seen: Seen,
}

/// How many rows could not be accounted for, by the reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NotCovered {
    /// They are on topics that were not covered.
    pub other_topics: u64,
    /// They are pending, scheduled or dead in the writer's outbox, or are being replayed.
    pub unpublished: u64,
    /// They were published after the end of the period, and may be on their way.
    pub recent: u64,
    /// The consumer lacks them, and they are from before it began at the latest message.
    pub before_start: u64,
    /// The consumer lacks them, and cleanup has deleted markers as old as theirs would be.
    pub expired_markers: u64,
}

/// What the notes need besides the counts.
#[derive(Clone, Debug, Default)]
struct Seen {
    covered_topics: BTreeSet<String>,
    other_topics: BTreeSet<String>,
    oldest: Option<SystemTime>,
    has_plain_ids: bool,
}

impl Summary {
    /// How many events are accounted for, the missing among them.
    pub fn checked(&self) -> u64 {
        self.applied + self.waiting + self.skipped + self.discarded + self.missing
    }

    /// What the counts do not cover, in sentences for an operator.
    pub fn notes(&self) -> Vec<String> {
        let NotCovered { other_topics, unpublished, recent, before_start, expired_markers } =
            self.not_covered;
        let mut notes = Vec::new();
        if self.checked() == 0 {
            notes.push("no event was checked, so this proves nothing".to_owned());
        }
        let unseen =
            Vec::from_iter(self.topics.iter().filter(|name| !self.seen.covered_topics.contains(*name)));
        if self.seen.has_plain_ids {
            notes.push(
                "a plain list has no topics or times, so each of its ids counts as due by now".to_owned(),
            );
        } else if self.topics.is_empty() {
            notes.push("the consumer's topics are not known; name each with --topic".to_owned());
        } else if !unseen.is_empty() {
            notes.push(format!("the writer has no row of the topics {unseen:?} in this period"));
        }
        let names = &self.seen.other_topics;
        let others =
            format!("on other topics, such as {names:?}; if the consumer reads one, name it with --topic");
        for (count, reason) in [
            (other_topics, &*others),
            (unpublished, "pending, scheduled or dead in the writer's outbox; see `outbox status`"),
            (recent, "published after --until, and may be on their way"),
            (before_start, "absent, and from before the consumer began at the latest message"),
            (
                expired_markers,
                "absent, and so old that their markers may have expired; a replay could apply them twice",
            ),
        ] {
            if count > 0 {
                notes.push(format!("not covered: {count} events that are {reason}"));
            }
        }
        let oldest =
            self.seen.oldest.map(|oldest| format!("; the oldest row seen is of {}", time::write(oldest)));
        notes.push(format!(
            "not covered: events whose rows were deleted, as by cleanup, or were never written, as log-only messages{}",
            oldest.unwrap_or_default()
        ));
        notes
    }

    pub(super) fn count(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Applied => &mut self.applied,
            Outcome::Waiting => &mut self.waiting,
            Outcome::Skipped => &mut self.skipped,
            Outcome::Discarded => &mut self.discarded,
        } += 1;
    }

    pub(super) fn note_other_topic(&mut self, event: &WrittenEvent) {
        self.not_covered.other_topics += 1;
        if self.seen.other_topics.len() < MOST_OTHER_TOPICS {
            self.seen.other_topics.extend(event.topic.clone());
        }
    }

    /// The event is of a topic that is covered.
    pub(super) fn note_own_topic(&mut self, event: &WrittenEvent) {
        let Seen { covered_topics, oldest, has_plain_ids, .. } = &mut self.seen;
        *oldest = oldest.iter().copied().chain(event.published_at).min();
        let Some(topic) = &event.topic else {
            *has_plain_ids = true;
            return;
        };
        if covered_topics.len() < self.topics.len() && !covered_topics.contains(topic) {
            let names = self.topics.iter().filter(|name| matches(name, topic));
            covered_topics.extend(names.cloned());
        }
    }
}
