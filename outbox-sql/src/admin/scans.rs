//! Which scans find the rows of a filter.

use txoutbox_core::admin::{Filter, State};

use crate::database::Database;
use crate::operations::Scan;
use crate::owner::Owner;

/// Rows per statement: a few milliseconds of work.
pub(super) const BATCH: usize = 1000;

/// The scans that together find the rows that match `filter` and are in one of `allowed`. They go from early
/// rows through fresh ones to dead and skipped ones, because that is the way that rows move.
pub(super) fn scans<'a, D>(database: &Database<D>, filter: &'a Filter, allowed: &[State]) -> Vec<Scan<'a>> {
    let among = |states: &[State], state| {
        states.is_empty()
            || states.contains(&state)
            || (matches!(state, State::Failing | State::Held | State::Early)
                && states.contains(&State::Pending))
    };
    let wanted =
        State::ALL.iter().copied().filter(|&state| among(&filter.states, state) && among(allowed, state));
    let states: Vec<_> = wanted.collect();
    let stored_as = |stored| {
        states.iter().any(|state| match state {
            State::Dead => stored == 2,
            State::Failing => stored == 1,
            State::Early => stored == 3 && database.owner != Owner::Outbox,
            State::Skipped => stored == 4 && database.owner != Owner::Outbox,
            _ => stored < 2,
        })
    };
    let stored_states = match filter.event_ids.as_ref().map(Vec::len) {
        Some(ids) if ids == 0 || states.is_empty() => Vec::new(),
        None if database.owner != Owner::Outbox || !states.contains(&State::Published) => {
            [3, 0, 1, 2, 4].into_iter().filter(|&stored| stored_as(stored)).map(Some).collect()
        }
        _ => vec![None],
    };
    stored_states.into_iter().map(|stored_state| Scan::new(filter, states.clone(), stored_state)).collect()
}
