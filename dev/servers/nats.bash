# JetStream. One port takes anonymous plain clients, and TLS clients with a password or an NKey.
nats_variable=TEST_NATS_URL
nats_version=2.15.3
nats_home=$cache/nats-$nats_version

nats_install() {
  if [ -x "$nats_home/nats-server" ]; then return; fi
  need go
  GOBIN=$nats_home go install "github.com/nats-io/nats-server/v2@v$nats_version"
}

nats_init() {
  cat >"$dir/nats.conf" <<CONF
listen: "127.0.0.1:$(port)"
jetstream { store_dir: "$dir/data" }
tls { cert_file: "$tls/server.crt", key_file: "$tls/server.key" }
allow_non_tls: true
no_auth_user: anonymous
authorization {
  users: [
    { user: anonymous, password: unused }
    { user: relay, password: secret, permissions: { publish: { deny: ["forbidden.>", "*.API.STREAM.INFO.hidden", "*.API.STREAM.MSG.GET.>"] } } }
    { nkey: UDGBIRP5P4A5DD6PL3CFXZO3H56DPJL27L33Q6HF7JYTX44P7SHHECMQ, permissions: { publish: { deny: ["forbidden.>"] } } }
  ]
}
CONF
  if [ -z "$node" ]; then return; fi
  local peer routes=
  for peer in 1 2 3; do
    if [ $peer != "$node" ]; then routes+="nats://$(link_to $peer routes), "; fi
  done
  # It advertises a port that nothing serves, so that nodes reach each other only by these routes.
  cat >>"$dir/nats.conf" <<CONF
server_name: node$node
cluster { name: test, listen: "127.0.0.1:$(port routes)", advertise: "127.0.0.1:$(port unserved)", routes: [${routes%, }] }
CONF
}

nats_start() { launch pid "$nats_home/nats-server" -c nats.conf; }
nats_ready() { (read -r -t 2 <"/dev/tcp/127.0.0.1/$(port)"); }

nats_env() {
  echo "$nats_variable=nats://127.0.0.1:$(port)"
  if [ -n "$node" ]; then echo "TEST_NATS_PEER=127.0.0.1:$(port routes)"; fi
}
