-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

-- A position now has evidence of its log, too.
ALTER TABLE {table_streams} MODIFY position VARBINARY(1024);

-- An early row has the state 3, and these.
SET @txoutbox_change = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = COALESCE(NULLIF(REPLACE(REPLACE('{schema}', '`', ''), '.', ''), ''), DATABASE())
              AND table_name = '{name}_received' AND column_name = 'early_key'),
    'DO 0',
    'ALTER TABLE {table_received} ADD early_key VARBINARY(255), ADD early_rank BIGINT, ADD link BLOB,
                                  ADD KEY {name}_received_early (consumer, early_key, early_rank, id)');
PREPARE txoutbox_change FROM @txoutbox_change;
EXECUTE txoutbox_change;
DEALLOCATE PREPARE txoutbox_change;

-- A skipped row has the state 4. A lease says which event types its process handles.
SET @txoutbox_change = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = COALESCE(NULLIF(REPLACE(REPLACE('{schema}', '`', ''), '.', ''), ''), DATABASE())
              AND table_name = '{name}_consumer_relays' AND column_name = 'role'),
    'DO 0',
    'ALTER TABLE {table_consumer_relays} ADD role MEDIUMBLOB');
PREPARE txoutbox_change FROM @txoutbox_change;
EXECUTE txoutbox_change;
DEALLOCATE PREPARE txoutbox_change;

-- A consumer that is renamed gets a row for each name. Everything else stays under its first name.
SET @txoutbox_change = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = COALESCE(NULLIF(REPLACE(REPLACE('{schema}', '`', ''), '.', ''), ''), DATABASE())
              AND table_name = '{name}_consumers' AND column_name = 'stored_as'),
    'DO 0',
    'ALTER TABLE {table_consumers} ADD stored_as VARBINARY(255), ADD named_at BIGINT');
PREPARE txoutbox_change FROM @txoutbox_change;
EXECUTE txoutbox_change;
DEALLOCATE PREPARE txoutbox_change;

-- What each message was whose id its producer chose, so that another event with that id is no repeat. It is private.
CREATE TABLE IF NOT EXISTS {table_claims} (
    consumer   VARBINARY(255) NOT NULL DEFAULT '',
    event_id   VARBINARY(255) NOT NULL DEFAULT '',
    topic      BIGINT NOT NULL DEFAULT 0,
    contents   BIGINT NOT NULL DEFAULT 0,
    claimed_at DATETIME(6),
    PRIMARY KEY (consumer, event_id),
    KEY {name}_claims_claimed (claimed_at)
) ENGINE = InnoDB;

-- Messages that a broker dropped unread, or an event that a link names, until an operator closes the gap. It is private.
CREATE TABLE IF NOT EXISTS {table_gaps} (
    consumer VARBINARY(255) NOT NULL DEFAULT '',
    id       VARBINARY(255) NOT NULL DEFAULT '',
    stream   VARBINARY(255) NOT NULL DEFAULT '',
    detail   VARBINARY(1024) NOT NULL DEFAULT '',
    event_id VARBINARY(255),
    found_at DATETIME(6),
    PRIMARY KEY (consumer, id)
) ENGINE = InnoDB;

-- The consumers that have lost a marker to cleanup, for which reading a log again could repeat an effect. It is private.
CREATE TABLE IF NOT EXISTS {table_expiries} (consumer VARBINARY(255) NOT NULL PRIMARY KEY, expired_before DATETIME(6)) ENGINE = InnoDB;

-- The events that a consumer has passed over: it had no handler for them, or they never came. It is private.
CREATE TABLE IF NOT EXISTS {table_skips} (
    consumer   VARBINARY(255) NOT NULL DEFAULT '',
    event_id   VARBINARY(255) NOT NULL DEFAULT '',
    is_missing BOOLEAN NOT NULL DEFAULT FALSE,
    skipped_at DATETIME(6),
    PRIMARY KEY (consumer, event_id),
    KEY {name}_skips_skipped (skipped_at)
) ENGINE = InnoDB;

-- The link of each key's last event, from which the relay makes the next. It is private. Times here and below are in
-- microseconds since 1970. `period` is a coarse `moved_at`, so that a busy key's update seldom changes an index.
CREATE TABLE IF NOT EXISTS {table_tails} (
    key_hash BIGINT NOT NULL DEFAULT 0 PRIMARY KEY,
    place    BIGINT NOT NULL DEFAULT 0,
    moved_at BIGINT NOT NULL DEFAULT 0,
    period   BIGINT NOT NULL DEFAULT 0,
    link     BLOB,
    KEY {name}_tails_period (period)
) ENGINE = InnoDB;

-- The links of published rows, for a replay: a line for each, and a row for each group of ids. It is private. A column of
-- the outbox would do, but adding one would make writers wait.
CREATE TABLE IF NOT EXISTS {table_links} (
    id_group   BIGINT NOT NULL DEFAULT 0,
    written_at BIGINT NOT NULL DEFAULT 0,
    links      BLOB,
    PRIMARY KEY (id_group, written_at),
    KEY {name}_links_written (written_at)
) ENGINE = InnoDB;

UPDATE {table_schema} SET version = 3, usable_from = 2 WHERE one = TRUE;
