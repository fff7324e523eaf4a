-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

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
        WHERE c.oid = '{table}'::regclass AND p.proname IN ('{name}_enqueue', '{name}_extend_archive')
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %s, pg_temp', ours.function, ours.schema);
    END LOOP;
END $$;

UPDATE {table_schema} SET version = 2, usable_from = 1;
