INSERT INTO outbox_consumers VALUES ('c');
INSERT INTO outbox_received (consumer, event_id, bytes, shard, topic, message_key, order_key, state, held_key, due_topic, due_at, last_error, version) VALUES
    ('c', 'fresh', 0, 0, CAST('t' AS BLOB), CAST('a' AS BLOB), CAST('a' AS BLOB), 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'seen', 0, 0, CAST('t' AS BLOB), CAST('s' AS BLOB), CAST('s' AS BLOB), 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'failing', 0, 0, CAST('t' AS BLOB), CAST('b' AS BLOB), CAST('b' AS BLOB), 1, CAST('b' AS BLOB), CAST('t' AS BLOB), '2020-01-01 00:00:00', 'no', 1),
    ('c', 'behind-failing', 0, 0, CAST('t' AS BLOB), CAST('b' AS BLOB), CAST('b' AS BLOB), 1, CAST('b' AS BLOB), CAST('t' AS BLOB), NULL, NULL, 0),
    ('c', 'dead', 0, 0, CAST('t' AS BLOB), CAST('d' AS BLOB), CAST('d' AS BLOB), 2, CAST('d' AS BLOB), NULL, NULL, 'no', 1),
    ('c', 'behind-dead', 0, 0, CAST('t' AS BLOB), CAST('d' AS BLOB), CAST('d' AS BLOB), 0, NULL, NULL, NULL, NULL, 0);
INSERT INTO outbox_audit (consumer, id, part, actor, via, action, target, changed) VALUES ('c', '01900000-0000-7000-8000-000000000000', 0, 'ops', 'command', 'retry', 'all', 3);
