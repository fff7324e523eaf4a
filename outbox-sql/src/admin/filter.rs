//! The operator's states and filters, as conditions on row `o`.

use txoutbox_core::admin::{Filter, State};

use crate::dialect::{Database, Dialect, epoch_micros, held_rows, join, order_key};

pub(super) fn is_future<D: Dialect>() -> String {
    format!("coalesce({} > {}, false)", D::deliver_at(), D::NOW)
}

/// Whether the first held row of the key is another row, which is failing or dead.
fn is_held<D: Dialect>(database: &Database<D>) -> String {
    let fails = "CASE WHEN h.id <> o.id AND h.last_error IS NOT NULL THEN 1 ELSE 0 END";
    format!("coalesce(({}), 0) = 1", held_rows::<D>(&database.table, fails, &order_key::<D>(), 1))
}

pub(super) fn in_state<D: Dialect>(database: &Database<D>, state: State) -> String {
    let (future, waiting) = (is_future::<D>(), "o.published_at IS NULL AND o.state < 2");
    match state {
        State::Published => "o.published_at IS NOT NULL".to_owned(),
        State::Dead => "o.published_at IS NULL AND o.state = 2".to_owned(),
        State::Failing => "o.published_at IS NULL AND o.state = 1 AND o.last_error IS NOT NULL".to_owned(),
        State::Held => format!("{waiting} AND {}", is_held(database)),
        State::Scheduled => format!("{waiting} AND {future}"),
        State::Pending => format!("{waiting} AND NOT {future}"),
        _ => "1 = 0".to_owned(),
    }
}

/// The rows that an operation looks at.
pub(super) struct Selected {
    /// A relation with the alias `o`.
    pub source: String,
    pub condition: String,
    pub includes_archive: bool,
}

/// The rows that match `filter` and are also in one of `states`.
pub(super) fn select<D: Dialect>(database: &Database<D>, filter: &Filter, states: &[State]) -> Selected {
    let mut conditions = vec!["1 = 1".to_owned()];
    let mut unpublished_only = false;
    for states in [&filter.states[..], states] {
        if !states.is_empty() && !State::ALL.iter().all(|state| states.contains(state)) {
            let alternatives: Vec<_> =
                states.iter().map(|&state| format!("({})", in_state(database, state))).collect();
            conditions.push(format!("({})", alternatives.join(" OR ")));
            unpublished_only |= !states.contains(&State::Published);
        }
    }
    conditions.extend(filter.event_ids.as_deref().map(|ids| match ids {
        [] => "1 = 0".to_owned(),
        _ => format!("o.event_id IN ({})", join(ids.iter().map(|id| format!("'{id}'")))),
    }));
    let equals =
        |column: &str, value: &str| format!("{} = {}", D::as_key(column), D::as_key(&D::text(value)));
    conditions.extend(filter.topic.as_ref().map(|topic| equals("o.topic", topic)));
    let keyed =
        |key: &String| format!("({} OR {})", equals("o.message_key", key), equals("o.order_key", key));
    conditions.extend(filter.key.as_ref().map(keyed));
    for (time, comparison) in [(filter.since, ">="), (filter.until, "<")] {
        let bound = time.map(|time| D::from_epoch(&epoch_micros(time).to_string()));
        conditions.extend(bound.map(|bound| format!("o.created_at {comparison} {bound}")));
    }

    let (table, includes_archive) = (database.name(""), D::HAS_ARCHIVE && !unpublished_only);
    let source = if includes_archive {
        format!("(SELECT * FROM {table} UNION ALL SELECT * FROM {}) o", database.name("_archive"))
    } else if unpublished_only && filter.event_ids.is_none() {
        conditions.push("o.published_at IS NULL".to_owned());
        format!("{table} o {}", D::use_index(&database.table, "_unpublished"))
    } else {
        format!("{table} o")
    };
    Selected { source, condition: conditions.join(" AND "), includes_archive }
}
