-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

-- An early row has the state 3, and these.
ALTER TABLE {table_received} ADD early_key BLOB;
ALTER TABLE {table_received} ADD early_rank INTEGER;
ALTER TABLE {table_received} ADD link TEXT;
CREATE INDEX IF NOT EXISTS {schema}{name}_received_early ON {name}_received (consumer, early_key, early_rank, id) WHERE early_key IS NOT NULL;

-- A skipped row has the state 4. A lease says which event types its process handles.
ALTER TABLE {table_consumer_relays} ADD role TEXT;

-- A consumer that is renamed gets a row for each name. Everything else stays under its first name.
ALTER TABLE {table_consumers} ADD stored_as TEXT;
ALTER TABLE {table_consumers} ADD named_at INTEGER;

-- What each message was whose id its producer chose, so that another event with that id is no repeat. It is private.
CREATE TABLE IF NOT EXISTS {table_claims} (
    consumer   TEXT,
    event_id   TEXT,
    topic      INTEGER NOT NULL,
    contents   INTEGER NOT NULL,
    claimed_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS {schema}{name}_claims_claimed ON {name}_claims (claimed_at);

-- Messages that a broker dropped unread, or an event that a link names, until an operator closes the gap. It is private.
CREATE TABLE IF NOT EXISTS {table_gaps} (
    consumer TEXT,
    id       TEXT,
    stream   TEXT NOT NULL,
    detail   TEXT NOT NULL,
    event_id TEXT,
    found_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, id)
) WITHOUT ROWID;

-- The consumers that have lost a marker to cleanup, for which reading a log again could repeat an effect. It is private.
CREATE TABLE IF NOT EXISTS {table_expiries} (consumer TEXT PRIMARY KEY, expired_before DATETIME) WITHOUT ROWID;

-- The events that a consumer has passed over: it had no handler for them, or they never came. It is private.
CREATE TABLE IF NOT EXISTS {table_skips} (
    consumer   TEXT,
    event_id   TEXT,
    is_missing INTEGER NOT NULL DEFAULT 0,
    skipped_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS {schema}{name}_skips_skipped ON {name}_skips (skipped_at);

-- The link of each key's last event, from which the relay makes the next. It is private. Times here and below are in
-- microseconds since 1970. `period` is a coarse `moved_at`, so that a busy key's update seldom changes an index.
CREATE TABLE IF NOT EXISTS {table_tails} (
    key_hash INTEGER PRIMARY KEY,
    place    INTEGER NOT NULL,
    moved_at INTEGER NOT NULL,
    period   INTEGER NOT NULL,
    link     TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS {schema}{name}_tails_period ON {name}_tails (period);

-- The links of published rows, for a replay: a line for each, and a row for each group of ids. It is private.
CREATE TABLE IF NOT EXISTS {table_links} (
    id_group   INTEGER,
    written_at INTEGER,
    links      TEXT NOT NULL,
    PRIMARY KEY (id_group, written_at)
);
CREATE INDEX IF NOT EXISTS {schema}{name}_links_written ON {name}_links (written_at);

UPDATE {table_schema} SET version = 3, usable_from = 2;
