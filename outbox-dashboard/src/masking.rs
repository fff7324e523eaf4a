//! The only way by which a key or an error reaches a page, besides a reveal.

use txoutbox_core::{Uuid, printable};

const HIDDEN: &str = "(hidden)";
const HIDDEN_ERROR: &str = "(the error is shown only to users who are signed in)";

/// A text that visitors never see, and that users see unless [`Dashboard::mask`](crate::Dashboard::mask) changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sensitive {
    /// A key or an order key.
    Key,
    /// The last error of a row.
    Error,
}

pub(crate) type Mask = Box<dyn Fn(Sensitive, &str) -> String + Send + Sync>;

/// What one request may see of one outbox.
#[derive(Clone, Copy)]
pub(crate) enum Masking<'a> {
    Visitor,
    /// A user sees values through the dashboard's mask, if it has one.
    User(Option<&'a Mask>),
}

impl Masking<'_> {
    /// A revealed message is shown whole.
    pub(crate) const NONE: Self = Self::User(None);

    pub(crate) fn show(self, kind: Sensitive, text: &str) -> String {
        match (self, kind) {
            (Self::Visitor, Sensitive::Key) => HIDDEN.to_owned(),
            (Self::Visitor, Sensitive::Error) => HIDDEN_ERROR.to_owned(),
            (Self::User(Some(mask)), _) => printable(&mask(kind, text)),
            (Self::User(None), _) => printable(text),
        }
    }

    /// A server's error can name a login, or quote a row.
    pub(crate) fn database_error(self, error: &str) -> String {
        match self {
            Self::Visitor => HIDDEN_ERROR.to_owned(),
            Self::User(_) => printable(error),
        }
    }

    /// An id that is no UUID was chosen by a writer, who may have made it from a key.
    pub(crate) fn hides_id(self, event_id: &str) -> bool {
        matches!(self, Self::Visitor) && event_id.parse::<Uuid>().is_err()
    }
}
