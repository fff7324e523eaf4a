# In a cluster, node 1 starts as the source and 2 as its semi-synchronous replica.
mysql_variable=TEST_MYSQL_URL
mysql_version=${TXOUTBOX_MYSQL_VERSION:-9.6.0}
mysql_home=$cache/mysql-$mysql_version

mysql_install() { conda_install "$mysql_home" "mysql-server=$mysql_version"; }

# A server that starts deletes the temporary tables that it finds, so each has its own --tmpdir.
mysql_init() {
  "$mysql_home/bin/mysqld" --no-defaults --initialize-insecure --user="$(id -un)" --datadir="$dir/data" \
    --tmpdir="$dir" && if [ "$node" = 2 ]; then mysql_follows 1; fi
}

mysql_start() {
  local options=(--innodb-buffer-pool-size=1G --loose-innodb-redo-log-capacity=1G)
  if [ -n "$node" ]; then
    # The source waits a day for its replica. After the usual 10 s it would go on without one.
    # Each start has a new id, because a replica skips what was written under its own.
    options=(--server-id=$((EPOCHSECONDS % 1000000000 * 2 + node)) --gtid-mode=ON --enforce-gtid-consistency --relay-log=relay
      "--plugin-load-add=semisync_source.so;semisync_replica.so" --rpl-semi-sync-replica-enabled
      --rpl-semi-sync-source-timeout=86400000 --rpl-semi-sync-source-enabled)
  fi
  if [ -e "$dir/follow.sql" ]; then options+=(--init-file="$dir/follow.sql" --read-only --skip-rpl-semi-sync-source-enabled); fi
  launch pid "$mysql_home/bin/mysqld" --no-defaults --user="$(id -un)" --datadir="$dir/data" --tmpdir="$dir" \
    --bind-address=127.0.0.1 --port="$(port)" --socket="$dir/socket" --mysqlx=OFF --max-connections=500 "${options[@]}"
}

mysql_follows() {
  echo "STOP REPLICA;
CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = $(port_of "$1"), SOURCE_USER = 'root',
  SOURCE_AUTO_POSITION = 1, SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 86400, GET_SOURCE_PUBLIC_KEY = 1;
START REPLICA;" >"$dir/follow.sql"
}

# A source that has failed may have commits that its replica lacks, so it starts empty and replays the log.
mysql_control() {
  [ "$1" = follow ] || fail "mysql knows only: follow NODE"
  stop "mysql-$node"
  rm -rf "$dir/data" "$instance/mysql-${2:?which node?}/follow.sql"
  mysql_init >>"$dir/log" 2>&1
  mysql_follows "$2"
  mysql_start
  await "mysql-$node"
}

# The server speaks first, and only once it takes clients.
mysql_ready() { (read -r -t 2 -n 1 <"/dev/tcp/127.0.0.1/$(port)"); }
mysql_env() { echo "$mysql_variable=mysql://root@127.0.0.1:$(port)/mysql"; }
