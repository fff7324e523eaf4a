-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

-- What consumers have taken from their brokers, and not yet handled. All of it is private. The defaults let
-- `doctor` try an insert of no rows on MariaDB.
CREATE TABLE IF NOT EXISTS {table_received} (
    id              BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    -- Random, to tell it from a later row with its id.
    stamp           BIGINT NOT NULL DEFAULT 0,
    created_at      DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    bytes           INT NOT NULL DEFAULT 0,
    attempts        INT NOT NULL DEFAULT 0,
    version         INT NOT NULL DEFAULT 0,
    unfinished_runs SMALLINT NOT NULL DEFAULT 0,
    shard           SMALLINT NOT NULL DEFAULT 0,
    state           SMALLINT NOT NULL DEFAULT 0,
    consumer        VARBINARY(255) NOT NULL,
    event_id        VARBINARY(255) NOT NULL DEFAULT '',
    topic           VARBINARY(255) NOT NULL DEFAULT '',
    message_key     VARBINARY(255),
    order_key       VARBINARY(255),
    event_type      VARBINARY(255),
    held_key        VARBINARY(255),
    due_topic       VARBINARY(255),
    due_at          DATETIME(6),
    last_error      BLOB,
    fault           BLOB,
    headers         LONGBLOB,
    payload         LONGBLOB,
    headers_bytes   BIGINT AS (LENGTH(headers)) STORED,
    payload_bytes   BIGINT AS (LENGTH(payload)) STORED,
    UNIQUE KEY {name}_received_event_id (event_id, consumer),
    KEY {name}_received_state (consumer, state, id),
    KEY {name}_received_held (consumer, held_key, id),
    KEY {name}_received_due (consumer, due_topic, due_at)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_consumers} (consumer VARBINARY(255) NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_consumer_relays} (
    consumer   VARBINARY(255) NOT NULL DEFAULT '',
    id         VARBINARY(256) NOT NULL,
    shards     BIGINT NOT NULL DEFAULT 0,
    expires_at DATETIME(6),
    PRIMARY KEY (consumer, id)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_consumer_pauses} (
    consumer VARBINARY(255) NOT NULL,
    topic    VARBINARY(255) NOT NULL,
    PRIMARY KEY (consumer, topic)
) ENGINE = InnoDB;

-- A row for each partition or queue. An intake locks it while it inserts.
CREATE TABLE IF NOT EXISTS {table_streams} (
    consumer VARBINARY(255) NOT NULL DEFAULT '',
    stream   VARBINARY(255) NOT NULL,
    position VARBINARY(255),
    PRIMARY KEY (consumer, stream)
) ENGINE = InnoDB;

-- In the next two, `consumer` is empty for the outbox itself.

-- What operators have done. An action has a part for each of its transactions, so that no row is ever updated.
CREATE TABLE IF NOT EXISTS {table_audit} (
    consumer VARBINARY(255) NOT NULL,
    id       CHAR(36) CHARACTER SET ascii NOT NULL,
    part     INT NOT NULL,
    acted_at DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    actor    TEXT NOT NULL,
    via      TEXT NOT NULL,
    action   TEXT NOT NULL,
    target   TEXT NOT NULL,
    reason   TEXT,
    changed  BIGINT NOT NULL,
    PRIMARY KEY (consumer, id, part)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- What each relay last said of itself. It is private.
CREATE TABLE IF NOT EXISTS {table_reports} (
    consumer    VARBINARY(255) NOT NULL,
    relay       VARBINARY(256) NOT NULL,
    reported_at DATETIME(6) NOT NULL,
    report      MEDIUMBLOB NOT NULL,
    PRIMARY KEY (consumer, relay)
) ENGINE = InnoDB;

-- Which of the inbox's markers a discard left. It is private.
CREATE TABLE IF NOT EXISTS {table_discards} (
    consumer     VARBINARY(255) NOT NULL,
    event_id     VARBINARY(255) NOT NULL,
    discarded_at DATETIME(6) NOT NULL,
    PRIMARY KEY (consumer, event_id)
) ENGINE = InnoDB;

-- The server keeps the time, in the writer's time zone, so that it is right whichever release raises the
-- version. MySQL has no ADD COLUMN IF NOT EXISTS.
SET @txoutbox_change = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = COALESCE(NULLIF(REPLACE(REPLACE('{schema}', '`', ''), '.', ''), ''), DATABASE())
              AND table_name = '{name}_inbox_versions' AND column_name = 'raised_at'),
    'DO 0',
    'ALTER TABLE {table_inbox_versions} ADD raised_at DATETIME(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6)');
PREPARE txoutbox_change FROM @txoutbox_change;
EXECUTE txoutbox_change;
DEALLOCATE PREPARE txoutbox_change;

UPDATE {table_schema} SET version = 2, usable_from = 1 WHERE one = TRUE;
