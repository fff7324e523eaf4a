mariadb_variable=TEST_MARIADB_URL

mariadb_install() { need mariadbd; }

mariadb_init() {
  mariadb-install-db --no-defaults --user="$(id -un)" --datadir="$dir/data" --tmpdir="$dir" \
    --auth-root-authentication-method=normal --skip-test-db
}

mariadb_start() {
  local galera=()
  if [ -n "$node" ]; then
    galera=(--wsrep-on --wsrep-provider=/usr/lib/galera/libgalera_smm.so --wsrep-cluster-address=gcomm://
      --binlog-format=row --wsrep-node-address=127.0.0.1
      "--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:$(port galera);gcache.size=1M")
  fi
  launch pid mariadbd --no-defaults --user="$(id -un)" --datadir="$dir/data" --tmpdir="$dir" \
    --bind-address=127.0.0.1 --port="$(port)" --socket="$dir/socket" \
    --max-connections=500 --innodb-buffer-pool-size=512M "${galera[@]}"
}

mariadb_ready() { mysql_ready; }
mariadb_env() { echo "$mariadb_variable=mysql://root@127.0.0.1:$(port)/mysql"; }
