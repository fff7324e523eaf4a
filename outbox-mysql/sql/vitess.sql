-- vtgate answers these itself, and they run with no setting before them, because it would keep that for the session.

-- name: misconnection
-- It cannot plan our statements. In a session that names a shard, it passes them on. A consumer's markers would not
-- follow its effects to a new shard.
SELECT {if consumer}'a consumer cannot keep its tables in Vitess; give it a database of another kind'
       {else}{if adopts}'adoption needs a trigger, and Vitess has none'
       {else}'this is Vitess, where each shard has its own outbox; give --table ''KEYSPACE:*.{name}'', or in the library connect to a database such as KEYSPACE:-80'{end}{end}
FROM DUAL WHERE @@version LIKE '%Vitess%' {if consumer}{else}{if adopts}{else}AND COALESCE(DATABASE(), '') NOT LIKE '%:%'{end}{end};

-- name: vitess_shards
-- Those that serve, as `keyspace/shard`.
SHOW VITESS_SHARDS;
