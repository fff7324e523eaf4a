//! The settings that each statement of ours runs under.

/// A queue's statistics are always out of date, so the planner is held to the indexes. The lock
/// timeout is below the usual `deadlock_timeout`, so that we give way before a writer is aborted. A
/// `SQL_ASCII` database can hold any bytes, and would refuse a whole result for one that is not UTF-8.
/// A commit waits for the disk, because the log is confirmed and brokers are acknowledged on its word.
pub(crate) const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off; \
    SET LOCAL enable_mergejoin = off; SET LOCAL enable_sort = off; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL bytea_output = hex; SET LOCAL lock_timeout = 800; \
    SELECT WHERE getdatabaseencoding() = 'SQL_ASCII' AND set_config('client_encoding', 'SQL_ASCII', true) = '' \
    OR current_setting('synchronous_commit') = 'off' AND set_config('synchronous_commit', 'on', true) = '';";

/// The settings for a transaction of several messages, which a frozen process must not keep open.
pub fn bounded_settings() -> String {
    format!("{SETTINGS} SET LOCAL idle_in_transaction_session_timeout = '5s'")
}
