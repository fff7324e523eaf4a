-- txoutbox schema version 1. Times are UTC text, like 2030-01-31 12:00:00.000.

CREATE TABLE IF NOT EXISTS {table_schema} (
    one         INTEGER PRIMARY KEY CHECK (one = 1),
    version     INTEGER NOT NULL,
    shard_count INTEGER NOT NULL,
    -- A migration that older releases can work with names the oldest such version here.
    usable_from INTEGER
);

CREATE TABLE IF NOT EXISTS {table} (
    -- AUTOINCREMENT, or the id of a deleted row would be used again.
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Version 7, so that its index grows at one end.
    event_id     TEXT COLLATE NOCASE NOT NULL UNIQUE DEFAULT (printf('%08x-%04x-7%03x-%04x-%012x',
                     CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER) >> 16,
                     CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER) & 65535,
                     random() & 4095, random() & 16383 | 32768, random() & 281474976710655)),
    created_at   DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    deliver_at   DATETIME,
    published_at DATETIME,
    attempts     INTEGER NOT NULL DEFAULT 0,
    state        INTEGER NOT NULL DEFAULT 0, -- private
    version      INTEGER NOT NULL DEFAULT 0, -- private
    replays      INTEGER NOT NULL DEFAULT 0, -- private
    replayed_at  DATETIME,                   -- private
    held_key     BLOB,                       -- private
    due_topic    BLOB,                       -- private
    due_at       DATETIME,                   -- private
    last_error   TEXT,
    topic        TEXT NOT NULL,
    message_key  TEXT,
    order_key    TEXT,
    event_type   TEXT,
    -- Last, so that reading the other columns does not walk through these.
    headers      TEXT,
    payload      BLOB
);
CREATE INDEX IF NOT EXISTS {schema}{name}_unpublished ON "{name}" (state, id) WHERE published_at IS NULL;
CREATE INDEX IF NOT EXISTS {schema}{name}_published ON "{name}" (published_at) WHERE published_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS {schema}{name}_held ON "{name}" (held_key, id) WHERE held_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS {schema}{name}_due ON "{name}" (due_topic, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS {table_relays} (
    id         BLOB PRIMARY KEY,
    shards     INTEGER NOT NULL,
    expires_at DATETIME NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS {table_pauses} (topic BLOB PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS {table_inbox} (
    consumer     TEXT NOT NULL,
    event_id     TEXT NOT NULL,
    applied_at   DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS {schema}{name}_inbox_applied ON {name}_inbox (applied_at);

CREATE TABLE IF NOT EXISTS {table_inbox_versions} (
    consumer  TEXT NOT NULL,
    event_key TEXT NOT NULL,
    version   INTEGER,
    PRIMARY KEY (consumer, event_key)
) WITHOUT ROWID;

INSERT OR REPLACE INTO {table_schema} (one, version, shard_count) VALUES (1, 1, 64);
