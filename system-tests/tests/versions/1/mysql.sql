-- txoutbox schema version 1. DDL is not transactional here, so every statement can be repeated.
-- Times are UTC.

CREATE TABLE IF NOT EXISTS `outbox_schema` (
    one         BOOLEAN NOT NULL DEFAULT TRUE PRIMARY KEY,
    version     INT NOT NULL,
    shard_count INT NOT NULL,
    -- A migration that older releases can work with names the oldest such version here.
    usable_from INT
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS `outbox` (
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
    UNIQUE KEY outbox_event_id (event_id),
    KEY outbox_unpublished (published_at, state, id),
    KEY outbox_held (held_key, id),
    KEY outbox_due (due_topic, due_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS `outbox_relays` (
    id         VARBINARY(256) NOT NULL PRIMARY KEY,
    shards     BIGINT NOT NULL DEFAULT 0,
    expires_at DATETIME(6)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS `outbox_pauses` (topic VARBINARY(256) NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS `outbox_key_locks` (slot INT NOT NULL PRIMARY KEY) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS `outbox_inbox` (
    consumer     VARBINARY(255) NOT NULL,
    event_id     VARBINARY(255) NOT NULL,
    applied_at   DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    PRIMARY KEY (consumer, event_id),
    KEY outbox_inbox_applied (applied_at)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS `outbox_inbox_versions` (
    consumer  VARBINARY(255) NOT NULL,
    event_key VARBINARY(255) NOT NULL,
    version   BIGINT,
    PRIMARY KEY (consumer, event_key)
) ENGINE = InnoDB;

INSERT INTO `outbox_schema` (version, shard_count) VALUES (1, 64) ON DUPLICATE KEY UPDATE version = 1;

-- A row in every state.
INSERT INTO outbox (event_id, topic, message_key, payload, created_at, deliver_at, published_at, attempts, last_error,
    state, held_key, due_topic, due_at, version, replays, replayed_at) VALUES
('00000000-0000-7000-8000-000000000001', 't', 'published', 'published', '2026-01-01 00:00:00.000', NULL, '2026-01-01 00:00:00.000', 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000002', 't', 'replayed', 'replayed', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'replayed', 't', '2026-01-01 00:00:00.000', 1, 1, '2026-01-01 00:00:00.000'),
('00000000-0000-7000-8000-000000000003', 't', 'dead', 'dead', '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, 'dead', 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000004', 't', 'dead', 'behind dead', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'dead', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000005', 't', 'skipped', 'skipped', '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, NULL, 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000006', 't', 'failing', 'failing', '2026-01-01 00:00:00.000', NULL, NULL, 2, 'refused', 1, 'failing', 't', '2026-01-01 00:00:00.000', 2, 0, NULL),
('00000000-0000-7000-8000-000000000007', 't', 'failing', 'behind failing', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'failing', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000008', 'paused', 'paused', 'paused', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'paused', 'paused', '2026-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000009', 't', 'scheduled', 'scheduled', '2026-01-01 00:00:00.000', '2999-01-01 00:00:00.000', NULL, 0, NULL, 1, NULL, 't', '2999-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000010', 't', 'fresh', 'fresh', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL);
INSERT INTO outbox_pauses (topic) VALUES ('paused');
INSERT INTO outbox_relays (id, shards, expires_at) VALUES ('gone', -1, '2026-01-01 00:00:00.000');
INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'seen');
INSERT INTO outbox_inbox_versions (consumer, event_key, version) VALUES ('c', 'k', 5);
