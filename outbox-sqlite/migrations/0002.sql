-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

-- An update loads the whole row. So one that is far past the limits is made dead by its writer, which has
-- it in memory already, and never by a relay.
CREATE TRIGGER IF NOT EXISTS {schema}{name}_oversized AFTER INSERT ON "{name}"
WHEN length(NEW.payload) > 33554432 OR length(NEW.headers) > 33554432
BEGIN
    UPDATE "{name}"
    SET state = 2, attempts = 1, version = version + 1, due_topic = substr(CAST(topic AS BLOB), 1, 256),
        held_key = CASE WHEN deliver_at IS NULL THEN coalesce(substr(CAST(coalesce(order_key, message_key) AS BLOB), 1, 256),
                                                              CAST(coalesce(order_key, message_key) AS BLOB)) END,
        last_error = 'the row is far over the limit of 10485760 bytes of payload; store it elsewhere and send a reference'
    WHERE id = NEW.id AND published_at IS NULL;
END;

UPDATE {table_schema} SET version = 2, usable_from = 1;
