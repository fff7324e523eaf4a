# etcd, vtctld, vtgate, and a mysqld with its vttablet for each shard. The keyspace `shop` has the shards -80
# and 80-. `counters` has one, for sequences. As in Vitess's advice, a transaction may not span shards.
vitess_variable=TEST_VITESS_URL
vitess_version=0.24.4
vitess_home=$cache/vitess-v$vitess_version
vitess_mysql=$cache/mysql-8.4.2
vitess_etcd=$cache/etcd-3.4.16

vitess_install() {
  conda_install "$vitess_mysql" "mysql-server=${vitess_mysql##*-}"
  conda_install "$vitess_etcd" "etcd=${vitess_etcd##*-}"
  if [ -e "$vitess_home/users.sql" ]; then return; fi
  need go
  mkdir -p "$vitess_home"
  (
    cd "$vitess_home" || exit
    # `go install` refuses a module that has `replace` lines, so one of ours requires it.
    rm -f go.mod
    go mod init vitess
    go get "vitess.io/vitess@v$vitess_version"
    go build -mod=mod -ldflags='-s -w' -gcflags=all=-dwarf=false -o bin/ vitess.io/vitess/go/cmd/{vtctld,vtctldclient,vtgate,vttablet}
    install -m 644 "$(go env GOMODCACHE)/vitess.io/vitess@v$vitess_version/config/init_db.sql" users.sql
  )
}

# Every shard starts from a copy of this data.
vitess_init() {
  echo "counters 0
shop -80
shop 80-" >"$dir/shards"
  hand_over
  "${unprivileged[@]}" "$vitess_mysql/bin/mysqld" --no-defaults --initialize-insecure --datadir="$dir/empty" --tmpdir="$dir" \
    --innodb-redo-log-capacity=32M --init-file="$vitess_home/users.sql" && rm "$dir/empty/auto.cnf"
}

# vitess_launch PID_FILE PROGRAM ARGUMENT...
vitess_launch() {
  launch "$1" "${unprivileged[@]}" env VTDATAROOT="$dir" "$vitess_home/bin/$2" --topo-implementation etcd2 --topo-global-root /global \
    --topo-global-server-address "127.0.0.1:$(port etcd)" --bind-address 127.0.0.1 --port "$(port "$1-web")" \
    --grpc-bind-address 127.0.0.1 --grpc-port "$(port "$1-grpc")" --log-format text "${@:3}"
}

vitess_ask() { "$vitess_home/bin/vtctldclient" --server "127.0.0.1:$(port vtctld.pid-grpc)" "$@"; }

vitess_until() {
  local deadline=$((SECONDS + 180))
  until "$@" >>"$dir/log" 2>&1; do
    [ $SECONDS -le $deadline ] || fail "vitess did not start: $(tail -n 20 "$dir/log")"
    sleep 0.2
  done
}

# vitess_shard NUMBER KEYSPACE SHARD
vitess_shard() {
  local data=$dir/data-$1 socket=$dir/$1.socket
  [ -e "$data" ] || cp -a "$dir/empty" "$data"
  launch "mysqld-$1.pid" "${unprivileged[@]}" "$vitess_mysql/bin/mysqld" --no-defaults --datadir="$data" --tmpdir="$data" \
    --bind-address=127.0.0.1 --port="$(port "mysqld-$1")" --socket="$socket" --mysqlx=OFF --server-id="$1" --gtid-mode=ON \
    --enforce-gtid-consistency --innodb-redo-log-capacity=32M --max-connections=500
  vitess_until test -S "$socket"
  vitess_launch "tablet-$1.pid" vttablet --tablet-path "here-$1" --tablet-hostname 127.0.0.1 --init-keyspace "$2" --init-shard="$3" \
    --init-tablet-type replica --db-socket "$socket" --health-check-interval 1s \
    --service-map grpc-queryservice,grpc-tabletmanager,grpc-updatestream
  vitess_until vitess_ask PlannedReparentShard --new-primary "here-$1" "$2/$3"
}

vitess_start() {
  local clients peers number=0 keyspace shard starting=()
  clients=http://127.0.0.1:$(port etcd) peers=http://127.0.0.1:$(port etcd-peers)
  launch etcd.pid "${unprivileged[@]}" "$vitess_etcd/bin/etcd" --data-dir "$dir/etcd" --listen-client-urls "$clients" \
    --advertise-client-urls "$clients" --listen-peer-urls "$peers"
  vitess_launch vtctld.pid vtctld --service-map grpc-vtctld
  vitess_until vitess_ask GetCellInfoNames
  vitess_ask GetCellInfo here >/dev/null 2>&1 ||
    vitess_until vitess_ask AddCellInfo --root /here --server-address "127.0.0.1:$(port etcd)" here
  while read -r keyspace shard; do
    number=$((number + 1))
    vitess_shard "$number" "$keyspace" "$shard" &
    starting+=($!)
  done <"$dir/shards"
  for shard in "${starting[@]}"; do wait "$shard"; done
  vitess_launch pid vtgate --cell here --cells-to-watch here --tablet-types-to-wait PRIMARY --transaction-mode SINGLE \
    --enable-buffer --tablet-refresh-interval 1s --mysql-auth-server-impl none \
    --mysql-server-bind-address 127.0.0.1 --mysql-server-port "$(port)"
}

# `add SHARD` starts another shard of `shop`, and `stop-tablet N` kills the Nth. Anything else goes to vtctldclient.
vitess_control() {
  if [ "$1" = add ]; then
    echo "shop ${2:?which shard?}" >>"$dir/shards"
    vitess_shard "$(wc -l <"$dir/shards")" shop "$2"
  elif [ "$1" = stop-tablet ]; then
    end_process "tablet-${2:?which number?}.pid" KILL
  else
    vitess_ask "$@"
  fi
}

vitess_ready() { mysql_ready; }
vitess_env() { echo "$vitess_variable=mysql://root@127.0.0.1:$(port)/shop"; }
