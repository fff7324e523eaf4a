rabbitmq_variable=TEST_AMQP_URL
rabbitmq_version=4.2.5
rabbitmq_home=$cache/rabbitmq-$rabbitmq_version

rabbitmq_install() { conda_install "$rabbitmq_home" "rabbitmq-server=$rabbitmq_version"; }

rabbitmq_init() {
  echo '[].' >"$dir/plugins"
  cat >"$dir/rabbitmq.conf" <<CONF
listeners.tcp.1 = 127.0.0.1:$(port)
listeners.ssl.1 = 127.0.0.1:$(port tls)
ssl_options.certfile = $tls/server.crt
ssl_options.keyfile = $tls/server.key
ssl_options.verify = verify_none
distribution.listener.interface = 127.0.0.1
max_message_size = 4194304
CONF
  if [ -z "$node" ]; then return; fi
  # Erlang gives up on a silent node after net_ticktime, which is usually a minute.
  cat >>"$dir/rabbitmq.conf" <<CONF
default_queue_type = quorum
log.console = true
net_ticktime = 4
cluster_formation.peer_discovery_backend = classic_config
cluster_formation.classic_config.nodes.1 = txoutbox1@localhost
cluster_formation.classic_config.nodes.2 = txoutbox2@localhost
cluster_formation.classic_config.nodes.3 = txoutbox3@localhost
CONF
}

# A cluster's nodes share the first one's port mapper, and a cookie.
rabbitmq_set_variables() {
  local mapper=$instance/rabbitmq${node:+-1}
  mkdir -p "$mapper"
  if [ ! -e "$mapper/.erlang.cookie" ]; then (umask 077 && openssl rand -hex 16 >"$mapper/.erlang.cookie"); fi
  variables=(
    "PATH=$rabbitmq_home/bin:$PATH" "HOME=$mapper"
    ERL_EPMD_ADDRESS=127.0.0.1 "ERL_EPMD_PORT=$(dir=$mapper port epmd)"
    "RABBITMQ_NODENAME=txoutbox$node@localhost" "RABBITMQ_DIST_PORT=$(port distribution)"
    "RABBITMQ_CONFIG_FILE=$dir/rabbitmq.conf" "RABBITMQ_ENABLED_PLUGINS_FILE=$dir/plugins"
    "RABBITMQ_MNESIA_BASE=$dir/data" "RABBITMQ_LOG_BASE=$dir/logs" "RABBITMQ_PID_FILE=$dir/beam"
    "RABBITMQ_CTL_ERL_ARGS=-kernel inet_dist_use_interface {127,0,0,1}"
  )
  # A queue's new leader keeps a frozen node's consumer active until connecting to that node has failed: usually 7 s.
  if [ -n "$node" ]; then variables+=("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-kernel net_setuptime 2"); fi
}

rabbitmq_control() {
  local variables
  rabbitmq_set_variables
  env "${variables[@]}" "$rabbitmq_home/lib/rabbitmq/sbin/rabbitmqctl" "$@"
}

rabbitmq_start() {
  local variables
  rabbitmq_set_variables
  # Left to Erlang, the port mapper would detach and outlive the broker.
  (
    dir=$instance/rabbitmq${node:+-1}
    running helper.pid || launch helper.pid env "${variables[@]}" epmd
    until listening "$(port epmd)"; do
      running helper.pid || fail "epmd did not start: $(tail -n 5 "$dir/log")"
      sleep 0.05
    done
  )
  launch pid env "${variables[@]}" "$rabbitmq_home/lib/rabbitmq/sbin/rabbitmq-server"
}

rabbitmq_ready() { listening "$(port)" && listening "$(port tls)"; }

rabbitmq_env() {
  echo "$rabbitmq_variable=amqp://guest:guest@127.0.0.1:$(port)"
  echo "TEST_AMQPS_URL=amqps://guest:guest@127.0.0.1:$(port tls)"
}
