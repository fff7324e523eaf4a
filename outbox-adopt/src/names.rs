//! What the name and type of a column suggest about it.

use txoutbox_sql::operations::Column;

/// Keeps only a name's letters, so that `processed_on_utc` and `ProcessedOnUtc` are one name.
fn letters(column: &Column) -> String {
    column.name.to_lowercase().replace('_', "")
}

fn mentions(column: &Column, words: &[&str]) -> bool {
    let name = letters(column);
    words.iter().any(|word| name.contains(word))
}

/// Whether it is clearly unset until a row has been sent.
pub(crate) fn marks_sent(column: &Column) -> bool {
    let name = letters(column);
    let verbs = ["published", "processed", "sent", "dispatched", "relayed", "completion"];
    let unset_time = column.holds_time && !column.filled;
    match verbs.iter().find_map(|verb| name.trim_start_matches("is").strip_prefix(verb)) {
        Some("") => column.is(&["boolean", "integer"]) || (unset_time && !column.is(&["text"])),
        Some("at" | "on" | "atutc" | "onutc" | "utc" | "date" | "time" | "timestamp") => !column.filled,
        _ => false,
    }
}

/// A status column may keep a row from being sent even where another column says that it has not been.
pub(crate) fn may_be_a_status(column: &Column) -> bool {
    mentions(column, &["status", "state", "phase", "stage", "step", "blocked", "cancel"])
}

pub(crate) fn may_be_the_key(column: &Column) -> bool {
    let kinds = ["", "partition", "routing", "ordering", "kafka", "record", "event", "message"];
    letters(column).strip_suffix("key").is_some_and(|kind| kinds.contains(&kind))
}

pub(crate) fn may_be_headers(column: &Column) -> bool {
    mentions(column, &["headers"])
}

pub(crate) fn may_mark_sent(column: &Column) -> bool {
    const WORDS: [&str; 15] = [
        "offset",
        "publish",
        "process",
        "sent",
        "dispatch",
        "delivered",
        "complet",
        "handled",
        "done",
        "relay",
        "acked",
        "acknowledg",
        "consumed",
        "forwarded",
        "pending",
    ];
    let is_set_later = column.is(&["time", "local_time"])
        && !column.filled
        && !mentions(column, &["creat", "insert", "updat", "modif", "occur", "expir"]);
    !may_delay(column)
        && (may_be_a_status(column) || mentions(column, &WORDS) || column.is(&["boolean"]) || is_set_later)
}

pub(crate) fn may_delay(column: &Column) -> bool {
    const WORDS: [&str; 13] = [
        "nextattempt",
        "deliverat",
        "deliverafter",
        "deliverytime",
        "availableat",
        "scheduled",
        "sendat",
        "sendafter",
        "publishat",
        "processafter",
        "notbefore",
        "runat",
        "delay",
    ];
    mentions(column, &WORDS)
}
