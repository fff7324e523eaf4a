//! Another producer's headers, as the text that an event holds.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// The header that has the exact bytes of those which text could not hold.
const EXACT: &str = "outbox-exact-headers";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// Makes a message's headers into text, and loses nothing of them.
///
/// Each name keeps its last value, with U+FFFD for bytes that are not text. If that changes anything, the header
/// `outbox-exact-headers` is added: a JSON array of the `[name, value]` pairs of those names, in their order and
/// percent-encoded.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// let sent: [(&str, &[u8]); 3] = [("hop", b"a"), ("hop", b"\xff"), ("plain", b"text")];
/// let headers = std::collections::BTreeMap::from_iter(txoutbox::consumer::text_headers(sent));
/// assert_eq!((&*headers["hop"], &*headers["plain"]), ("\u{fffd}", "text"));
/// assert_eq!(headers["outbox-exact-headers"], r#"[["hop","a"],["hop","%FF"]]"#);
/// ```
pub fn text_headers<N: AsRef<[u8]>, V: AsRef<[u8]>>(
    headers: impl IntoIterator<Item = (N, V)>,
) -> Vec<(String, String)> {
    let sent = Vec::from_iter(headers);
    let sent = Vec::from_iter(sent.iter().map(|(name, value)| (name.as_ref(), value.as_ref())));
    let mut texts = Vec::from_iter(sent.iter().map(|&(name, value)| (text(name), value_text(name, value))));

    let mut is_changed = BTreeMap::<&str, bool>::new();
    for ((name, value), (name_text, value_text)) in sent.iter().zip(&texts) {
        let differs = name_text.as_bytes() != *name || value_text.as_bytes() != *value || value.contains(&0);
        is_changed.entry(name_text).and_modify(|changed| *changed = true).or_insert(differs);
    }
    if !is_changed.values().any(|&changed| changed) {
        return texts;
    }
    // A producer's own header of that name is about to be displaced.
    let changed = sent.iter().zip(&texts).filter(|(_, (name, _))| is_changed[&**name] || name == EXACT);
    let exact =
        changed.map(|(&(name, value), _)| [name, value].map(|it| percent_encode(it, ESCAPED).to_string()));
    let exact = serde_json::json!(Vec::from_iter(exact)).to_string();
    texts.push((EXACT.to_owned(), exact));
    texts
}

/// No column holds a NUL.
fn text(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text.into_owned() }
}

/// Two binary ids must not become the same text.
fn value_text(name: &[u8], value: &[u8]) -> String {
    let is_an_id = name.last_chunk().is_some_and(|end: &[u8; 2]| end.eq_ignore_ascii_case(b"id"));
    match str::from_utf8(value) {
        Ok(text) if is_an_id => text.to_owned(),
        Err(_) if is_an_id => value.escape_ascii().to_string(),
        _ => text(value),
    }
}
