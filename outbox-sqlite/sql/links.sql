-- The relay's tails and links.

-- name: tails
SELECT key_hash, link FROM {table_tails} WHERE key_hash IN {key_hash:ints};

-- name: links
SELECT links FROM {table_links} WHERE id_group IN {id_group:ints};

-- name: write_links
INSERT INTO {table_tails} (key_hash, place, moved_at, period, link)
VALUES {each key_hash ,}({key_hash:int}, {place:int}, {now:int}, {period:int}, {link:text}){end}
ON CONFLICT DO UPDATE SET place = excluded.place, moved_at = excluded.moved_at, period = excluded.period, link = excluded.link
WHERE place <= excluded.place
{if id_group}; INSERT OR IGNORE INTO {table_links} (id_group, written_at, links) VALUES {each id_group ,}({id_group:int}, {now:int}, {links:text}){end}{end};

-- name: delete_tails
DELETE FROM {table_tails}
WHERE key_hash IN (SELECT key_hash FROM {table_tails} WHERE period <= {period:int} AND moved_at <= {cutoff:int} LIMIT {limit:int});

-- name: delete_links
DELETE FROM {table_links} WHERE rowid IN (SELECT rowid FROM {table_links} WHERE written_at <= {cutoff:int} LIMIT {limit:int});
