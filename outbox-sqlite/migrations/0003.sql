-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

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

-- Messages that a broker dropped unread, until an operator closes the gap. It is private.
CREATE TABLE IF NOT EXISTS {table_gaps} (
    consumer TEXT,
    id       TEXT,
    stream   TEXT NOT NULL,
    detail   TEXT NOT NULL,
    found_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, id)
) WITHOUT ROWID;

-- The consumers that have lost a marker to cleanup, for which reading a log again could repeat an effect. It is private.
CREATE TABLE IF NOT EXISTS {table_expiries} (
    consumer TEXT PRIMARY KEY,
    noted_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now'))
) WITHOUT ROWID;

UPDATE {table_schema} SET version = 3, usable_from = 2;
