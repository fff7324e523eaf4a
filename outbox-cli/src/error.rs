//! Tells wrong usage, which exits with 2, from other errors.

use std::fmt;

use txoutbox::ErrorKind;

#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

pub(crate) fn usage(message: impl fmt::Display) -> anyhow::Error {
    Usage(format!("{message:#}")).into()
}

pub(crate) fn is_usage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| match cause.downcast_ref::<txoutbox::Error>() {
        Some(ours) => ours.kind() == ErrorKind::InvalidInput,
        None => cause.is::<Usage>(),
    })
}
