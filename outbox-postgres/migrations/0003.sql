-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

-- An early row has the state 3, and these. This comes first, so that no writer waits for us while we wait for a consumer.
ALTER TABLE {table_received} ADD COLUMN IF NOT EXISTS early_key text COLLATE "C",
                             ADD COLUMN IF NOT EXISTS early_rank bigint,
                             ADD COLUMN IF NOT EXISTS link text;
CREATE INDEX IF NOT EXISTS {name}_received_early ON {table_received} (consumer, early_key, early_rank, id) WHERE early_key IS NOT NULL;

-- A skipped row has the state 4. A lease says which event types its process handles.
ALTER TABLE {table_consumer_relays} ADD COLUMN IF NOT EXISTS role text;

-- A consumer that is renamed gets a row for each name. Everything else stays under its first name.
ALTER TABLE {table_consumers} ADD COLUMN IF NOT EXISTS stored_as text COLLATE "C", ADD COLUMN IF NOT EXISTS named_at bigint;

-- It has one row, and is truncated and filled again whenever the signing secret changes. TRUNCATE waits for the
-- transactions that have emitted, and leaves the table empty to every older snapshot, which shows the former secret.
CREATE TABLE IF NOT EXISTS {table_signing_fence} (one boolean PRIMARY KEY DEFAULT true CHECK (one));
INSERT INTO {table_signing_fence} DEFAULT VALUES ON CONFLICT DO NOTHING;

-- With no slot, a writer asks `begin_emitting`. Writers lock this view before its tables, so it is changed before them.
CREATE OR REPLACE VIEW {table_signer} WITH (security_barrier) AS
SELECT secret, CASE WHEN EXISTS (SELECT FROM {table_signing_fence}) THEN slot END AS slot
FROM {table_signing} WHERE has_any_column_privilege('{table}'::regclass, 'INSERT');

-- A former secret is good for the messages up to the log position at the same place in `retired_at`.
ALTER TABLE {table_signing} ADD COLUMN IF NOT EXISTS former_secrets bytea[] NOT NULL DEFAULT '{}',
                            ADD COLUMN IF NOT EXISTS retired_at pg_lsn[] NOT NULL DEFAULT '{}';

-- Writers that emit queue behind the TRUNCATE, so it gives up soon.
CREATE OR REPLACE FUNCTION {table_retire_secret}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET lock_timeout = 800 AS $$
BEGIN
    TRUNCATE {table_signing_fence};
    INSERT INTO {table_signing_fence} DEFAULT VALUES;
    NEW.former_secrets := OLD.former_secrets || OLD.secret;
    NEW.retired_at := OLD.retired_at || pg_current_wal_insert_lsn();
    -- A relay of an earlier version would take messages under the other secret for forged.
    UPDATE {table_schema} SET usable_from = greatest(usable_from, 3) WHERE OLD.slot IS NOT NULL;
    RETURN NEW;
EXCEPTION WHEN lock_not_available THEN
    RAISE lock_not_available USING MESSAGE = 'an open transaction has emitted a message, so the secret is unchanged; try again';
END $$;
CREATE OR REPLACE TRIGGER retire_secret BEFORE UPDATE ON {table_signing}
FOR EACH ROW WHEN (NEW.secret <> OLD.secret) EXECUTE FUNCTION {table_retire_secret}();

CREATE OR REPLACE FUNCTION {table_keep_secret}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF EXISTS (SELECT FROM {table_signing} WHERE slot IS NOT NULL) THEN
        RAISE object_in_use USING
            MESSAGE = 'unread log-only messages may need this secret; change it with UPDATE, or run `outbox remove-slot` first';
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER keep_secret BEFORE DELETE OR TRUNCATE ON {table_signing} EXECUTE FUNCTION {table_keep_secret}();

-- Returns the slot, or says why no message can be emitted. The slot has the name of the table's publication, which
-- a rename of the database leaves alone. It does not wait for another writer that is recording the slot.
CREATE OR REPLACE FUNCTION {table_begin_emitting}(proof bytea) RETURNS name LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    ours name := (SELECT slot_name FROM pg_get_replication_slots(), pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                  WHERE prrelid = '{table}'::regclass AND pubname ~ '^{name}_[0-9a-f]{8}$' AND slot_name = pubname
                    AND confirmed_flush_lsn IS NOT NULL AND wal_status <> 'lost'
                    AND datoid = (SELECT oid FROM pg_database WHERE datname = current_database())
                  ORDER BY p.oid DESC LIMIT 1);
BEGIN
    IF NOT EXISTS (SELECT FROM {table_signing} WHERE secret = proof) THEN
        RAISE insufficient_privilege USING MESSAGE = 'to emit, a role needs INSERT on {name}';
    ELSIF NOT EXISTS (SELECT FROM {table_signing_fence}) THEN
        RAISE serialization_failure USING MESSAGE = 'the signing secret has changed since this transaction began; run it again';
    ELSIF ours IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'no replication slot would read this message; run `outbox create-slot`, or enqueue a row';
    END IF;
    UPDATE {table_signing} SET slot = ours, database = current_database()
    WHERE one IN (SELECT one FROM {table_signing} WHERE slot IS DISTINCT FROM ours FOR UPDATE SKIP LOCKED);
    RETURN ours;
END $$;

-- The functions find our tables whatever their caller's search path.
DO $$
DECLARE
    home regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = '{table}'::regclass);
BEGIN
    EXECUTE format('ALTER FUNCTION {table_retire_secret} SET search_path = %s, pg_temp', home);
    EXECUTE format('ALTER FUNCTION {table_keep_secret} SET search_path = %s, pg_temp', home);
    EXECUTE format('ALTER FUNCTION {table_begin_emitting} SET search_path = %s, pg_temp', home);
END $$;
-- They run as their owner, so no one else may put them on a table of their own.
REVOKE ALL ON FUNCTION {table_retire_secret}, {table_keep_secret} FROM PUBLIC;

-- Cleanup deletes the record of a discard together with its marker.
DO $$
DECLARE
    cleaner text;
BEGIN
    FOR cleaner IN
        SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = '{table_inbox}'::regclass AND privilege_type = 'DELETE'
    LOOP
        EXECUTE format('GRANT SELECT, DELETE ON {table_discards} TO %s', cleaner);
    END LOOP;
END $$;

-- What each message was whose id its producer chose, so that another event with that id is no repeat. It is private.
CREATE TABLE IF NOT EXISTS {table_claims} (
    topic      bigint NOT NULL,
    contents   bigint NOT NULL,
    claimed_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    consumer   text COLLATE "C",
    event_id   text COLLATE "C",
    PRIMARY KEY (consumer, event_id)
);
CREATE INDEX IF NOT EXISTS {name}_claims_claimed ON {table_claims} (claimed_at);

-- Messages that a broker dropped unread, or an event that a link names, until an operator closes the gap. It is private.
CREATE TABLE IF NOT EXISTS {table_gaps} (
    consumer text COLLATE "C",
    id       text COLLATE "C",
    stream   text NOT NULL,
    detail   text NOT NULL,
    event_id text COLLATE "C",
    found_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    PRIMARY KEY (consumer, id)
);

-- The consumers that have lost a marker to cleanup, for which reading a log again could repeat an effect. It is private.
CREATE TABLE IF NOT EXISTS {table_expiries} (consumer text COLLATE "C" PRIMARY KEY, expired_before timestamptz);

-- The events that a consumer has passed over: it had no handler for them, or they never came. It is private.
CREATE TABLE IF NOT EXISTS {table_skips} (
    skipped_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    is_missing boolean NOT NULL DEFAULT false,
    consumer   text COLLATE "C",
    event_id   text COLLATE "C",
    PRIMARY KEY (consumer, event_id)
);
CREATE INDEX IF NOT EXISTS {name}_skips_skipped ON {table_skips} (skipped_at);

-- The link of each key's last event, from which the relay makes the next. It is private. Times here and below are in
-- microseconds since 1970. `period` is a coarse `moved_at`, so that a busy key's update seldom changes an index.
CREATE TABLE IF NOT EXISTS {table_tails} (
    key_hash bigint PRIMARY KEY,
    place    bigint NOT NULL,
    moved_at bigint NOT NULL,
    period   bigint NOT NULL,
    link     text NOT NULL
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX IF NOT EXISTS {name}_tails_period ON {table_tails} (period);

-- The links of published rows, for a replay: a line for each, and a row for each group of ids. It is private. A column of
-- the outbox would do, but adding one would make writers wait.
CREATE TABLE IF NOT EXISTS {table_links} (
    id_group   bigint,
    written_at bigint,
    links      text NOT NULL,
    PRIMARY KEY (id_group, written_at)
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX IF NOT EXISTS {name}_links_written ON {table_links} (written_at);

-- Roles that could relay, receive, watch a consumer or clean up before must go on being able to.
DO $$
DECLARE
    needed record;
BEGIN
    FOR needed IN
        SELECT DISTINCT rights, relation, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM (VALUES ('{table}', 'UPDATE', 'SELECT, INSERT, UPDATE, DELETE', '{table_tails}, {table_links}'),
                     ('{table}', 'DELETE', 'SELECT, DELETE', '{table_tails}, {table_links}'),
                     ('{table_received}', 'INSERT', 'SELECT, INSERT', '{table_claims}'),
                     ('{table_received}', 'INSERT', 'SELECT, INSERT, DELETE', '{table_gaps}'),
                     ('{table_received}', 'INSERT', 'SELECT, INSERT, UPDATE', '{table_skips}'),
                     ('{table_received}', 'SELECT', 'SELECT', '{table_streams}, {table_gaps}, {table_expiries}'),
                     ('{table_inbox}', 'SELECT', 'SELECT', '{table_skips}'),
                     ('{table_inbox}', 'DELETE', 'SELECT, DELETE', '{table_claims}, {table_skips}'),
                     ('{table_inbox}', 'DELETE', 'SELECT, INSERT, UPDATE', '{table_expiries}')) rules (old, had, rights, relation),
             pg_class, aclexplode(relacl)
        WHERE oid = old::regclass AND privilege_type = had
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', needed.rights, needed.relation, needed.role);
    END LOOP;
END $$;

UPDATE {table_schema} SET version = 3, usable_from = greatest(usable_from, 2);
