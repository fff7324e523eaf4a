use std::collections::HashMap;

use async_trait::async_trait;

use super::RowId;
use crate::Result;

/// Where a relay keeps its [links](crate::Event::link). They are ASCII text of up to 2 KiB, with no line break.
///
/// A key's *tail* is the link of its last event, and the next link is made from it. Cleanup deletes tails and links
/// with the retention, and erasing a key deletes its tail.
#[async_trait]
pub trait Tails: Send + Sync {
    /// A number that rises in enqueue order, and is the same at each read of the row.
    fn place(&self, row: RowId) -> i64;

    /// The tails of those of the keys that have one, by [`Key::tail_hash`](super::Key::tail_hash).
    async fn tails(&self, key_hashes: &[i64]) -> Result<HashMap<i64, String>>;

    /// The links that were written for these rows. It may return others too.
    async fn links(&self, rows: &[RowId]) -> Result<Vec<String>>;

    /// Stores each tail, unless its key has one with a higher place, and keeps the rows' links for a replay. The relay
    /// settles those rows afterwards.
    async fn write(&self, tails: &[Tail<'_>], links: &[(RowId, &str)]) -> Result<()>;
}

/// The link of a key's last event.
#[derive(Clone, Copy, Debug)]
pub struct Tail<'a> {
    /// Whose it is.
    pub key_hash: i64,
    /// It never falls, so a relay that froze cannot take a tail back.
    pub place: i64,
    /// The text to keep.
    pub link: &'a str,
}
