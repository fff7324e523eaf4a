mysql_variable=TEST_MYSQL_URL
mysql_version=${TXOUTBOX_MYSQL_VERSION:-9.6.0}
mysql_home=$cache/mysql-$mysql_version

mysql_install() { conda_install "$mysql_home" "mysql-server=$mysql_version"; }

# A server that starts deletes the temporary tables that it finds, so each has its own --tmpdir.
mysql_init() {
  "$mysql_home/bin/mysqld" --no-defaults --initialize-insecure --user="$(id -un)" --datadir="$dir/data" \
    --tmpdir="$dir"
}

mysql_start() {
  launch pid "$mysql_home/bin/mysqld" --no-defaults --user="$(id -un)" --datadir="$dir/data" --tmpdir="$dir" \
    --bind-address=127.0.0.1 --port="$(port)" --socket="$dir/socket" --mysqlx=OFF \
    --max-connections=500 --innodb-buffer-pool-size=1G --loose-innodb-redo-log-capacity=1G
}

# The server speaks first, and only once it takes clients.
mysql_ready() { (read -r -t 2 -n 1 <"/dev/tcp/127.0.0.1/$(port)"); }
mysql_env() { echo "$mysql_variable=mysql://root@127.0.0.1:$(port)/mysql"; }
