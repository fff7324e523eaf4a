use std::fmt;
use std::sync::Arc;

use txoutbox_core::Admin;

use crate::user::Token;

/// An outbox or a consumer, as [`Dashboard::of`](crate::Dashboard::of) is told of it.
#[derive(Clone)]
#[must_use]
pub struct Listing {
    pub(crate) name: String,
    pub(crate) admin: Option<Arc<dyn Admin>>,
    pub(crate) tokens: Vec<Token>,
    pub(crate) link: Option<String>,
    pub(crate) sleeps: bool,
    pub(crate) listed_apart: Vec<String>,
    pub(crate) problem: Option<String>,
}

impl Listing {
    /// Its charts go on for as long as the name comes with the same `Arc`. The consumers in an outbox's database are
    /// shown too, as `name/consumer`.
    pub fn new(name: impl Into<String>, admin: Arc<dyn Admin>) -> Self {
        Self { admin: Some(admin), problem: None, ..Self::unreadable(name, "") }
    }

    /// An outbox that should be there and cannot be had, so that the overview does not pass over it.
    pub fn unreadable(name: impl Into<String>, why: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            admin: None,
            tokens: Vec::new(),
            link: None,
            sleeps: false,
            listed_apart: Vec::new(),
            problem: Some(why.into()),
        }
    }

    /// Adds tokens that hold only for it and its consumers.
    pub fn tokens(mut self, tokens: impl IntoIterator<Item = Token>) -> Self {
        self.tokens.extend(tokens);
        self
    }

    /// Has the overview link to this address, for a service that serves its pages there too.
    pub fn link(self, address: impl Into<String>) -> Self {
        Self { link: Some(address.into()), ..self }
    }

    /// Says whether its relays are in a `RelaySet`, where one that has no work holds no lease.
    pub fn sleeps(self, sleeps: bool) -> Self {
        Self { sleeps, ..self }
    }

    /// Leaves out these consumers of its database, which have listings of their own.
    pub fn without_consumers(self, listed_apart: Vec<String>) -> Self {
        Self { listed_apart, ..self }
    }

    /// Shows a problem that only the caller knows of. Visitors see it too.
    pub fn problem(self, problem: impl Into<String>) -> Self {
        Self { problem: Some(problem.into()), ..self }
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing").field("name", &self.name).finish_non_exhaustive()
    }
}
