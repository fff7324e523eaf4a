-- Adoption. First come the expressions around one `value`, for which each kind of column is a flag. No value
-- may make one fail, because they run in the old table's writers.

-- name: json_member
CASE WHEN NOT JSON_VALID(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4)) THEN NULL
     WHEN JSON_TYPE(JSON_EXTRACT(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4), {json_path:text})) <> 'NULL'
     THEN JSON_UNQUOTE(JSON_EXTRACT(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4), {json_path:text})) END

-- name: lacks_member
CASE WHEN {value:sql} IS NULL THEN FALSE WHEN NOT JSON_VALID(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4)) THEN TRUE
     ELSE NOT JSON_CONTAINS_PATH(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4), 'one', {json_path:text}) END

-- name: unless_unreadable
IF({condition:sql}, {reason:text} COLLATE utf8mb4_bin, CAST({headers:sql} AS CHAR CHARACTER SET utf8mb4))

-- name: as_text
-- `+ 0` turns a BIT into a number, whose text is a digit and not a byte.
-- Bytes that are not UTF-8 would fail the insert, so binary columns become hex.
(LEFT(CAST({if uuid_bytes}INSERT(INSERT(INSERT(INSERT(LOWER(HEX({value:sql})), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')
{else}{if binary}HEX({value:sql}){else}{value:sql}{if boolean} + 0{end}{end}{end} AS CHAR CHARACTER SET utf8mb4), 4000) COLLATE utf8mb4_bin)

-- name: as_bytes
{if binary}{value:sql}{else}{if uuid_bytes}{value:sql}{else}CAST(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4) AS BINARY){end}{end}

-- name: as_key_bytes
{if binary}{value:sql}{else}{if uuid_bytes}{value:sql}{else}CAST(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4) AS BINARY){end}{end}

-- name: as_uuid
CASE WHEN CHAR_LENGTH({value:sql}) = 36 AND {value:sql} REGEXP '^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$'
     THEN CONVERT(LOWER({value:sql}) USING ascii) END

-- name: as_headers
-- Text that is no JSON is kept as a JSON string, which makes the row dead.
IF(JSON_VALID({value:sql}), CAST({value:sql} AS CHAR CHARACTER SET utf8mb4),
   CAST(JSON_QUOTE(NULLIF(LEFT(CAST({value:sql} AS CHAR CHARACTER SET utf8mb4), 100000), '')) AS CHAR CHARACTER SET utf8mb4))

-- name: as_topic
COALESCE({if prefix}CONCAT({prefix:text}, {value:sql}){else}{value:sql}{end}, '')

-- name: as_future_time
{if time}IF(UNIX_TIMESTAMP({value:sql}) > UNIX_TIMESTAMP(NOW(6)),
            TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL UNIX_TIMESTAMP({value:sql}) SECOND, NULL)
{else}IF({value:sql} > UTC_TIMESTAMP(6), {value:sql}, NULL){end}

-- name: one_header
JSON_OBJECT({header:text}, COALESCE({value:sql}, ''))

-- name: new_uuid
CONVERT(UUID() USING ascii)

-- name: waiting_rows
SELECT ROW_NUMBER() OVER (ORDER BY {if counter}a.{counter:sql}{else}{if created_at}a.{created_at:sql}, {end}a.{id:sql}{end}) AS seq,
       {event_id:sql} AS event_id, {topic:sql} AS topic, {message_key:sql} AS message_key, {order_key:sql} AS order_key,
       {event_type:sql} AS event_type, {headers:sql} AS headers, {payload:sql} AS payload, {deliver_at:sql} AS deliver_at
FROM {source:sql} a WHERE {waiting:sql} AND {condition:sql}

-- name: staged_rows
SELECT {staging:sql}.*{if timed}{else}, NULL AS deliver_at{end} FROM {staging:sql} {if seq}WHERE seq IN {seq:ints}{end}

-- name: distinguishing_schema
-- Nothing for the outbox's own database, which may be restored under another name.
SELECT COALESCE(NULLIF({if source_schema}{source_schema:key}{else}CAST(DATABASE() AS BINARY){end},
                       {if in_schema}{in_schema:key}{else}CAST(DATABASE() AS BINARY){end}), X'');

-- name: unfed_children
SELECT '' FROM DUAL WHERE FALSE;

-- name: schema_for_trigger
-- A trigger looks for tables in its own database.
SELECT DATABASE() FROM DUAL WHERE CAST(DATABASE() AS BINARY) <> {source_schema:key};

-- name: row_cursor
-- MariaDB locks the outbox's counter for the whole of an `INSERT … SELECT`.
SELECT {integer_id:text} FROM DUAL WHERE {integer_id:text} IS NOT NULL;

-- name: prepare_adoption
CREATE TABLE IF NOT EXISTS {table_adoptions} (
    trigger_name VARCHAR(64) NOT NULL PRIMARY KEY, source_schema VARCHAR(64) NOT NULL, source_name VARCHAR(64) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- name: create_staging
CREATE TABLE IF NOT EXISTS {staging:sql} (
    seq BIGINT AUTO_INCREMENT PRIMARY KEY, source_id VARBINARY(3072), event_id CHAR(36) CHARACTER SET ascii, topic TEXT, message_key TEXT,
    order_key TEXT, event_type TEXT, headers JSON, payload LONGBLOB, deliver_at DATETIME(6), KEY (source_id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
CREATE TABLE IF NOT EXISTS {progress:sql} (upto BIGINT PRIMARY KEY) ENGINE = InnoDB;

-- name: trigger_body
-- JSON that is nested too deeply is error 3157 even to JSON_VALID, so whatever may read JSON runs under a
-- handler. A repeated event id has one too, because looking for it first would lock a gap.
BEGIN
DECLARE v_event_id CHAR(36) CHARACTER SET ascii;
DECLARE v_topic, v_key, v_order_key, v_type, v_headers LONGTEXT CHARACTER SET utf8mb4;
DECLARE v_payload LONGBLOB;
IF {waiting:sql} THEN
BEGIN
    DECLARE EXIT HANDLER FOR 3157 BEGIN END;
    SET v_event_id = {event_id:sql};
END;
BEGIN
    DECLARE CONTINUE HANDLER FOR 3157 SET v_headers = '"unreadable: its JSON is nested too deeply"';
    SET v_headers = {headers:sql};
    SET v_topic = {topic:sql};
    SET v_key = {message_key:sql};
    SET v_order_key = {order_key:sql};
    SET v_type = {event_type:sql};
    SET v_payload = {payload:sql};
END;
{if stages}
INSERT INTO {staging:sql} (source_id, event_id, topic, message_key, order_key, event_type, headers, payload{if timed}, deliver_at{end})
VALUES ({source_id:sql}, v_event_id, COALESCE(v_topic, ''), v_key, v_order_key, v_type, v_headers, v_payload{if timed}, {deliver_at:sql}{end});
{else}
BEGIN
    DECLARE CONTINUE HANDLER FOR 1062
        INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
        VALUES ({new_uuid:sql}, COALESCE(v_topic, ''), v_key, v_order_key, v_type, v_headers, v_payload, {deliver_at:sql});
    INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
    VALUES (COALESCE(v_event_id, {new_uuid:sql}), COALESCE(v_topic, ''), v_key, v_order_key, v_type, v_headers, v_payload, {deliver_at:sql});
END;
{end}
END IF;
END

-- name: create_trigger
CREATE TRIGGER {beside_source:sql} AFTER INSERT ON {source:sql} FOR EACH ROW {body:sql};

-- name: drop_trigger
DROP TRIGGER IF EXISTS {beside_source:sql};

-- name: has_trigger
SELECT 1 FROM information_schema.triggers
WHERE trigger_schema = {if source_schema}{source_schema:text}{else}DATABASE(){end} AND trigger_name = {trigger:text}
  AND event_object_table = {source_name:text};

-- name: lock_source
-- Without autocommit, the writes up to the next DDL are atomic. If one fails, the connection is closed,
-- which undoes the settings and the locks.
SET @txoutbox_wait = @@lock_wait_timeout, @txoutbox_commit = @@autocommit, lock_wait_timeout = 1, autocommit = 0;
LOCK TABLES {if is_named_a}{else}{source:sql} WRITE, {end}{source:sql} a WRITE, {table} WRITE, {table} e WRITE, {table} f WRITE{if uses_staging}, {staging:sql} WRITE{end};

-- name: unlock_source
COMMIT;
UNLOCK TABLES;
SET lock_wait_timeout = @txoutbox_wait, autocommit = @txoutbox_commit, @txoutbox_wait = NULL, @txoutbox_commit = NULL;

-- name: take_turns
-- The server may still be running the last script of a command that was killed.
START TRANSACTION;
UPDATE {table_schema} SET version = version;
{each statement ;}{statement:sql}{end};
COMMIT;

-- name: for_client
DELIMITER //{each statement //}
{statement:sql}{end} //
DELIMITER ;
