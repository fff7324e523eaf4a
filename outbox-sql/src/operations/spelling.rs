//! Event ids as writers store them. On MySQL and SQLite that is any text, or any bytes.

use txoutbox_core::{Uuid, is_unprintable};

fn plain(stored: &[u8]) -> Option<&str> {
    str::from_utf8(stored).ok().filter(|text| !text.contains(is_unprintable))
}

/// The id as an operator sees and types it: in hex, if it is not plain text.
pub(super) fn shown(stored: &[u8]) -> String {
    plain(stored).map_or_else(|| const_hex::encode(stored), str::to_owned)
}

/// What may be stored for an id that is typed like this. The columns ignore letter case.
pub(super) fn stored(typed: &str) -> Vec<Vec<u8>> {
    let uuids = typed.parse::<Uuid>().into_iter().flat_map(|id| {
        [id.hyphenated().to_string(), id.simple().to_string(), id.braced().to_string(), id.urn().to_string()]
    });
    let bytes = const_hex::decode(typed).ok().filter(|bytes| plain(bytes).is_none());
    uuids.chain([typed.to_owned()]).map(String::into_bytes).chain(bytes).collect()
}
