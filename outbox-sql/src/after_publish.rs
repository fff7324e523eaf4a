/// What becomes of a row once it is published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterPublish {
    /// The row gets a `published_at`, and can be replayed until cleanup deletes it.
    #[default]
    Mark,
    /// The row is deleted. This is the fastest, and leaves nothing to replay.
    Delete,
    /// The row moves to a table that is partitioned by day, whose old days are dropped whole. PostgreSQL only.
    Archive,
}
