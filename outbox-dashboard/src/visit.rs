//! One request: who asks, about which outbox, and how long they will wait.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use tokio::time::{Instant, timeout_at};
use txoutbox_core::admin::{Action, Entry, Filter};
use txoutbox_core::{Admin, Result};

use crate::headers;
use crate::masking::Masking;
use crate::params::Params;
use crate::queries::{self, Cost, PageError};
use crate::session::Credentials;
use crate::site::Site;
use crate::user::{Token, User};
use crate::watch::{FEW, Member};

/// A browser gets what there is by then, and asks again with `wait`. A program would take that for the answer.
const BROWSERS_PATIENCE: Duration = Duration::from_millis(140);
const FRESH: Duration = Duration::from_secs(1);

pub(crate) struct Visit {
    pub site: Arc<Site>,
    pub headers: HeaderMap,
    pub params: Params,
    pub members: Vec<Member>,
    /// `None` for the overview, and for a name that is not known.
    pub member: Option<Member>,
    pub user: Option<User>,
    credentials: Credentials,
    /// Whether the service has named the user, so that tokens do not count.
    pub is_admitted: bool,
    pub is_browser: bool,
    /// The end of the wait for a reading or an action, which go on in the background.
    pub deadline: Instant,
    /// The end of the wait for the page's own queries, unless it waits them out.
    hurried_until: Option<Instant>,
}

impl FromRequestParts<Arc<Site>> for Visit {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, site: &Arc<Site>) -> Result<Self, Self::Rejection> {
        let is_browser = headers::is_from_a_browser(&request.headers);
        let user = request.extensions.get::<User>().cloned();
        let params = Params::parse(request.uri.query());
        let deadline = Instant::now() + if is_browser { BROWSERS_PATIENCE } else { queries::TIMEOUT };
        site.fleet.note_a_visit();
        let mut visit = Self {
            deadline,
            hurried_until: (is_browser && params.get("wait").is_none()).then_some(deadline),
            site: Arc::clone(site),
            headers: request.headers.clone(),
            params: params.without("wait"),
            members: site.fleet.members().await,
            member: None,
            is_admitted: user.is_some(),
            user,
            credentials: site.sessions.credentials(&request.headers),
            is_browser,
        };
        visit.member = visit.choose(request.method.is_safe());
        if request.method.is_safe() || visit.member.is_none() {
            visit.freshen().await;
            // A first reading finds the consumers.
            visit.members = site.fleet.members().await;
            visit.member = visit.choose(request.method.is_safe());
        }
        if !visit.is_admitted {
            visit.user = visit.credentials.user(&visit.tokens());
        }
        Ok(visit)
    }
}

impl Visit {
    /// A request that names no outbox means the only one, unless that has consumers to show beside it.
    fn choose(&self, only_looks: bool) -> Option<Member> {
        if let Some(name) = self.params.raw("outbox") {
            return self.members.iter().find(|member| member.name == name).cloned();
        }
        let asks_for_rows =
            !only_looks || ["find", "view"].iter().any(|name| self.params.get(name).is_some());
        let mut candidates = self.members.iter().filter(|member| member.is_listed() || !asks_for_rows);
        candidates.next().filter(|_| candidates.next().is_none()).cloned()
    }

    /// Waits for new readings of what the page shows, and leaves half of the time to the page's own queries.
    async fn freshen(&self) {
        let wanted = self.params.text("outbox").rsplit_once('/').map(|(outbox, _)| outbox);
        let shown = self.members.iter().filter(|member| match &self.member {
            Some(own) => own.name == member.name,
            None => self.members.len() <= FEW || wanted == Some(&member.name),
        });
        let readings =
            txoutbox_core::futures::future::join_all(shown.map(|member| member.watched.read_if_older(FRESH)));
        let _ = timeout_at(self.deadline - BROWSERS_PATIENCE / 2, readings).await;
    }

    /// The tokens that count here. On the overview, all do.
    pub(crate) fn tokens(&self) -> Vec<&Token> {
        self.tokens_of(self.member.as_ref().map_or(&self.members[..], std::slice::from_ref))
    }

    fn tokens_of<'a>(&'a self, members: &'a [Member]) -> Vec<&'a Token> {
        let all = self.site.tokens.iter().chain(members.iter().flat_map(|member| &member.listing.tokens));
        let mut distinct = Vec::new();
        for token in all {
            if !token.secret.is_empty() && !distinct.contains(&token) {
                distinct.push(token);
            }
        }
        distinct
    }

    /// The overview's user may have a token for only some of its outboxes, and is a visitor to the others.
    pub(crate) fn masking(&self, member: &Member) -> Masking<'_> {
        let tokens = self.tokens_of(std::slice::from_ref(member));
        if self.is_admitted || self.credentials.user(&tokens).is_some() {
            Masking::User(self.site.mask.as_ref())
        } else {
            Masking::Visitor
        }
    }

    pub(crate) fn may(&self, action: Action) -> bool {
        self.user.as_ref().is_some_and(|user| user.actions.contains(&action))
    }

    /// `what` says what a visitor may not do.
    pub(crate) fn require_a_user(&self, what: &str) -> Result<(), PageError> {
        match (&self.user, self.tokens().is_empty()) {
            (Some(_), _) => Ok(()),
            (None, false) => Err(PageError::Refused(format!("Unlock first: {what} needs a token."))),
            (None, true) => {
                Err(PageError::Refused(format!("This dashboard has no token, and {what} needs one.")))
            }
        }
    }

    /// The start of every link within a member's pages.
    pub(crate) fn home(&self, member: &Member) -> Params {
        Params::default().with("outbox", &member.name)
    }

    pub(crate) async fn query<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        member: &Member,
        cost: Cost,
        query: impl FnOnce(Arc<dyn Admin>) -> F,
    ) -> Result<T, PageError> {
        let admin = member.watched.admin().map_err(|error| PageError::Failed(error.to_string()))?;
        let deadline = self.hurried_until.unwrap_or_else(|| Instant::now() + queries::TIMEOUT);
        match timeout_at(deadline, member.watched.queries.run(cost, query(admin))).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(error)) => {
                Err(PageError::Failed(self.masking(member).database_error(&format!("{error:#}"))))
            }
            Err(_) if self.hurried_until.is_some() => Err(PageError::Pending),
            Err(_) => Err(PageError::Failed(format!(
                "the database did not answer within {:?}; narrow the search, or use the outbox command",
                queries::TIMEOUT
            ))),
        }
    }

    pub(crate) async fn entry(&self, member: &Member, event_id: &str) -> Result<Option<Entry>, PageError> {
        // Whether an id is here says something of whoever it was made from.
        self.require_a_user("a search for a message")?;
        let filter = Filter::events_named([event_id]);
        let query = async move |admin: Arc<dyn Admin>| Ok(admin.list(&filter, None, 1).await?.pop());
        self.query(member, Cost::Indexed, query).await
    }
}
