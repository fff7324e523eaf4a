-- txoutbox schema version 1.

CREATE TABLE IF NOT EXISTS "outbox_schema" (
    one         boolean PRIMARY KEY DEFAULT true CHECK (one),
    version     integer NOT NULL,
    shard_count integer NOT NULL,
    -- A migration that older releases can work with names the oldest such version here.
    usable_from integer
);

CREATE TABLE IF NOT EXISTS "outbox" (
    -- A cached sequence would hand out ids out of order.
    id           bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) PRIMARY KEY,
    -- Version 7, so that its index grows at one end.
    event_id     uuid NOT NULL UNIQUE DEFAULT (
                     lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
                     || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempts     integer NOT NULL DEFAULT 0,
    version      integer NOT NULL DEFAULT 0,  -- private
    replays      integer NOT NULL DEFAULT 0,  -- private
    state        smallint NOT NULL DEFAULT 0, -- private
    topic        text COLLATE "C" NOT NULL,
    message_key  text COLLATE "C",
    order_key    text COLLATE "C",
    event_type   text,
    deliver_at   timestamptz,
    published_at timestamptz,
    held_key     text COLLATE "C",            -- private
    due_topic    text COLLATE "C",            -- private
    due_at       timestamptz,                 -- private
    replayed_at  timestamptz,                 -- private
    last_error   text,
    headers      jsonb,
    payload      bytea
) WITH (
    -- Every row is updated or deleted once, so vacuum by count, not by share of the table.
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 10000
);
CREATE INDEX IF NOT EXISTS outbox_unpublished ON "outbox" (state, id) WHERE published_at IS NULL;
CREATE INDEX IF NOT EXISTS outbox_published ON "outbox" (published_at) WHERE published_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS outbox_held ON "outbox" (held_key, id) WHERE held_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS outbox_due ON "outbox" (due_topic, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS "outbox_relays" (
    id         text COLLATE "C" PRIMARY KEY,
    shards     bigint NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE IF NOT EXISTS "outbox_pauses" (topic text COLLATE "C" PRIMARY KEY);

-- Has its row while a replication slot should exist, so that a lost slot is noticed.
CREATE TABLE IF NOT EXISTS "outbox_cdc" (
    one        boolean PRIMARY KEY DEFAULT true CHECK (one),
    backlog_to bigint NOT NULL
);

CREATE TABLE IF NOT EXISTS "outbox_inbox" (
    consumer     text COLLATE "C" NOT NULL,
    event_id     text COLLATE "C" NOT NULL,
    applied_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (consumer, event_id)
);
CREATE INDEX IF NOT EXISTS outbox_inbox_applied ON "outbox_inbox" (applied_at);

CREATE TABLE IF NOT EXISTS "outbox_inbox_versions" (
    consumer  text COLLATE "C" NOT NULL,
    event_key text COLLATE "C" NOT NULL,
    version   bigint,
    PRIMARY KEY (consumer, event_key)
);

CREATE TABLE IF NOT EXISTS "outbox_archive" (LIKE "outbox") PARTITION BY RANGE (published_at);
CREATE INDEX IF NOT EXISTS outbox_archive_id ON "outbox_archive" (id);
CREATE INDEX IF NOT EXISTS outbox_archive_event_id ON "outbox_archive" (event_id);

-- The next two run as their owner, so that a relay needs no right to DDL.
CREATE OR REPLACE FUNCTION "outbox_extend_archive"() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET timezone = 'UTC' SET datestyle = 'ISO' AS $$
DECLARE
    day date;
    part text;
BEGIN
    PERFORM pg_advisory_xact_lock('"outbox_archive"'::regclass::oid::bigint);
    FOR day IN SELECT current_date + n FROM generate_series(0, 3) n LOOP
        part := 'outbox_archive_' || to_char(day, 'YYYYMMDD');
        CONTINUE WHEN to_regclass(part) IS NOT NULL;
        -- Attaching takes a weaker lock than creating a partition does.
        EXECUTE format('CREATE TABLE %I (LIKE "outbox_archive")', part);
        EXECUTE format('ALTER TABLE "outbox_archive" ATTACH PARTITION %I FOR VALUES FROM (%L) TO (%L)',
                       part, day, day + 1);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION "outbox_trim_archive"(cutoff timestamptz) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET timezone = 'UTC' AS $$
DECLARE
    part regclass;
    in_part bigint;
    dropped bigint := 0;
BEGIN
    FOR part IN
        SELECT c.oid FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid
        WHERE i.inhparent = '"outbox_archive"'::regclass
          AND to_date(substring(c.relname FROM '\d{8}$'), 'YYYYMMDD') + 1 <= least(cutoff, now())
    LOOP
        EXECUTE format('SELECT count(*) FROM %s', part) INTO in_part;
        EXECUTE format('DROP TABLE %s', part);
        dropped := dropped + in_part;
    END LOOP;
    RETURN dropped;
END $$;
REVOKE ALL ON FUNCTION "outbox_extend_archive", "outbox_trim_archive" FROM PUBLIC;

CREATE OR REPLACE FUNCTION "outbox_enqueue"(
    topic text, payload bytea, message_key text = NULL, order_key text = NULL, event_type text = NULL,
    headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    -- Made here, because RETURNING would need the right to SELECT.
    new_id uuid := coalesce(event_id, (
        lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
        || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid);
BEGIN
    IF greatest(octet_length(topic), octet_length(message_key), octet_length(order_key),
                octet_length(event_type)) > 255 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'a topic, key or event type is over the limit of 255 bytes; shorten or hash it';
    ELSIF octet_length(payload) > 10485760 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'the payload is over the limit of 10 MiB; store it elsewhere and send a reference';
    ELSIF headers IS NOT NULL THEN
        IF (SELECT count(*) > 1000 OR sum(octet_length(key) + octet_length(value)) > 65536
            FROM jsonb_each_text(headers)) THEN
            RAISE program_limit_exceeded USING
                MESSAGE = 'the headers are over the limit of 65536 bytes or 1000 entries; move the data to the payload';
        END IF;
    END IF;
    IF lock_key AND deliver_at IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtextextended('outbox:' || coalesce(order_key, message_key), 0));
    END IF;
    INSERT INTO "outbox" (event_id, topic, payload, message_key, order_key, event_type, headers, deliver_at)
    VALUES (new_id, topic, payload, message_key, order_key, event_type, headers, deliver_at);
    RETURN new_id;
END $$;

-- Text that is cast to bytea has its backslashes read as escapes. These keep it as it is.
CREATE OR REPLACE FUNCTION "outbox_enqueue"(
    topic text, payload text, message_key text = NULL, order_key text = NULL, event_type text = NULL,
    headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    RETURN "outbox_enqueue"($1, convert_to($2, 'UTF8'), $3, $4, $5, $6, $7, $8, $9);
END $$;

CREATE OR REPLACE FUNCTION "outbox_enqueue"(
    topic text, payload json, message_key text = NULL, order_key text = NULL, event_type text = NULL,
    headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM jsonb_object_keys(headers) name WHERE lower(name) = 'content-type') THEN
        headers := coalesce(headers, '{}') || '{"content-type": "application/json"}';
    END IF;
    RETURN "outbox_enqueue"($1, $2::text, $3, $4, $5, headers, $7, $8, $9);
END $$;

CREATE OR REPLACE FUNCTION "outbox_enqueue"(
    topic text, payload jsonb, message_key text = NULL, order_key text = NULL, event_type text = NULL,
    headers jsonb = NULL, event_id uuid = NULL, deliver_at timestamptz = NULL, lock_key boolean = false
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    RETURN "outbox_enqueue"($1, $2::json, $3, $4, $5, $6, $7, $8, $9);
END $$;

-- The functions find our tables whatever their caller's search path.
DO $$
DECLARE
    ours record;
BEGIN
    FOR ours IN
        SELECT p.oid::regprocedure AS function, p.pronamespace::regnamespace AS schema
        FROM pg_proc p JOIN pg_class c ON c.relnamespace = p.pronamespace
        WHERE c.oid = '"outbox"'::regclass
          AND p.proname IN ('outbox_enqueue', 'outbox_extend_archive', 'outbox_trim_archive')
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %s, pg_temp', ours.function, ours.schema);
    END LOOP;
END $$;

INSERT INTO "outbox_schema" (version, shard_count) VALUES (1, 64) ON CONFLICT (one) DO UPDATE SET version = 1;

-- A row in every state.
INSERT INTO outbox (event_id, topic, message_key, payload, created_at, deliver_at, published_at, attempts, last_error,
    state, held_key, due_topic, due_at, version, replays, replayed_at) VALUES
('00000000-0000-7000-8000-000000000001', 't', 'published', 'published', '2026-01-01 00:00:00+00', NULL, '2026-01-01 00:00:00+00', 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000002', 't', 'replayed', 'replayed', '2026-01-01 00:00:00+00', NULL, NULL, 0, NULL, 1, 'replayed', 't', '2026-01-01 00:00:00+00', 1, 1, '2026-01-01 00:00:00+00'),
('00000000-0000-7000-8000-000000000003', 't', 'dead', 'dead', '2026-01-01 00:00:00+00', NULL, NULL, 1, 'rejected', 2, 'dead', 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000004', 't', 'dead', 'behind dead', '2026-01-01 00:00:00+00', NULL, NULL, 0, NULL, 1, 'dead', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000005', 't', 'skipped', 'skipped', '2026-01-01 00:00:00+00', NULL, NULL, 1, 'rejected', 2, NULL, 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000006', 't', 'failing', 'failing', '2026-01-01 00:00:00+00', NULL, NULL, 2, 'refused', 1, 'failing', 't', '2026-01-01 00:00:00+00', 2, 0, NULL),
('00000000-0000-7000-8000-000000000007', 't', 'failing', 'behind failing', '2026-01-01 00:00:00+00', NULL, NULL, 0, NULL, 1, 'failing', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000008', 'paused', 'paused', 'paused', '2026-01-01 00:00:00+00', NULL, NULL, 0, NULL, 1, 'paused', 'paused', '2026-01-01 00:00:00+00', 0, 0, NULL),
('00000000-0000-7000-8000-000000000009', 't', 'scheduled', 'scheduled', '2026-01-01 00:00:00+00', '2999-01-01 00:00:00+00', NULL, 0, NULL, 1, NULL, 't', '2999-01-01 00:00:00+00', 0, 0, NULL),
('00000000-0000-7000-8000-000000000010', 't', 'fresh', 'fresh', '2026-01-01 00:00:00+00', NULL, NULL, 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL);
CREATE TABLE outbox_archive_20260101 PARTITION OF outbox_archive FOR VALUES FROM ('2026-01-01 00:00:00+00') TO ('2026-01-02 00:00:00+00');
INSERT INTO outbox_archive (id, event_id, topic, message_key, payload, created_at, published_at, attempts, version, replays, state) VALUES
(nextval('outbox_id_seq'), '00000000-0000-7000-8000-000000000011', 't', 'archived', 'archived', '2026-01-01 00:00:00+00', '2026-01-01 00:00:00+00', 0, 0, 0, 0);
INSERT INTO outbox_pauses (topic) VALUES ('paused');
INSERT INTO outbox_relays (id, shards, expires_at) VALUES ('gone', -1, '2026-01-01 00:00:00+00');
INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'seen');
INSERT INTO outbox_inbox_versions (consumer, event_key, version) VALUES ('c', 'k', 5);
