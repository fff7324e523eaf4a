# In a cluster, node 1 starts as the primary, 2 as its synchronous standby and 3 as an asynchronous one.
postgres_variable=TEST_POSTGRES_URL
postgres_version=${TXOUTBOX_POSTGRES_VERSION:-18.6}
postgres_home=$cache/postgres-$postgres_version

postgres_install() { conda_install "$postgres_home" "postgresql=$postgres_version"; }

postgres_init() {
  echo secret >"$dir/password"
  install -m 600 "$tls/server.key" "$tls/server.crt" "$dir"
  hand_over
  if [ "${node:-1}" -gt 1 ]; then
    (await postgres-1) && postgres_copy 1
    return
  fi
  # A debug build takes long over the usual 4,096 rounds.
  local cheap_logins=()
  if [ "${postgres_version%%.*}" -ge 16 ]; then cheap_logins=(-c scram_iterations=16); fi
  (cd "$dir" && "${unprivileged[@]}" "$postgres_home/bin/initdb" -D data -U postgres -E UTF8 \
    --no-locale --no-sync --auth=scram-sha-256 --pwfile=password "${cheap_logins[@]}")
  cat >>"$dir/data/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
ssl = on
ssl_cert_file = '$dir/server.crt'
ssl_key_file = '$dir/server.key'
max_connections = 300
shared_buffers = 1GB
max_wal_size = 8GB
wal_level = logical
max_replication_slots = 40
max_wal_senders = 40
max_prepared_transactions = 10
CONF
  if [ -z "$node" ]; then return; fi
  cat >>"$dir/data/postgresql.conf" <<CONF
shared_buffers = 64MB
synchronous_standby_names = 'node2'
synchronized_standby_slots = 'node2,node3'
sync_replication_slots = on
hot_standby_feedback = on
wal_retrieve_retry_interval = 200ms
CONF
}

# postgres_copy NODE: becomes a new standby of that node, with a physical slot of its own name.
postgres_copy() {
  local primary
  primary="host=127.0.0.1 port=$(port_of "$1") user=postgres password=secret dbname=postgres sslmode=disable"
  rm -rf "$dir/data"
  "$postgres_home/bin/psql" -qX "$primary" -c "SELECT pg_create_physical_replication_slot('node$node', true)
    WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = 'node$node')" &&
    (cd "$dir" && "${unprivileged[@]}" "$postgres_home/bin/pg_basebackup" -D data --checkpoint=fast --no-sync \
      --write-recovery-conf --slot="node$node" -d "$primary application_name=node$node")
}

postgres_control() {
  [ "$1" = follow ] || fail "postgres knows only: follow NODE"
  stop "postgres-$node"
  postgres_copy "${2:?which node?}" >>"$dir/log"
  postgres_start
  await "postgres-$node"
}

postgres_start() { launch pid "${unprivileged[@]}" "$postgres_home/bin/postgres" -D data -p "$(port)"; }
postgres_ready() { "$postgres_home/bin/pg_isready" -h 127.0.0.1 -p "$(port)"; }

postgres_env() {
  echo "$postgres_variable='postgres://postgres:secret@127.0.0.1:$(port)/postgres?sslmode=disable'"
}
