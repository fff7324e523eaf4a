//! What the name and type of a column suggest about it.

use crate::operations::Column;

/// So that `processed_on_utc` and `ProcessedOnUtc` are one name.
fn letters(column: &Column) -> String {
    column.name.to_lowercase().replace('_', "")
}

fn mentions(column: &Column, words: &[&str]) -> bool {
    let name = letters(column);
    words.iter().any(|word| name.contains(word))
}

/// Whether it is clearly unset until a row has been sent.
pub(super) fn marks_sent(column: &Column) -> bool {
    let name = letters(column);
    let verbs = ["published", "processed", "sent", "dispatched", "relayed", "completion"];
    let unset_time = column.holds_time && !column.filled;
    match verbs.iter().find_map(|verb| name.trim_start_matches("is").strip_prefix(verb)) {
        Some("") => column.is(&["boolean", "integer"]) || (unset_time && !column.is(&["text"])),
        Some("at" | "on" | "atutc" | "onutc" | "utc" | "date" | "time" | "timestamp") => !column.filled,
        _ => false,
    }
}

pub(super) fn may_mark_sent(column: &Column) -> bool {
    const WORDS: [&str; 16] = [
        "status",
        "state",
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
    !may_delay(column) && (mentions(column, &WORDS) || column.is(&["boolean"]) || is_set_later)
}

pub(super) fn may_delay(column: &Column) -> bool {
    const WORDS: [&str; 12] = [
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
