use txoutbox_core::{Error, ErrorKind};

/// Makes an error of kind `Schema`, which ends the relay.
pub(crate) fn fatal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Schema, message)
}
