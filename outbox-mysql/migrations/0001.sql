-- txoutbox schema version 1. DDL is not transactional here, so every statement can be repeated.
-- Times are UTC.

CREATE TABLE IF NOT EXISTS {table_schema} (
    one         BOOLEAN NOT NULL DEFAULT TRUE PRIMARY KEY,
    version     INT NOT NULL,
    shard_count INT NOT NULL,
    -- A migration that older releases can work with names the oldest such version here.
    usable_from INT
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table} (
    id            BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    event_id      CHAR(36) CHARACTER SET ascii COLLATE ascii_general_ci NOT NULL DEFAULT (UUID()),
    -- TEXT, so that a value past the limit is dead with a reason, and never cut short in silence.
    topic         TEXT NOT NULL,
    message_key   TEXT,
    order_key     TEXT,
    event_type    TEXT,
    headers       JSON,
    payload       LONGBLOB,
    deliver_at    DATETIME(6),
    created_at    DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    published_at  DATETIME(6),
    attempts      INT NOT NULL DEFAULT 0,
    last_error    TEXT,
    -- The rest is private.
    state         TINYINT NOT NULL DEFAULT 0,
    held_key      VARBINARY(256),
    due_topic     VARBINARY(256),
    due_at        DATETIME(6),
    version       INT NOT NULL DEFAULT 0,
    replays       INT NOT NULL DEFAULT 0,
    replayed_at   DATETIME(6),
    payload_bytes BIGINT AS (LENGTH(payload)) STORED,
    headers_bytes BIGINT AS (LENGTH(headers)) STORED,
    UNIQUE KEY {name}_event_id (event_id),
    KEY {name}_unpublished (published_at, state, id),
    KEY {name}_held (held_key, id),
    KEY {name}_due (due_topic, due_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_relays} (
    id         VARBINARY(256) NOT NULL PRIMARY KEY,
    shards     BIGINT NOT NULL DEFAULT 0,
    expires_at DATETIME(6)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_pauses} (topic VARBINARY(256) NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_key_locks} (slot INT NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_inbox} (
    consumer     VARBINARY(255) NOT NULL,
    event_id     VARBINARY(255) NOT NULL,
    applied_at   DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    PRIMARY KEY (consumer, event_id),
    KEY {name}_inbox_applied (applied_at)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_inbox_versions} (
    consumer  VARBINARY(255) NOT NULL,
    event_key VARBINARY(255) NOT NULL,
    version   BIGINT,
    PRIMARY KEY (consumer, event_key)
) ENGINE = InnoDB;

INSERT INTO {table_schema} (version, shard_count) VALUES (1, 64) ON DUPLICATE KEY UPDATE version = 1;
