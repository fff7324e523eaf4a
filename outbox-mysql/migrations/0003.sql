-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

-- A position now has evidence of its log, too.
ALTER TABLE {table_streams} MODIFY position VARBINARY(1024);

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

-- Messages that a broker dropped unread, until an operator closes the gap. It is private.
CREATE TABLE IF NOT EXISTS {table_gaps} (
    consumer VARBINARY(255) NOT NULL DEFAULT '',
    id       VARBINARY(255) NOT NULL DEFAULT '',
    stream   VARBINARY(255) NOT NULL DEFAULT '',
    detail   VARBINARY(1024) NOT NULL DEFAULT '',
    found_at DATETIME(6),
    PRIMARY KEY (consumer, id)
) ENGINE = InnoDB;

-- The consumers that have lost a marker to cleanup, for which reading a log again could repeat an effect. It is private.
CREATE TABLE IF NOT EXISTS {table_expiries} (consumer VARBINARY(255) NOT NULL PRIMARY KEY, noted_at DATETIME(6)) ENGINE = InnoDB;

UPDATE {table_schema} SET version = 3, usable_from = 2 WHERE one = TRUE;
