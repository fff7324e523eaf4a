-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

-- An update loads the whole row. So one that is far past the limits is made dead by its writer, which has
-- it in memory already, and never by a relay.
CREATE TRIGGER IF NOT EXISTS outbox_oversized AFTER INSERT ON "outbox"
WHEN length(NEW.payload) > 33554432 OR length(NEW.headers) > 33554432
BEGIN
    UPDATE "outbox"
    SET state = 2, attempts = 1, version = version + 1, due_topic = substr(CAST(topic AS BLOB), 1, 256),
        held_key = CASE WHEN deliver_at IS NULL THEN coalesce(substr(CAST(coalesce(order_key, message_key) AS BLOB), 1, 256),
                                                              CAST(coalesce(order_key, message_key) AS BLOB)) END,
        last_error = 'the row is far over the limit of 10485760 bytes of payload; store it elsewhere and send a reference'
    WHERE id = NEW.id AND published_at IS NULL;
END;

-- What consumers have taken from their brokers, and not yet handled. All of it is private.
CREATE TABLE IF NOT EXISTS "outbox_received" (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at      DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    bytes           INTEGER NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    version         INTEGER NOT NULL DEFAULT 0,
    unfinished_runs INTEGER NOT NULL DEFAULT 0,
    shard           INTEGER NOT NULL,
    state           INTEGER NOT NULL DEFAULT 0,
    consumer        TEXT NOT NULL,
    event_id        TEXT NOT NULL,
    topic           BLOB NOT NULL,
    message_key     BLOB,
    order_key       BLOB,
    event_type      TEXT,
    held_key        BLOB,
    due_topic       BLOB,
    due_at          DATETIME,
    last_error      TEXT,
    fault           TEXT,
    headers         BLOB,
    payload         BLOB,
    UNIQUE (event_id, consumer)
);
CREATE INDEX IF NOT EXISTS outbox_received_state ON outbox_received (consumer, state, id);
CREATE INDEX IF NOT EXISTS outbox_received_held ON outbox_received (consumer, held_key, id) WHERE held_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS outbox_received_due ON outbox_received (consumer, due_topic, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS "outbox_consumers" (consumer TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS "outbox_consumer_relays" (
    consumer   TEXT NOT NULL,
    id         BLOB NOT NULL,
    shards     INTEGER NOT NULL,
    expires_at DATETIME NOT NULL,
    PRIMARY KEY (consumer, id)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS "outbox_consumer_pauses" (consumer TEXT, topic BLOB, PRIMARY KEY (consumer, topic)) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS "outbox_streams" (consumer TEXT, stream TEXT, position TEXT, PRIMARY KEY (consumer, stream)) WITHOUT ROWID;

-- In the next two, `consumer` is empty for the outbox itself.

-- What operators have done. An action has a part for each of its transactions, so that no row is ever updated.
CREATE TABLE IF NOT EXISTS "outbox_audit" (
    consumer TEXT,
    id       TEXT,
    part     INTEGER,
    acted_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    actor    TEXT NOT NULL,
    via      TEXT NOT NULL,
    action   TEXT NOT NULL,
    target   TEXT NOT NULL,
    reason   TEXT,
    changed  INTEGER NOT NULL,
    PRIMARY KEY (consumer, id, part)
) WITHOUT ROWID;

-- What each relay last said of itself. It is private.
CREATE TABLE IF NOT EXISTS "outbox_reports" (
    consumer    TEXT,
    relay       BLOB,
    reported_at DATETIME NOT NULL,
    report      BLOB NOT NULL,
    PRIMARY KEY (consumer, relay)
) WITHOUT ROWID;

-- Which of the inbox's markers a discard left. It is private.
CREATE TABLE IF NOT EXISTS "outbox_discards" (consumer TEXT, event_id TEXT, discarded_at DATETIME NOT NULL, PRIMARY KEY (consumer, event_id)) WITHOUT ROWID;

-- ADD COLUMN cannot be repeated, and takes no default of the time, so the table is made anew. A trigger keeps
-- the time, so that it is right whichever release raises the version.
CREATE TEMP TABLE txoutbox_versions AS SELECT consumer, event_key, version FROM "outbox_inbox_versions";
DROP TABLE "outbox_inbox_versions";
CREATE TABLE "outbox_inbox_versions" (
    consumer  TEXT NOT NULL,
    event_key TEXT NOT NULL,
    version   INTEGER,
    raised_at DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (consumer, event_key)
) WITHOUT ROWID;
INSERT INTO "outbox_inbox_versions" (consumer, event_key, version) SELECT * FROM txoutbox_versions;
DROP TABLE txoutbox_versions;
CREATE TRIGGER outbox_version_raised AFTER UPDATE OF version ON outbox_inbox_versions
BEGIN
    UPDATE outbox_inbox_versions SET raised_at = strftime('%Y-%m-%d %H:%M:%f', 'now') WHERE consumer = NEW.consumer AND event_key = NEW.event_key;
END;

UPDATE "outbox_schema" SET version = 2, usable_from = 1;

INSERT INTO outbox_consumers VALUES ('c');
INSERT INTO outbox_received (consumer, event_id, bytes, shard, topic, message_key, order_key, state, held_key, due_topic, due_at, last_error, version) VALUES
    ('c', 'fresh', 0, 0, CAST('t' AS BLOB), CAST('a' AS BLOB), CAST('a' AS BLOB), 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'seen', 0, 0, CAST('t' AS BLOB), CAST('s' AS BLOB), CAST('s' AS BLOB), 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'failing', 0, 0, CAST('t' AS BLOB), CAST('b' AS BLOB), CAST('b' AS BLOB), 1, CAST('b' AS BLOB), CAST('t' AS BLOB), '2020-01-01 00:00:00', 'no', 1),
    ('c', 'behind-failing', 0, 0, CAST('t' AS BLOB), CAST('b' AS BLOB), CAST('b' AS BLOB), 1, CAST('b' AS BLOB), CAST('t' AS BLOB), NULL, NULL, 0),
    ('c', 'dead', 0, 0, CAST('t' AS BLOB), CAST('d' AS BLOB), CAST('d' AS BLOB), 2, CAST('d' AS BLOB), NULL, NULL, 'no', 1),
    ('c', 'behind-dead', 0, 0, CAST('t' AS BLOB), CAST('d' AS BLOB), CAST('d' AS BLOB), 0, NULL, NULL, NULL, NULL, 0);
INSERT INTO outbox_audit (consumer, id, part, actor, via, action, target, changed) VALUES ('c', '01900000-0000-7000-8000-000000000000', 0, 'ops', 'command', 'retry', 'all', 3);
