-- The relay's tails and links. `read.sql` explains the shapes.

-- name: tails
SELECT key_hash, link FROM {table_tails} WHERE key_hash = ANY((SELECT {key_hash:ints})::bigint[]);

-- name: links
SELECT links FROM {table_links} WHERE id_group = ANY((SELECT {id_group:ints})::bigint[]);

-- name: write_links
INSERT INTO {table_tails} AS t (key_hash, place, moved_at, period, link)
SELECT unnest({key_hash:ints}), unnest({place:ints}), {now:int}, {period:int}, unnest({link:texts})
ON CONFLICT (key_hash) DO UPDATE SET place = excluded.place, moved_at = excluded.moved_at, period = excluded.period, link = excluded.link
WHERE t.place <= excluded.place;
{if id_group}INSERT INTO {table_links} (id_group, written_at, links) SELECT unnest({id_group:ints}), {now:int}, unnest({links:texts})
ON CONFLICT DO NOTHING{end};

-- name: delete_tails
DELETE FROM {table_tails}
WHERE key_hash = ANY(ARRAY(SELECT key_hash FROM {table_tails} WHERE period <= {period:int} AND moved_at <= {cutoff:int}
                           ORDER BY period LIMIT {limit:int} FOR UPDATE SKIP LOCKED));

-- name: delete_links
DELETE FROM {table_links}
WHERE ctid = ANY(ARRAY(SELECT ctid FROM {table_links} WHERE written_at <= {cutoff:int} ORDER BY written_at LIMIT {limit:int}));
