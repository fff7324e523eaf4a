-- The relay's tails and links.

-- name: tails
SELECT key_hash, link FROM {table_tails} FORCE INDEX (PRIMARY) WHERE key_hash IN {key_hash:ints} LIMIT {count:int};

-- name: links
SELECT links FROM {table_links} FORCE INDEX (PRIMARY) WHERE id_group IN {id_group:ints} LIMIT 1000000000;

-- name: write_links
-- Each assignment sees those before it, so `place` comes last.
START TRANSACTION;
INSERT INTO {table_tails} (key_hash, place, moved_at, period, link)
VALUES {each key_hash ,}({key_hash:int}, {place:int}, {now:int}, {period:int}, {link:key}){end}
ON DUPLICATE KEY UPDATE link = IF(place <= VALUES(place), VALUES(link), link), moved_at = IF(place <= VALUES(place), {now:int}, moved_at),
                        period = IF(place <= VALUES(place), {period:int}, period), place = GREATEST(place, VALUES(place))
{if id_group}; INSERT IGNORE INTO {table_links} (id_group, written_at, links) VALUES {each id_group ,}({id_group:int}, {now:int}, {links:key}){end}{end};

-- name: delete_tails
DELETE t FROM (SELECT key_hash FROM {table_tails} FORCE INDEX ({name}_tails_period) WHERE period <= {period:int} AND moved_at <= {cutoff:int}
               LIMIT {limit:int} FOR UPDATE SKIP LOCKED) old
    STRAIGHT_JOIN {table_tails} t FORCE INDEX (PRIMARY) ON t.key_hash = old.key_hash;

-- name: delete_links
DELETE l FROM (SELECT id_group, written_at FROM {table_links} FORCE INDEX ({name}_links_written) WHERE written_at <= {cutoff:int} LIMIT {limit:int}) old
    STRAIGHT_JOIN {table_links} l FORCE INDEX (PRIMARY) ON l.id_group = old.id_group AND l.written_at = old.written_at;
