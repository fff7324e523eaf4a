# Valkey, which flushes each write. One port is plain, and one wants TLS.
redis_variable=TEST_REDIS_URL
redis_version=9.1.0
redis_home=$cache/valkey-$redis_version

redis_install() { conda_install "$redis_home" "valkey-server=$redis_version"; }
redis_init() { :; }

redis_start() {
  launch pid "$redis_home/bin/valkey-server" --bind 127.0.0.1 --port "$(port)" --save '' --appendonly yes --appendfsync always \
    --tls-port "$(port tls)" --tls-cert-file "$tls/server.crt" --tls-key-file "$tls/server.key" --tls-auth-clients no
}

redis_ready() {
  (exec 3<>"/dev/tcp/127.0.0.1/$(port)" && printf 'PING\r\n' >&3 && read -r -t 2 answer <&3 && [[ $answer == +PONG* ]])
}

redis_env() {
  echo "$redis_variable=redis://127.0.0.1:$(port)"
  echo "TEST_REDIS_TLS_URL=rediss://127.0.0.1:$(port tls)"
}
