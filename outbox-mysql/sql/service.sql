-- What runs in a service's own transactions. Their values are parameters, except for the keys to lock.
--
-- Since 11.6.2, MariaDB ends a transaction with error 1020 if it locks a row that has changed since its
-- snapshot. That is no conflict for `lock_keys` or `cancel`, so they turn it off. MySQL sees a comment.

-- name: enqueue
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
VALUES {each event_id ,}({event_id:text}, {topic:text}, {message_key:text}, {order_key:text}, {event_type:text}, {headers:text}, {payload:bytes},
        {if at}TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {at:int} MICROSECOND
        {else}{if after}UTC_TIMESTAMP(6) + INTERVAL {after:int} MICROSECOND{else}NULL{end}{end}){end};

-- name: lock_keys
-- There is no advisory lock that ends with the transaction, so a row stands for the key. Keys share
-- 2^20 rows, which bounds that table.
/*M!110402 SET STATEMENT innodb_snapshot_isolation = OFF FOR */
INSERT INTO {table_key_locks} (slot)
SELECT n FROM ({each key UNION} SELECT CRC32({key:key}) % 1048576 AS n{end}) slots ORDER BY n
ON DUPLICATE KEY UPDATE slot = n;

-- name: cancel
-- A relay may be reading a message that is within 100 ms of its time.
/*M!110402 SET STATEMENT innodb_snapshot_isolation = OFF FOR */
DELETE FROM {table}
WHERE event_id = {event_id:text} AND published_at IS NULL AND deliver_at > UTC_TIMESTAMP(6) + INTERVAL 100000 MICROSECOND;

-- name: has_event
-- With INTO, it says how many rows it found.
SELECT 1 INTO @txoutbox_found FROM {table} WHERE event_id = {event_id:text} LIMIT 1;

-- name: find_to_cancel
-- A DELETE that searched would lock every row that it passed, and the gap that writers insert into.
/*M! SET STATEMENT group_concat_max_len = 1073741824 FOR */
SELECT COALESCE(JSON_ARRAYAGG(id), '[]') INTO @txoutbox_ids FROM {table} FORCE INDEX ({name}_unpublished)
WHERE published_at IS NULL AND deliver_at IS NOT NULL AND CAST(topic AS BINARY) = {topic:key} AND CAST(message_key AS BINARY) = {key:key};

-- name: cancel_key
/*M!110402 SET STATEMENT innodb_snapshot_isolation = OFF FOR */
DELETE o FROM JSON_TABLE(@txoutbox_ids, '$[*]' COLUMNS (id BIGINT PATH '$')) c STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
WHERE o.published_at IS NULL AND o.deliver_at > UTC_TIMESTAMP(6) + INTERVAL 100000 MICROSECOND;

-- name: insert_marker
INSERT INTO {table_inbox} (consumer, event_id) VALUES ({consumer:text}, {event_id:text});

-- name: ensure_version
INSERT INTO {table_inbox_versions} (consumer, event_key) VALUES ({consumer:text}, {key:text}) ON DUPLICATE KEY UPDATE version = version;
