-- What runs in a service's own transactions. Their values are parameters.

-- name: enqueue
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
VALUES {each event_id ,}({event_id:text}, {topic:text}, {message_key:text}, {order_key:text}, {event_type:text}, {headers:text}, {payload:bytes},
        {if at}strftime('%Y-%m-%d %H:%M:%f', {at:int} / 1e6, 'unixepoch')
        {else}{if after}strftime('%Y-%m-%d %H:%M:%f', julianday('now') + {after:int} / 86400e6){else}NULL{end}{end}){end};

-- name: lock_keys
-- Nothing: writers take turns anyway.

-- name: cancel
-- A relay may be reading a message that is within 100 ms of its time.
DELETE FROM {table} AS o
WHERE event_id = {event_id:text} AND published_at IS NULL
  AND strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') > strftime('%Y-%m-%d %H:%M:%f', 'now', '+0.1 seconds');

-- name: has_event
-- Only a write says how many rows it matched.
UPDATE {table} SET version = version WHERE event_id = {event_id:text};

-- name: find_to_cancel

-- name: cancel_key
DELETE FROM {table} AS o
WHERE CAST(topic AS TEXT) = {topic:text} AND CAST(message_key AS TEXT) = {key:text} AND published_at IS NULL
  AND strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') > strftime('%Y-%m-%d %H:%M:%f', 'now', '+0.1 seconds');

-- name: insert_marker
INSERT INTO {table_inbox} (consumer, event_id) VALUES ({consumer:text}, {event_id:text});

-- name: ensure_version
INSERT INTO {table_inbox_versions} (consumer, event_key) VALUES ({consumer:text}, {key:text}) ON CONFLICT DO NOTHING;
