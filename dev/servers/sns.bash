# moto, with its own SQS for subscriptions. It speaks the SNS protocol, but it is not AWS.
sns_variable=TEST_SNS_ENDPOINT
sns_version=5.2.7
sns_home=$cache/moto-$sns_version

sns_install() {
  if [ -e "$sns_home/installed" ]; then return; fi
  need python3
  python3 -m venv "$sns_home"
  "$sns_home/bin/pip" install --quiet "moto[sns,sqs]==$sns_version" flask flask-cors
  touch "$sns_home/installed"
}

sns_init() { :; }

# With threads, as moto_server runs it, two requests can receive the same message.
sns_start() {
  launch pid "$sns_home/bin/python" -c \
    "from moto import server as s; s.run_simple('127.0.0.1', $(port), s.DomainDispatcherApplication(s.create_backend_app))"
}
sns_ready() { listening "$(port)"; }
sns_env() { echo "$sns_variable=http://127.0.0.1:$(port)"; }
