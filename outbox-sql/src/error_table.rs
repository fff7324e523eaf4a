//! What each of a database's error codes means.
//!
//! A server's message can quote a user's values, so the code decides. Where a driver has dropped the code, or one code
//! covers many errors, only the words that the server begins its message with are read.

use txoutbox_core::{BoxError, Error, ErrorKind};

use crate::diagnosis::{Cause, Diagnosis};

/// A row of an [`ErrorTable`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KnownError {
    code: &'static str,
    kind: ErrorKind,
    cause: Option<Cause>,
    in_handler: ErrorKind,
    beginnings: &'static [&'static str],
    is_general: bool,
}

impl KnownError {
    /// `code` is a SQLSTATE or the database's own number, or a class such as `40*`. It is empty for an error that
    /// has no code of its own. `kind` is what the error means when a statement of ours meets it.
    pub const fn new(code: &'static str, kind: ErrorKind) -> Self {
        Self { code, kind, cause: None, in_handler: ErrorKind::Handler, beginnings: &[], is_general: false }
    }

    /// Says what a person is told.
    pub const fn cause(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// Says that it is not a handler's fault when its statement meets this error, and what it is instead.
    pub const fn in_handler(self, kind: ErrorKind) -> Self {
        Self { in_handler: kind, ..self }
    }

    /// Says how the server's message begins. A `*` stands for one word, such as a name.
    pub const fn begins(self, beginnings: &'static [&'static str]) -> Self {
        Self { beginnings, ..self }
    }

    /// Says that the code covers many errors, so that a row whose words begin the message comes first.
    pub const fn general(self) -> Self {
        Self { is_general: true, ..self }
    }

    fn has_code(&self, code: &str) -> bool {
        match self.code.strip_suffix('*') {
            Some(class) => code.starts_with(class),
            None => self.code == code && !code.is_empty(),
        }
    }

    fn begins_message(&self, message: &str) -> bool {
        self.beginnings.iter().any(|beginning| {
            let mut words = message.split(' ');
            beginning
                .split(' ')
                .all(|wanted| words.next().is_some_and(|word| wanted == "*" || word.starts_with(wanted)))
        })
    }
}

/// A database's errors. The first row that matches counts, and an error with no row is of kind `Other`.
#[derive(Clone, Copy, Debug)]
pub struct ErrorTable {
    /// Rows with an exact code come before the row of their class.
    pub rows: &'static [KnownError],
    /// The server's own message, without what a proxy has put before it.
    pub without_prefix: fn(&str) -> &str,
    /// An error's text, without any part that may show a payload.
    pub without_values: fn(&str) -> &str,
}

impl ErrorTable {
    /// For a server whose messages come as they are, and show no payload.
    pub const fn new(rows: &'static [KnownError]) -> Self {
        Self { rows, without_prefix: |text| text, without_values: |text| text }
    }

    fn by_code(&self, codes: &[impl AsRef<str>]) -> Option<&KnownError> {
        codes.iter().find_map(|code| self.rows.iter().find(|row| row.has_code(code.as_ref())))
    }

    fn by_beginning(&self, message: &str) -> Option<&KnownError> {
        let message = (self.without_prefix)(message);
        self.rows.iter().find(|row| row.begins_message(message))
    }

    /// What the server's answer to a statement of ours means. `codes` has the most exact one first.
    pub fn diagnose(&self, codes: &[impl AsRef<str>], message: &str) -> Diagnosis {
        let Some(mut row) = self.by_code(codes) else { return ErrorKind::Other.into() };
        if row.is_general {
            row = self.by_beginning(message).unwrap_or(row);
        }
        Diagnosis { kind: row.kind, cause: row.cause }
    }

    /// What a connection's failure means, where a driver has kept only a text. That chooses the advice, and no more.
    pub fn diagnose_connection(&self, text: &str) -> Diagnosis {
        let endings = || text.match_indices(' ').map(|(space, _)| &text[space + 1..]).chain([text]);
        let row = self.rows.iter().find(|row| endings().any(|ending| row.begins_message(ending)));
        Diagnosis { kind: ErrorKind::Unavailable, cause: row.and_then(|row| row.cause) }
    }

    /// Whose fault it is that a handler's statement failed with these codes.
    pub fn handler_fault(&self, codes: &[impl AsRef<str>]) -> ErrorKind {
        self.by_code(codes).map_or(ErrorKind::Handler, |row| row.in_handler)
    }

    /// The same by the server's message, if that is not the handler's fault.
    pub fn handler_fault_by_message(&self, message: &str) -> Option<ErrorKind> {
        self.by_beginning(message).map(|row| row.in_handler).filter(|&kind| kind != ErrorKind::Handler)
    }

    /// Wraps a driver's error, which may quote a statement's values.
    pub fn statement_error(&self, diagnosis: Diagnosis, source: impl Into<BoxError>) -> Error {
        let source = source.into();
        let text = source.to_string();
        match (self.without_values)(&text) {
            part if part.len() < text.len() => diagnosis.error(part),
            _ => diagnosis.error(source),
        }
    }
}
