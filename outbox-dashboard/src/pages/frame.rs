//! What every page has around its own part.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use txoutbox_core::admin::Action;
use txoutbox_core::{Uuid, printable};

use crate::jobs::{Job, Outcome, OutcomeKind};
use crate::params::Params;
use crate::trouble::{self, Trouble};
use crate::visit::Visit;
use crate::watch::Reading;

const NOTICE_OF_SUCCESS: Duration = Duration::from_secs(20);

pub(super) struct Frame<'a> {
    pub visit: &'a Visit,
    pub tab: &'static str,
    /// The name of the outbox, or else of the dashboard.
    pub name: String,
    /// This page, with no notice.
    pub here: Params,
    pub home: Params,
    /// Tells a form that is sent twice from two forms.
    pub once: Uuid,
    /// The worst trouble, and the others.
    pub verdict: Option<Trouble>,
    pub troubles: Vec<Trouble>,
    pub reading: Option<Arc<Reading>>,
    pub is_unreadable: bool,
    /// The outcome of the action that led here.
    pub outcome: Option<Outcome>,
    pub running: Vec<Arc<Job>>,
}

impl<'a> Frame<'a> {
    pub(super) fn new(visit: &'a Visit, tab: &'static str) -> Self {
        let site = &visit.site;
        let member = visit.member.as_ref();
        let user = visit.user.as_ref().map(|user| &user.name);
        let state = member.map(|member| member.watched.state.borrow().clone()).unwrap_or_default();
        let (verdict, troubles) =
            member.map(|member| trouble::diagnose(visit.masking(member), member, &state)).unzip();
        let is_own = |job: &Arc<Job>| {
            job.user.is_none()
                || job.user.as_ref() == user && member.is_some_and(|member| member.name == job.outbox)
        };
        let job = visit.params.get("done").and_then(|id| site.jobs.get(id)).filter(is_own);
        // The jobs are read in this order, so that one which ends meanwhile is not missed.
        let running = member
            .filter(|_| user.is_some())
            .map(|member| site.jobs.running(&member.name))
            .unwrap_or_default();
        Self {
            visit,
            tab,
            name: printable(member.map_or(&site.name, |member| &member.name)),
            here: visit.params.without("done"),
            home: member.map(|member| visit.home(member)).unwrap_or_default(),
            once: Uuid::now_v7(),
            verdict,
            troubles: troubles.unwrap_or_default(),
            reading: state.reading,
            is_unreadable: state.error.is_some(),
            outcome: job.and_then(|job| job.outcome.borrow().clone()),
            running,
        }
    }

    /// The notice's CSS class, and its text.
    pub(super) fn notice(&self) -> Option<(&'static str, &str)> {
        let outcome = self.outcome.as_ref()?;
        let class = match outcome.kind {
            OutcomeKind::Done if outcome.at.elapsed() > NOTICE_OF_SUCCESS => return None,
            OutcomeKind::Done => "good",
            OutcomeKind::Unchanged => "warn",
            OutcomeKind::Failed => "bad",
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

pub(super) fn respond(page: &impl Template) -> Response {
    page.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
}
