-- What adoption runs in every database. `source` is the adopted table, whose rows are `a`. `staging` takes
-- its new rows while the waiting ones are copied, and `progress` says how far that has come.

-- name: is_waiting
({if null}{value:sql} IS NULL{else}1 = 0{end}{if values} OR lower({text:sql}) IN ({each values ,}{values:text}{end}){end})

-- name: count_adopted
SELECT count(*) AS total, count(CASE WHEN {waiting:sql} THEN 1 END) AS waiting FROM {source:sql} a;

-- name: any_with_value
SELECT 1 FROM {source:sql} a WHERE {text:sql} IS NOT NULL LIMIT 1;

-- name: placeholder_time
SELECT {text:sql} FROM {source:sql} a
WHERE substr({text:sql}, 1, 5) IN ('0000-', '0001-', '1753-', '1900-', '1969-', '1970-', '9999-', 'infin', '-infi') LIMIT 1;

-- name: insert_in_order
-- An event id that is missing or taken is replaced.
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at, version)
SELECT CASE WHEN r.event_id IS NULL OR r.occurrence > 1 OR EXISTS (SELECT 1 FROM {table} e WHERE e.event_id = r.event_id)
            THEN {new_uuid:sql} ELSE r.event_id END,
       r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload, r.deliver_at, {version:int}
FROM (SELECT q.*, row_number() OVER (PARTITION BY q.event_id ORDER BY q.seq) AS occurrence FROM ({rows:sql}) q) r
{if unless_fed}
WHERE NOT EXISTS (SELECT 1 FROM {table} f WHERE f.event_id = r.event_id AND f.topic = r.topic
                  AND (f.payload = r.payload OR f.payload IS NULL AND r.payload IS NULL))
{end}
ORDER BY r.seq;

-- name: copy_progress
SELECT max(upto) FROM {progress:sql};

-- name: end_of_batch
SELECT a.{cursor:sql} FROM {source:sql} a
WHERE {waiting:sql} AND a.{cursor:sql} {if done}> {done:int}{else}IS NOT NULL{end}
ORDER BY 1 LIMIT 1 OFFSET {limit:int};

-- name: in_batch
-- The first batch and the last are open-ended, so that no value is left out. A command that was killed
-- may have copied this batch after all.
NOT EXISTS (SELECT 1 FROM {staging:sql} s WHERE s.source_id = {source_id:sql})
AND NOT EXISTS (SELECT 1 FROM {progress:sql} {if done}WHERE upto > {done:int}{end})
{if done}AND a.{cursor:sql} > {done:int}{end}
{if upto}AND (a.{cursor:sql} <= {upto:int} OR a.{cursor:sql} IS NULL){end}

-- name: record_progress
INSERT INTO {progress:sql} SELECT {upto:int} FROM (SELECT 1 AS n) one
WHERE NOT EXISTS (SELECT 1 FROM {progress:sql} {if done}WHERE upto > {done:int}{end});

-- name: forget_progress
DELETE FROM {progress:sql};

-- name: staged
SELECT seq FROM {staging:sql} ORDER BY seq LIMIT {limit:int};

-- name: delete_staged
DELETE FROM {staging:sql} {if seq}WHERE seq IN ({each seq ,}{seq:int}{end}){end};

-- name: drop_staging
DROP TABLE IF EXISTS {staging:sql};
DROP TABLE IF EXISTS {progress:sql};

-- name: record_adoption
DELETE FROM {table_adoptions} WHERE trigger_name = {trigger:text};
INSERT INTO {table_adoptions} (trigger_name, source_schema, source_name)
VALUES ({trigger:text}, {distinguishing_schema:text}, {source_name:text});

-- name: forget_adoption
DELETE FROM {table_adoptions} WHERE trigger_name = {trigger:text};

-- name: forget_dropped
DELETE FROM {table_adoptions} WHERE source_name = {source_name:text};
