//! What every page has around its own part.

use std::sync::Arc;
use std::time::Duration;

use txoutbox_core::admin::Action;
use txoutbox_core::{Uuid, printable};

use crate::deeds::{Deed, Outcome, Verdict};
use crate::place::Place;
use crate::trouble::{self, Trouble};
use crate::visit::Visit;
use crate::watch::Reading;

const NOTICE_OF_SUCCESS: Duration = Duration::from_secs(20);

pub(super) struct Frame<'a> {
    pub visit: &'a Visit,
    pub tab: &'static str,
    /// Of the outbox, or else of the dashboard.
    pub name: String,
    /// This page, with no notice.
    pub here: Place,
    pub home: Place,
    /// Tells a form that is sent twice from two forms.
    pub once: Uuid,
    /// The worst trouble, and the others.
    pub verdict: Option<Trouble>,
    pub troubles: Vec<Trouble>,
    pub reading: Option<Arc<Reading>>,
    pub is_unreadable: bool,
    /// Of the action that led here.
    pub outcome: Option<Outcome>,
    pub running: Vec<Arc<Deed>>,
}

impl<'a> Frame<'a> {
    pub(super) fn new(visit: &'a Visit, tab: &'static str) -> Self {
        let (site, member, user) =
            (&visit.site, visit.member.as_ref(), visit.user.as_ref().map(|user| &user.name));
        let state = member.map(|member| member.watched.state.borrow().clone()).unwrap_or_default();
        let (verdict, troubles) =
            member.map(|member| trouble::diagnose(visit.masking(member), member, &state)).unzip();
        let is_own = |deed: &Arc<Deed>| {
            deed.user.is_none()
                || deed.user.as_ref() == user && member.is_some_and(|member| member.name == deed.outbox)
        };
        let deed = visit.place.get("done").and_then(|id| site.deeds.get(id)).filter(is_own);
        // In this order, so that one which ends meanwhile is not missed.
        let running = member
            .filter(|_| user.is_some())
            .map(|member| site.deeds.running(&member.name))
            .unwrap_or_default();
        Self {
            visit,
            tab,
            name: printable(member.map_or(&site.name, |member| &member.name)),
            here: visit.place.without("done"),
            home: member.map(|member| visit.home(member)).unwrap_or_default(),
            once: Uuid::now_v7(),
            verdict,
            troubles: troubles.unwrap_or_default(),
            reading: state.reading,
            is_unreadable: state.error.is_some(),
            outcome: deed.and_then(|deed| deed.outcome.borrow().clone()),
            running,
        }
    }

    /// Its class, and its text.
    pub(super) fn notice(&self) -> Option<(&'static str, &str)> {
        let outcome = self.outcome.as_ref()?;
        let class = match outcome.verdict {
            Verdict::Done if outcome.at.elapsed() > NOTICE_OF_SUCCESS => return None,
            Verdict::Done => "good",
            Verdict::Unchanged => "warn",
            Verdict::Failed => "bad",
        };
        Some((class, &outcome.text))
    }

    pub(super) fn user(&self) -> Option<String> {
        let user = self.visit.user.as_ref()?;
        Some(format!(
            "{}{}",
            printable(&user.name),
            if user.actions.is_empty() { " (read-only)" } else { "" }
        ))
    }

    pub(super) fn may(&self, action: &str) -> bool {
        let is_possible = |action| action != Action::Replay || !self.is_consumer();
        action.parse().is_ok_and(|action| self.visit.may(action) && is_possible(action))
    }

    pub(super) fn may_repair(&self) -> bool {
        ["retry", "discard", "replay"].iter().any(|action| self.may(action))
    }

    pub(super) fn is_consumer(&self) -> bool {
        self.reading.as_ref().is_some_and(|reading| reading.status.consumer.is_some())
    }

    pub(super) fn script(&self) -> &'static str {
        crate::headers::SCRIPT
    }
}
