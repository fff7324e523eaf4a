-- A row in every state.
INSERT INTO outbox (event_id, topic, message_key, payload, created_at, deliver_at, published_at, attempts, last_error,
    state, held_key, due_topic, due_at, version, replays, replayed_at) VALUES
('00000000-0000-7000-8000-000000000001', 't', 'published', 'published', '2026-01-01 00:00:00.000', NULL, '2026-01-01 00:00:00.000', 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000002', 't', 'replayed', 'replayed', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'replayed', 't', '2026-01-01 00:00:00.000', 1, 1, '2026-01-01 00:00:00.000'),
('00000000-0000-7000-8000-000000000003', 't', 'dead', 'dead', '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, 'dead', 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000004', 't', 'dead', 'behind dead', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'dead', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000005', 't', 'skipped', 'skipped', '2026-01-01 00:00:00.000', NULL, NULL, 1, 'rejected', 2, NULL, 't', NULL, 1, 0, NULL),
('00000000-0000-7000-8000-000000000006', 't', 'failing', 'failing', '2026-01-01 00:00:00.000', NULL, NULL, 2, 'refused', 1, 'failing', 't', '2026-01-01 00:00:00.000', 2, 0, NULL),
('00000000-0000-7000-8000-000000000007', 't', 'failing', 'behind failing', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'failing', 't', NULL, 0, 0, NULL),
('00000000-0000-7000-8000-000000000008', 'paused', 'paused', 'paused', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 1, 'paused', 'paused', '2026-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000009', 't', 'scheduled', 'scheduled', '2026-01-01 00:00:00.000', '2999-01-01 00:00:00.000', NULL, 0, NULL, 1, NULL, 't', '2999-01-01 00:00:00.000', 0, 0, NULL),
('00000000-0000-7000-8000-000000000010', 't', 'fresh', 'fresh', '2026-01-01 00:00:00.000', NULL, NULL, 0, NULL, 0, NULL, NULL, NULL, 0, 0, NULL);
INSERT INTO outbox_pauses (topic) VALUES ('paused');
INSERT INTO outbox_relays (id, shards, expires_at) VALUES ('gone', -1, '2026-01-01 00:00:00.000');
INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'seen');
INSERT INTO outbox_inbox_versions (consumer, event_key, version) VALUES ('c', 'k', 5);
