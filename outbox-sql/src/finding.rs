//! What `outbox doctor` reports.

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The check passed.
    Ok,
    /// Messages flow, but slowly or at risk.
    Warning,
    /// Messages do not flow, or a guarantee does not hold.
    Problem,
}

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was found, and the fix if one is needed.
    pub message: String,
}

impl Finding {
    /// A check that passed, or that found `fault`, which names its fix.
    pub fn new(check: &'static str, severity: Severity, fault: Option<String>, fine: &str) -> Self {
        match fault {
            Some(message) => Self { check, severity, message },
            None => Self { check, severity: Severity::Ok, message: fine.to_owned() },
        }
    }
}

/// A statement that selects a fault and its fix, or nothing.
#[derive(Debug)]
pub struct Check {
    /// What it checks. The statement is `check_` and this, with underscores.
    pub name: &'static str,
    /// How much a fault matters.
    pub severity: Severity,
    /// What to say if there is none.
    pub fine: &'static str,
}
