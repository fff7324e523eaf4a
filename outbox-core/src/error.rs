use std::error::Error as StdError;
use std::fmt;

/// Any error, as a cause.
pub type BoxError = Box<dyn StdError + Send + Sync + 'static>;

/// A result that fails with [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, whatever the back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument cannot be used: past a limit, malformed, or outside a transaction.
    InvalidInput,
    /// The event id is already in the outbox. The transaction is still usable.
    Duplicate,
    /// The table is missing, not ours, or of another schema version.
    Schema,
    /// A setting, credential or grant is wrong.
    Config,
    /// The database cannot be reached, or cannot take writes just now.
    Unavailable,
    /// The transaction lost a deadlock or a serialization conflict, or gave up on a lock. Run it again.
    Conflict,
    /// An inbox handler failed, and the database was not at fault. [`source`](StdError::source) is the handler's error.
    Handler,
    /// Anything else.
    Other,
}

/// The error of every operation except a publish, which has [`PublishError`](crate::PublishError).
///
/// `Display` says what failed and, where one is known, the fix. `{:#}` adds the causes.
///
/// Decide by its [`kind`](Self::kind), and never by its text:
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::MemoryStore;
/// use txoutbox::{ErrorKind, Message, Uuid};
///
/// let (store, request_id) = (MemoryStore::new(), Uuid::now_v7());
/// let enqueue = || store.enqueue(Message::new("orders", "paid").event_id(request_id));
/// enqueue()?;
/// assert_eq!(enqueue().unwrap_err().kind(), ErrorKind::Duplicate);
/// # Ok::<(), txoutbox::Error>(())
/// ```
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<BoxError>,
}

impl Error {
    /// An error with no cause. Keep secrets and payloads out of `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Adds the cause.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        self.source = Some(source.into());
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Takes the cause out, to downcast it.
    pub fn into_source(self) -> Option<BoxError> {
        self.source
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { f.write_str(&describe(self)) } else { f.write_str(&self.message) }
    }
}

// A driver's own `Debug` can quote the row that it refused.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self:#}", self.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// An error and its causes on one line, short enough to store.
pub(crate) fn describe(error: &(dyn StdError + 'static)) -> String {
    const MAX_BYTES: usize = 1000;
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        // Many errors both print their cause and return it.
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    let mut line = printable(&line);
    line.truncate(line.floor_char_boundary(MAX_BYTES));
    line
}

/// Whether a character can forge a log line, drive a terminal, hide, or reverse the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}' | '\u{2060}' | '\u{feff}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes [such characters](is_unprintable) in a topic, key or error, before it is logged or shown.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_is_one_bounded_line_with_the_causes() {
        let error = Error::invalid("outer").with_source(format!("a\n\0{}", "é".repeat(900)));
        let line = format!("{error:#}");
        assert!(line.starts_with("outer: a\\n\\u{0}é"), "{line}");
        assert!(line.len() <= 1000);
    }
}
