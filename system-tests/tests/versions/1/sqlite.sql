-- A row in every state.
INSERT INTO outbox (event_id, topic, message_key, payload, created_at, deliver_at, published_at, attempts, last_error,
    state, held_key, due_topic, due_at, version, replays, replayed_at) VALUES
('00000000-0000-7000-8000-000000000001', 't', 'published', CAST('published' AS BLOB), '2026-01-01 00:00:00.000', NULL, '2026-01-01 00:00:00.000', 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000002', 't', 'replayed', CAST('replayed' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('replayed' AS BLOB), CAST('t' AS BLOB), '2026-01-01 00:00:00.000', 1, 1, '2026-01-01 00:00:00.000'),
('00000000-0000-7000-8000-000000000003', 't', 'dead', CAST('dead' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, CAST('dead' AS BLOB), CAST('t' AS BLOB), NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000004', 't', 'dead', CAST('behind dead' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('dead' AS BLOB), CAST('t' AS BLOB), NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000005', 't', 'skipped', CAST('skipped' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, NULL, CAST('t' AS BLOB), NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000006', 't', 'failing', CAST('failing' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 2, 'refused', 1, CAST('failing' AS BLOB), CAST('t' AS BLOB), '2026-01-01 00:00:00.000', 2, 0, NULL),
('00000000-0000-7000-8000-000000000007', 't', 'failing', CAST('behind failing' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('failing' AS BLOB), CAST('t' AS BLOB), NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000008', 'paused', 'paused', CAST('paused' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, CAST('paused' AS BLOB), CAST('paused' AS BLOB), '2026-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000009', 't', 'scheduled', CAST('scheduled' AS BLOB), '2026-01-01 00:00:00.000', '2999-01-01 00:00:00.000', NULL, 0, NULL, 1, NULL, CAST('t' AS BLOB), '2999-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000010', 't', 'fresh', CAST('fresh' AS BLOB), '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL);
INSERT INTO outbox_pauses (topic) VALUES (CAST('paused' AS BLOB));
INSERT INTO outbox_relays (id, shards, expires_at) VALUES (CAST('gone' AS BLOB), -1, '2026-01-01 00:00:00.000');
INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'seen');
INSERT INTO outbox_inbox_versions (consumer, event_key, version) VALUES ('c', 'k', 5);
