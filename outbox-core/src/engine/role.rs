//! Which event types a consumer's process handles. Its lease says so, since in a rolling deploy the processes differ.
//!
//! A process that meets a type which only others handle *stands by*: it gives them its shards. It stays that way while one of
//! them handles all that it does. Otherwise each has types of its own, and they take turns.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::store::Lease;

/// A process stands by for one to three of these. They differ, so that two which began together do not end together.
const TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Role {
    pub types: BTreeSet<String>,
    pub takes_all: bool,
    pub stands_by: bool,
}

impl Role {
    /// A relay says nothing, and nor does a consumer of an earlier release.
    pub(crate) fn of(lease: &Lease) -> Self {
        if lease.role.is_empty() {
            Self::default()
        } else {
            serde_json::from_str(&lease.role).unwrap_or_default()
        }
    }

    pub(crate) fn handles(&self, event_type: Option<&str>) -> bool {
        self.takes_all || event_type.is_some_and(|name| self.types.contains(name))
    }

    fn exceeds(&self, other: &Self) -> bool {
        !other.takes_all
            && (self.takes_all
                || self.types.len() > other.types.len() && self.types.is_superset(&other.types))
    }
}

/// This process's role.
#[derive(Default)]
pub(crate) struct Duty {
    pub role: Option<Role>,
    stands_by_until: Option<Instant>,
}

impl Duty {
    /// Leaves the work to `capable`, unless that has left it to us.
    pub(crate) fn yield_to(&mut self, capable: &Role, now: Instant) {
        if !capable.stands_by && !self.stands_by(now) {
            self.stands_by_until = Some(now + TURN.mul_f64(1.0 + 2.0 * fastrand::f64()));
        }
    }

    fn stands_by(&self, now: Instant) -> bool {
        self.stands_by_until.is_some_and(|until| now < until)
    }

    pub(super) fn note_leases(&mut self, live: &[Lease], now: Instant) {
        let Some(own) = self.role.as_ref().filter(|_| self.stands_by(now)) else { return };
        if live.iter().map(Role::of).any(|other| !other.stands_by && other.exceeds(own)) {
            self.stands_by_until = self.stands_by_until.max(Some(now + TURN));
        }
    }

    /// What its lease should say.
    pub(super) fn text(&self, now: Instant) -> String {
        let text = |role: &Role| {
            serde_json::json!(Role { stands_by: self.stands_by(now), ..role.clone() }).to_string()
        };
        self.role.as_ref().map(text).unwrap_or_default()
    }
}
