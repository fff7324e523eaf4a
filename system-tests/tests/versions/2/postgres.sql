INSERT INTO outbox_consumers VALUES ('c');
INSERT INTO outbox_received (consumer, event_id, stamp, bytes, shard, topic, message_key, order_key, state, held_key, due_topic, due_at, last_error, version) VALUES
    ('c', 'fresh', 1, 0, 0, 't', 'a', 'a', 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'seen', 2, 0, 0, 't', 's', 's', 0, NULL, NULL, NULL, NULL, 0),
    ('c', 'failing', 3, 0, 0, 't', 'b', 'b', 1, 'b', 't', '2020-01-01 00:00:00', 'no', 1),
    ('c', 'behind-failing', 4, 0, 0, 't', 'b', 'b', 1, 'b', 't', NULL, NULL, 0),
    ('c', 'dead', 5, 0, 0, 't', 'd', 'd', 2, 'd', NULL, NULL, 'no', 1),
    ('c', 'behind-dead', 6, 0, 0, 't', 'd', 'd', 0, NULL, NULL, NULL, NULL, 0);
INSERT INTO outbox_audit (consumer, id, part, actor, via, action, target, changed) VALUES ('c', '01900000-0000-7000-8000-000000000000', 0, 'ops', 'command', 'retry', 'all', 3);
