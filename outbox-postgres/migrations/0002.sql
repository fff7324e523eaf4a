-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

-- What consumers have taken from their brokers, and not yet handled. All of it is private.
CREATE TABLE IF NOT EXISTS {table_received} (
    id              bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) PRIMARY KEY,
    -- Random, to tell it from a later row that gets its id after a crash.
    stamp           bigint NOT NULL,
    created_at      timestamptz NOT NULL DEFAULT statement_timestamp(),
    bytes           integer NOT NULL,
    attempts        integer NOT NULL DEFAULT 0,
    version         integer NOT NULL DEFAULT 0,
    unfinished_runs smallint NOT NULL DEFAULT 0,
    shard           smallint NOT NULL,
    state           smallint NOT NULL DEFAULT 0,
    consumer        text COLLATE "C" NOT NULL,
    event_id        text COLLATE "C" NOT NULL,
    topic           text COLLATE "C" NOT NULL,
    message_key     text COLLATE "C",
    order_key       text COLLATE "C",
    event_type      text,
    held_key        text COLLATE "C",
    due_topic       text COLLATE "C",
    due_at          timestamptz,
    last_error      text,
    fault           text,
    headers         bytea,
    payload         bytea,
    -- In this order, so that no plan takes it for a way to find a consumer's rows.
    UNIQUE (event_id, consumer)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX IF NOT EXISTS {name}_received_state ON {table_received} (consumer, state, id);
CREATE INDEX IF NOT EXISTS {name}_received_held ON {table_received} (consumer, held_key, id) WHERE held_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS {name}_received_due ON {table_received} (consumer, due_topic, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS {table_consumers} (consumer text COLLATE "C" PRIMARY KEY);

CREATE TABLE IF NOT EXISTS {table_consumer_relays} (
    consumer   text COLLATE "C",
    id         text COLLATE "C",
    shards     bigint NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (consumer, id)
);

CREATE TABLE IF NOT EXISTS {table_consumer_pauses} (consumer text COLLATE "C", topic text COLLATE "C", PRIMARY KEY (consumer, topic));

-- A row for each partition or queue. An intake locks it while it inserts.
CREATE TABLE IF NOT EXISTS {table_streams} (consumer text COLLATE "C", stream text COLLATE "C", position text, PRIMARY KEY (consumer, stream));

-- In the next two, `consumer` is empty for the outbox itself.

-- What operators have done. An action has a part for each of its transactions, so that no row is ever updated.
CREATE TABLE IF NOT EXISTS {table_audit} (
    consumer text COLLATE "C",
    id       uuid,
    part     integer,
    acted_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    actor    text NOT NULL,
    via      text NOT NULL,
    action   text NOT NULL,
    target   text NOT NULL,
    reason   text,
    changed  bigint NOT NULL,
    PRIMARY KEY (consumer, id, part)
);

-- What each relay last said of itself. It is private.
CREATE TABLE IF NOT EXISTS {table_reports} (
    consumer    text COLLATE "C",
    relay       text COLLATE "C",
    reported_at timestamptz NOT NULL,
    report      bytea NOT NULL,
    PRIMARY KEY (consumer, relay)
);

-- Which of the inbox's markers a discard left. It is private.
CREATE TABLE IF NOT EXISTS {table_discards} (
    consumer     text COLLATE "C",
    event_id     text COLLATE "C",
    discarded_at timestamptz NOT NULL,
    PRIMARY KEY (consumer, event_id)
);

-- Roles that could repair, pause or relay before must go on being able to.
DO $$
DECLARE
    needed record;
BEGIN
    FOR needed IN
        SELECT DISTINCT rights, relation, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM (VALUES ('{table}', ARRAY['UPDATE', 'DELETE'], 'SELECT, INSERT', '{table_audit}'),
                     ('{table_pauses}', ARRAY['INSERT', 'DELETE'], 'SELECT, INSERT', '{table_audit}'),
                     ('{table_relays}', ARRAY['SELECT'], 'SELECT', '{table_reports}'),
                     ('{table_relays}', ARRAY['INSERT'], 'INSERT, UPDATE, DELETE', '{table_reports}')) rules (old, had, rights, relation),
             pg_class, aclexplode(relacl)
        WHERE oid = old::regclass AND privilege_type = ANY(had)
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', needed.rights, needed.relation, needed.role);
    END LOOP;
END $$;

-- Cleanup spares the markers of received rows, so whoever may clean up must see which those are.
DO $$
DECLARE
    cleaner regrole;
BEGIN
    FOR cleaner IN
        SELECT grantee FROM pg_class, aclexplode(relacl) WHERE oid = '{table_inbox}'::regclass AND privilege_type = 'DELETE' AND grantee <> 0
    LOOP
        EXECUTE format('GRANT SELECT (consumer, event_id) ON {table_received} TO %s', cleaner);
    END LOOP;
END $$;

-- Bounds a handler's transaction, and inserts its markers. A procedure keeps its plans, behind any pooler.
-- The markers' lock timeout is short, because their holder may be frozen. The handler gets the session's own.
CREATE OR REPLACE PROCEDURE {table_begin_work}(consumer text, event_ids text[], timeout_ms text)
LANGUAGE plpgsql SET lock_timeout = 500 AS $$
DECLARE
    -- PERFORM would run a query, where these are only evaluated.
    idle text := set_config('idle_in_transaction_session_timeout', timeout_ms, true);
    busy text := CASE WHEN current_setting('statement_timeout') = '0' THEN set_config('statement_timeout', timeout_ms, true) END;
BEGIN
    INSERT INTO {table_inbox} (consumer, event_id) SELECT consumer, unnest(event_ids);
END $$;
-- It has only its caller's rights. A database's default privileges may withhold this.
GRANT EXECUTE ON PROCEDURE {table_begin_work} TO PUBLIC;

-- Withdraws a delayed message, and says 'cancelled', 'too late' or 'unknown'.
CREATE OR REPLACE FUNCTION {table_cancel}(event_id uuid) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM {table} o WHERE o.event_id = $1 AND o.published_at IS NULL AND o.deliver_at > clock_timestamp() + interval '100 ms';
    RETURN CASE WHEN FOUND THEN 'cancelled' WHEN EXISTS (SELECT FROM {table} o WHERE o.event_id = $1) THEN 'too late' ELSE 'unknown' END;
END $$;

-- The same for all of a topic and key. It says how many.
CREATE OR REPLACE FUNCTION {table_cancel}(topic text, message_key text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    cancelled bigint;
BEGIN
    DELETE FROM {table} o
    WHERE o.topic = $1 AND o.message_key = $2 AND o.published_at IS NULL AND o.deliver_at > clock_timestamp() + interval '100 ms';
    GET DIAGNOSTICS cancelled = ROW_COUNT;
    RETURN cancelled;
END $$;

-- Enqueues unless the event id is there already, and says whether it did. There is one for each type of payload.
-- They find our tables whatever their caller's search path.
DO $$
DECLARE
    home regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = '{table}'::regclass);
    payload_type text;
BEGIN
    FOREACH payload_type IN ARRAY ARRAY['bytea', 'text', 'json', 'jsonb'] LOOP
        EXECUTE format($function$
            CREATE OR REPLACE FUNCTION {table_enqueue_once}(
                topic text, payload %s, event_id uuid, message_key text = NULL, order_key text = NULL, event_type text = NULL,
                headers jsonb = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
            ) RETURNS boolean LANGUAGE plpgsql SET search_path = %s, pg_temp AS $body$
            DECLARE
                violated text;
            BEGIN
                IF $3 IS NULL THEN
                    RAISE null_value_not_allowed USING MESSAGE = 'a repeat is known by its event_id, so give one';
                END IF;
                PERFORM {table_enqueue}($1, $2, $4, $5, $6, $7, $3, $8, $9);
                RETURN true;
            EXCEPTION WHEN unique_violation THEN
                GET STACKED DIAGNOSTICS violated = CONSTRAINT_NAME;
                IF violated <> '{name}_event_id_key' THEN RAISE; END IF;
                RETURN false;
            END $body$
        $function$, payload_type, home);
    END LOOP;
    EXECUTE format('ALTER FUNCTION {table_cancel}(uuid) SET search_path = %s, pg_temp', home);
    EXECUTE format('ALTER FUNCTION {table_cancel}(text, text) SET search_path = %s, pg_temp', home);
END $$;

-- Any role can write to the log, so a log-only message is signed with this secret. Do not change it while one is unread.
CREATE TABLE IF NOT EXISTS {table_signing} (
    one      boolean PRIMARY KEY DEFAULT true CHECK (one),
    secret   bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()),
    -- Set once the present slot has had such a message. After a rename of the database, no relay looks for that slot.
    slot     name,
    database name
);
INSERT INTO {table_signing} DEFAULT VALUES ON CONFLICT DO NOTHING;

-- Shows it to those who may enqueue anyway.
CREATE OR REPLACE VIEW {table_signer} WITH (security_barrier) AS
SELECT secret, CASE WHEN database = current_database() THEN slot END AS slot
FROM {table_signing} WHERE has_any_column_privilege('{table}'::regclass, 'INSERT');
GRANT SELECT ON {table_signer} TO PUBLIC;

-- Returns the slot, or says why no message can be emitted. A relay of schema version 1 would read past log-only
-- messages, so the first one shuts such relays out. It does not wait for another writer that is doing the same.
CREATE OR REPLACE FUNCTION {table_begin_emitting}(proof bytea) RETURNS name LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    ours name := (SELECT '{name}_' || left(md5(current_database() || '.' || relnamespace::regnamespace::text), 8)
                  FROM pg_class WHERE oid = '{table}'::regclass);
BEGIN
    IF NOT EXISTS (SELECT FROM {table_signing} WHERE secret = proof) THEN
        RAISE insufficient_privilege USING MESSAGE = 'to emit, a role needs INSERT on {name}';
    ELSIF NOT EXISTS (SELECT FROM pg_get_replication_slots()
                      WHERE slot_name = ours AND confirmed_flush_lsn IS NOT NULL AND wal_status <> 'lost'
                        AND datoid = (SELECT oid FROM pg_database WHERE datname = current_database())) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'no replication slot would read this message; run `outbox create-slot`, or enqueue a row';
    ELSIF EXISTS (SELECT FROM {table_relays} r WHERE expires_at > clock_timestamp() AND shards <> 0
                  AND NOT EXISTS (SELECT FROM {table_reports} WHERE consumer = '' AND relay = r.id)) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'a relay is running that may be too old to read log-only messages; upgrade it first, or grant its role {name}_reports';
    END IF;
    UPDATE {table_signing} SET slot = ours, database = current_database()
    WHERE one IN (SELECT one FROM {table_signing} WHERE slot IS DISTINCT FROM ours FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        UPDATE {table_schema} SET usable_from = greatest(usable_from, 2);
    END IF;
    RETURN ours;
END $$;
GRANT EXECUTE ON FUNCTION {table_begin_emitting} TO PUBLIC;

-- Enqueues into the log, with no row. The message is 16 bytes of signature, 16 of event id, a JSON array of texts, and
-- unless it is a tombstone a NUL and the payload. The signature covers the transaction's id, so a copy is void.
-- To spare each call the setting of a search path, `home` is written into these.
DO $$
DECLARE
    home regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = '{table}'::regclass);
    payload_type text;
    body text;
BEGIN
    FOR payload_type, body IN VALUES
        ('bytea', $body$
            DECLARE
                its_secret bytea;
                its_slot name;
                message bytea;
            BEGIN
                -- A delayed message needs a row, and one that is past a limit gets its error there.
                IF (deliver_at IS NULL AND topic <> '' AND coalesce(octet_length(payload), 0) <= 10485760
                    AND greatest(octet_length(topic), octet_length(message_key), octet_length(order_key), octet_length(event_type)) <= 255
                    AND (headers IS NULL OR NOT headers @? 'strict $.* ? (@.type() != "string")')) IS NOT TRUE THEN
                    RETURN %1$s.{name}_enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9);
                ELSIF octet_length(headers::text) > 5000 THEN
                    IF (SELECT count(*) > 1000 OR sum(octet_length(key) + octet_length(value)) > 65536 FROM jsonb_each_text(headers)) THEN
                        RETURN %1$s.{name}_enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9);
                    END IF;
                END IF;
                SELECT secret, slot INTO its_secret, its_slot FROM %1$s.{name}_signer, pg_get_replication_slots()
                WHERE slot_name = slot AND confirmed_flush_lsn IS NOT NULL AND wal_status <> 'lost'
                  AND datoid = (SELECT oid FROM pg_database WHERE datname = current_database());
                IF NOT FOUND THEN
                    its_secret := (SELECT secret FROM %1$s.{name}_signer);
                    its_slot := %1$s.{name}_begin_emitting(its_secret);
                END IF;
                IF lock_key THEN
                    PERFORM pg_advisory_xact_lock(hashtextextended('{name}:' || coalesce(order_key, message_key), 0));
                END IF;
                event_id := coalesce(event_id, (lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
                                                || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid);
                message := uuid_send(event_id) || convert_to(array_to_json(ARRAY[topic, message_key, order_key, event_type, headers::text])::text, 'UTF8')
                           || coalesce(decode('00', 'hex') || payload, '');
                RETURN CASE WHEN pg_logical_emit_message(
                    true, its_slot, substr(sha256(its_secret || xidsend(pg_current_xact_id()::xid) || message), 1, 16) || message) IS NOT NULL
                    THEN event_id END;
            END $body$),
        ('text', $body$ BEGIN RETURN %1$s.{name}_emit($1, convert_to($2, 'UTF8'), $3, $4, $5, $6, $7, $8, $9); END $body$),
        ('json', $body$
            BEGIN
                IF NOT EXISTS (SELECT FROM jsonb_object_keys(headers) name WHERE lower(name) = 'content-type') THEN
                    headers := coalesce(headers, '{}') || '{"content-type": "application/json"}';
                END IF;
                RETURN %1$s.{name}_emit($1, convert_to($2::text, 'UTF8'), $3, $4, $5, headers, $7, $8, $9);
            END $body$),
        ('jsonb', $body$ BEGIN RETURN %1$s.{name}_emit($1, $2::json, $3, $4, $5, $6, $7, $8, $9); END $body$)
    LOOP
        EXECUTE format($function$
            CREATE OR REPLACE FUNCTION {table_emit}(
                topic text, payload %s, message_key text = NULL, order_key text = NULL, event_type text = NULL,
                headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
            ) RETURNS uuid LANGUAGE plpgsql AS %L
        $function$, payload_type, format(body, home));
    END LOOP;
    EXECUTE format('ALTER FUNCTION {table_begin_emitting} SET search_path = %s, pg_temp', home);
END $$;

-- A trigger keeps the time, so that it is right whichever release raises the version.
ALTER TABLE {table_inbox_versions} ADD COLUMN IF NOT EXISTS raised_at timestamptz NOT NULL DEFAULT now();
CREATE OR REPLACE FUNCTION {table_version_raised}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.raised_at := now(); RETURN NEW; END $$;
CREATE OR REPLACE TRIGGER version_raised BEFORE UPDATE ON {table_inbox_versions}
FOR EACH ROW WHEN (NEW.version IS DISTINCT FROM OLD.version) EXECUTE FUNCTION {table_version_raised}();

-- The archive has no primary key. Without a replica identity, its rows cannot be deleted in a database
-- that has a publication FOR ALL TABLES.
CREATE OR REPLACE FUNCTION {table_extend_archive}() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET timezone = 'UTC' SET datestyle = 'ISO' AS $$
DECLARE
    day date;
    part text;
BEGIN
    PERFORM pg_advisory_xact_lock('{table_archive}'::regclass::oid::bigint);
    FOR day IN SELECT current_date + n FROM generate_series(0, 3) n LOOP
        part := '{name}_archive_' || to_char(day, 'YYYYMMDD');
        CONTINUE WHEN to_regclass(part) IS NOT NULL;
        -- Attaching takes a weaker lock than creating a partition does.
        EXECUTE format('CREATE TABLE %I (LIKE {table_archive})', part);
        EXECUTE format('ALTER TABLE %I REPLICA IDENTITY FULL', part);
        EXECUTE format('ALTER TABLE {table_archive} ATTACH PARTITION %I FOR VALUES FROM (%L) TO (%L)',
                       part, day, day + 1);
    END LOOP;
END $$;

DO $$
DECLARE
    part regclass;
BEGIN
    FOR part IN SELECT relid FROM pg_partition_tree('{table_archive}') LOOP
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', part);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION {table_enqueue}(
    topic text, payload bytea, message_key text = NULL, order_key text = NULL, event_type text = NULL,
    headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    -- Made here, because RETURNING would need the right to SELECT.
    new_id uuid := coalesce(event_id, (
        lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
        || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid);
BEGIN
    IF topic = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the topic is empty';
    ELSIF greatest(octet_length(topic), octet_length(message_key), octet_length(order_key),
                   octet_length(event_type)) > 255 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'a topic, key or event type is over the limit of 255 bytes; shorten or hash it';
    ELSIF octet_length(payload) > 10485760 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'the payload is over the limit of 10 MiB; store it elsewhere and send a reference';
    ELSIF headers IS NOT NULL THEN
        IF (headers @? 'strict $.* ? (@.type() != "string")') IS NOT FALSE THEN
            RAISE invalid_parameter_value USING MESSAGE = 'headers is not a JSON object of strings; quote every value';
        ELSIF (SELECT count(*) > 1000 OR sum(octet_length(key) + octet_length(value)) > 65536
               FROM jsonb_each_text(headers)) THEN
            RAISE program_limit_exceeded USING
                MESSAGE = 'the headers are over the limit of 65536 bytes or 1000 entries; move the data to the payload';
        END IF;
    END IF;
    IF lock_key AND deliver_at IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtextextended('{name}:' || coalesce(order_key, message_key), 0));
    END IF;
    INSERT INTO {table} (event_id, topic, payload, message_key, order_key, event_type, headers, deliver_at)
    VALUES (new_id, topic, payload, message_key, order_key, event_type, headers, deliver_at);
    RETURN new_id;
END $$;

-- The functions find our tables whatever their caller's search path.
DO $$
DECLARE
    ours record;
BEGIN
    FOR ours IN
        SELECT p.oid::regprocedure AS function, p.pronamespace::regnamespace AS schema
        FROM pg_proc p JOIN pg_class c ON c.relnamespace = p.pronamespace
        WHERE c.oid = '{table}'::regclass AND p.proname IN ('{name}_enqueue', '{name}_extend_archive', '{name}_begin_work')
    LOOP
        EXECUTE format('ALTER ROUTINE %s SET search_path = %s, pg_temp', ours.function, ours.schema);
    END LOOP;
END $$;

UPDATE {table_schema} SET version = 2, usable_from = coalesce(usable_from, 1);
