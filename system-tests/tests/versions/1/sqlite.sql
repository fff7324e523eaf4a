-- txoutbox schema version 1. Times are UTC text, like 2030-01-31 12:00:00.000.

CREATE TABLE IF NOT EXISTS "outbox_schema" (
    one         INTEGER PRIMARY KEY CHECK (one = 1),
    version     INTEGER NOT NULL,
    shard_count INTEGER NOT NULL,
    -- A migration that older releases can work with names the oldest such version here.
    usable_from INTEGER
);

CREATE TABLE IF NOT EXISTS "outbox" (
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
CREATE INDEX IF NOT EXISTS outbox_unpublished ON "outbox" (state, id) WHERE published_at IS NULL;
CREATE INDEX IF NOT EXISTS outbox_published ON "outbox" (published_at) WHERE published_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS outbox_held ON "outbox" (held_key, id) WHERE held_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS outbox_due ON "outbox" (due_topic, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS "outbox_relays" (
    id         BLOB PRIMARY KEY,
    shards     INTEGER NOT NULL,
    expires_at DATETIME NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS "outbox_pauses" (topic BLOB PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS "outbox_inbox" (
    consumer     TEXT NOT NULL,
    event_id     TEXT NOT NULL,
    applied_at   DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS outbox_inbox_applied ON outbox_inbox (applied_at);

CREATE TABLE IF NOT EXISTS "outbox_inbox_versions" (
    consumer  TEXT NOT NULL,
    event_key TEXT NOT NULL,
    version   INTEGER,
    PRIMARY KEY (consumer, event_key)
) WITHOUT ROWID;

INSERT OR REPLACE INTO "outbox_schema" (one, version, shard_count) VALUES (1, 1, 64);

-- A row in every state.
INSERT INTO outbox (event_id, topic, message_key, payload, created_at, deliver_at, published_at, attempts, last_error,
    state, held_key, due_topic, due_at, version, replays, replayed_at) VALUES
('00000000-0000-7000-8000-000000000001', 't', 'published', CAST('published' AS BLOB), '2026-01-01 00:00:00.000', NULL, '2026-01-01 00:00:00.000', 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000002', 't', 'replayed', CAST('replayed' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('replayed' AS BLOB), CAST('t' AS BLOB), '2026-01-01 00:00:00.000', 1, 1, '2026-01-01 00:00:00.000'),
('00000000-0000-7000-8000-000000000003', 't', 'dead', CAST('dead' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, CAST('dead' AS BLOB), CAST('t' AS BLOB), NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000004', 't', 'dead', CAST('behind dead' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('dead' AS BLOB), CAST('t' AS BLOB), NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000005', 't', 'skipped', CAST('skipped' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, NULL, CAST('t' AS BLOB), NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000006', 't', 'failing', CAST('failing' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 2, 'refused', 1, CAST('failing' AS BLOB), CAST('t' AS BLOB), '2026-01-01 00:00:00.000', 2, 0, NULL),
('00000000-0000-7000-8000-000000000007', 't', 'failing', CAST('behind failing' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('failing' AS BLOB), CAST('t' AS BLOB), NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000008', 'paused', 'paused', CAST('paused' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('paused' AS BLOB), CAST('paused' AS BLOB), '2026-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000009', 't', 'scheduled', CAST('scheduled' AS BLOB), '2026-01-01 00:00:00.000', '2999-01-01 00:00:00.000', NULL, 0, NULL, 1, NULL, CAST('t' AS BLOB), '2999-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000010', 't', 'fresh', CAST('fresh' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL);
INSERT INTO outbox_pauses (topic) VALUES (CAST('paused' AS BLOB));
INSERT INTO outbox_relays (id, shards, expires_at) VALUES (CAST('gone' AS BLOB), -1, '2026-01-01 00:00:00.000');
INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'seen');
INSERT INTO outbox_inbox_versions (consumer, event_key, version) VALUES ('c', 'k', 5);
