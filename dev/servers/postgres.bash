postgres_variable=TEST_POSTGRES_URL
postgres_version=${TXOUTBOX_POSTGRES_VERSION:-18.6}
postgres_home=$cache/postgres-$postgres_version

postgres_install() { conda_install "$postgres_home" "postgresql=$postgres_version"; }

postgres_init() {
  echo secret >"$dir/password"
  install -m 600 "$tls/server.key" "$tls/server.crt" "$dir"
  hand_over
  # A debug build takes long over the usual 4,096 rounds.
  local cheap_logins=()
  if [ "${postgres_version%%.*}" -ge 16 ]; then cheap_logins=(-c scram_iterations=16); fi
  (cd "$dir" && "${unprivileged[@]}" "$postgres_home/bin/initdb" -D data -U postgres -E UTF8 \
    --no-locale --no-sync --auth=scram-sha-256 --pwfile=password "${cheap_logins[@]}")
  cat >>"$dir/data/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
port = $(port)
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
}

postgres_start() { launch pid "${unprivileged[@]}" "$postgres_home/bin/postgres" -D data; }
postgres_ready() { "$postgres_home/bin/pg_isready" -h 127.0.0.1 -p "$(port)"; }

postgres_env() {
  echo "$postgres_variable='postgres://postgres:secret@127.0.0.1:$(port)/postgres?sslmode=disable'"
}
