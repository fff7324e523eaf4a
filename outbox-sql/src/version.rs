//! The schema's version, and whether this release can use it.

use txoutbox_core::{Error, ErrorKind, Result};

use crate::record::Record;
use crate::table::Table;

/// What the table `_schema` records.
#[derive(Clone, Copy)]
pub(crate) struct Version {
    pub number: usize,
    /// The oldest version whose programs may go on using the schema.
    usable_from: Option<usize>,
}

impl Version {
    /// There is no schema.
    pub(crate) const NONE: Self = Self { number: 0, usable_from: None };

    pub(crate) fn decode(record: &mut Record) -> Result<Self> {
        Ok(Self { number: record.get("version")?, usable_from: record.get("usable_from")? })
    }

    /// Fails unless this release, whose schema is `latest`, can run on it.
    pub(crate) fn check_usable(self, table: &Table, latest: usize) -> Result<()> {
        let message = match self.number {
            0 => format!(
                "the table {table} does not exist; check its name, or create it with `outbox migrate`"
            ),
            found if found < latest => {
                format!(
                    "{table} has schema version {found}, and this release needs {latest}; run `outbox migrate`"
                )
            }
            _ => return self.check_not_too_new(table, latest),
        };
        Err(Error::new(ErrorKind::Schema, message))
    }

    /// A newer schema works if it says so. That allows a rolling upgrade, and a way back.
    pub(crate) fn check_not_too_new(self, table: &Table, latest: usize) -> Result<()> {
        let found = self.number;
        if found.min(self.usable_from.unwrap_or(found)) <= latest {
            return Ok(());
        }
        let message = format!(
            "{table} has schema version {found}, from a newer release than this one, which knows {latest}; \
             upgrade txoutbox"
        );
        Err(Error::new(ErrorKind::Schema, message))
    }
}
