# Transaction mode, in front of this instance's PostgreSQL or the one in TEST_POSTGRES_URL.
pgbouncer_variable=TEST_PGBOUNCER_URL

pgbouncer_install() { need pgbouncer; }

pgbouncer_init() {
  local url=${TEST_POSTGRES_URL:-$(dir=$instance/postgres postgres_env)}
  [[ $url =~ ://([^:@]+):?([^@]*)@([^:/]+):?([0-9]*) ]] || fail "cannot read TEST_POSTGRES_URL"
  local part=("${BASH_REMATCH[@]}")
  echo '"postgres" "secret"' >"$dir/users"
  cat >"$dir/pgbouncer.ini" <<CONF
[databases]
* = host=${part[3]} port=${part[4]:-5432} user=${part[1]} ${part[2]:+password=${part[2]}}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $(port)
unix_socket_dir =
auth_type = md5
auth_file = users
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
max_client_conn = 500
CONF
  hand_over
}

pgbouncer_start() { launch pid "${unprivileged[@]}" pgbouncer pgbouncer.ini; }
pgbouncer_ready() { listening "$(port)"; }
pgbouncer_env() { echo "$pgbouncer_variable=postgres://postgres:secret@127.0.0.1:$(port)/postgres"; }
