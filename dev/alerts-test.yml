# For `promtool test rules`. In each test the service `shop` is in trouble, and `mail`, whose outbox has the same
# name, must not hide that.
rule_files: [../docs/alerts.yml]
tests:
  - name: a service's relays vanish
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 64x4 stale
      - series: 'outbox_shards_owned{job="mail", instance="1", outbox="outbox"}'
        values: 64x20
    alert_rule_test:
      - eval_time: 4m
        alertname: OutboxNoRelay
        exp_alerts: []
      - eval_time: 7m
        alertname: OutboxNoRelay
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "No relay works on outbox" }

  - name: a service's relay has no shard, and another's only stands by
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_shards_owned{job="mail", instance="1", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_shards_owned{job="mail", instance="2", outbox="outbox"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboxNoRelay
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "No relay works on outbox" }

  - name: two namespaces have one job
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox", namespace="live"}'
        values: 64x4 stale
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox", namespace="staging"}'
        values: 64x20
    alert_rule_test:
      - eval_time: 7m
        alertname: OutboxNoRelay
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, namespace: live, severity: page }
            exp_annotations: { summary: "No relay works on outbox" }

  - name: a consumer vanishes beside its outbox's relay
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox", consumer="billing"}'
        values: 64x4 stale
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_shards_owned{job="mail", instance="1", outbox="outbox", consumer="billing"}'
        values: 64x20
    alert_rule_test:
      - eval_time: 7m
        alertname: OutboxNoRelay
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, consumer: billing, severity: page }
            exp_annotations: { summary: "No relay works on billing" }

  - name: a relay is replaced by one on another host
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 64x4 stale
      - series: 'outbox_shards_owned{job="shop", instance="2", outbox="outbox"}'
        values: _x5 64x20
    alert_rule_test:
      - eval_time: 7m
        alertname: OutboxNoRelay
        exp_alerts: []
      - eval_time: 20m
        alertname: OutboxNameShared
        exp_alerts: []

  - name: nothing has ever reported
    interval: 1m
    input_series:
      - series: 'outbox_dead{job="mail", instance="1", outbox="outbox"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 2m
        alertname: OutboxNoRelay
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "No relay works on " }

  - name: two outboxes have the same labels, and a pattern has many shards
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_shards_owned{job="shop", instance="2", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_shards_owned{job="mail", instance="1", outbox="outbox"}'
        values: 640x20
      - series: 'outbox_set_relays{job="mail", instance="1", outbox="outbox"}'
        values: 10x20
    alert_rule_test:
      - eval_time: 16m
        alertname: OutboxNameShared
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: ticket }
            exp_annotations: { summary: "Several outboxes have the labels of outbox, so one can hide another's alerts; give each its own name" }

  - name: a backlog is no longer read
    interval: 1m
    input_series:
      - series: 'outbox_sampled_timestamp_seconds{job="shop", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_sampled_timestamp_seconds{job="mail", instance="1", outbox="outbox"}'
        values: 0+60x20
    alert_rule_test:
      - eval_time: 4m
        alertname: OutboxNotSampled
        exp_alerts: []
      - eval_time: 6m
        alertname: OutboxNotSampled
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "The backlog of outbox cannot be read, so its gauges are stale or missing" }

  - name: a backlog has never been read
    interval: 1m
    input_series:
      - series: 'outbox_shards_owned{job="shop", instance="1", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_shards_owned{job="mail", instance="1", outbox="outbox"}'
        values: 64x20
      - series: 'outbox_sampled_timestamp_seconds{job="mail", instance="1", outbox="outbox"}'
        values: 0+60x20
    alert_rule_test:
      - eval_time: 4m
        alertname: OutboxNotSampled
        exp_alerts: []
      - eval_time: 6m
        alertname: OutboxNotSampled
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "The backlog of outbox cannot be read, so its gauges are stale or missing" }

  - name: each gauge is past its limit
    interval: 1m
    input_series:
      - series: 'outbox_oldest_pending_seconds{job="shop", instance="1", outbox="outbox"}'
        values: 61x20
      - series: 'outbox_oldest_pending_seconds{job="mail", instance="1", outbox="outbox"}'
        values: 60x20
      - series: 'outbox_dead{job="shop", instance="1", outbox="outbox"}'
        values: 1x20
      - series: 'outbox_dead{job="mail", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_problems{job="shop", instance="1", outbox="outbox"}'
        values: 1x20
      - series: 'outbox_problems{job="mail", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_refused_seconds{job="shop", instance="1", outbox="outbox"}'
        values: 121x20
      - series: 'outbox_refused_seconds{job="mail", instance="1", outbox="outbox"}'
        values: 120x20
      - series: 'outbox_set_not_ready{job="shop", instance="1", outbox="outbox"}'
        values: 1x20
      - series: 'outbox_set_not_ready{job="mail", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_received_fullness{job="shop", instance="1", outbox="outbox", consumer="billing"}'
        values: 0.6x20
      - series: 'outbox_received_fullness{job="mail", instance="1", outbox="outbox", consumer="billing"}'
        values: 0.5x20
      - series: 'outbox_sources_unavailable{job="shop", instance="1", outbox="outbox", consumer="billing"}'
        values: 1x20
      - series: 'outbox_sources_unavailable{job="mail", instance="1", outbox="outbox", consumer="billing"}'
        values: 0x20
      - series: 'outbox_gaps{job="shop", instance="1", outbox="outbox", consumer="billing"}'
        values: 1x20
      - series: 'outbox_gaps{job="mail", instance="1", outbox="outbox", consumer="billing"}'
        values: 0x20
      - series: 'outbox_slot_unread{job="shop", instance="1", outbox="outbox"}'
        values: 1x20
      - series: 'outbox_slot_unread{job="mail", instance="1", outbox="outbox"}'
        values: 0x20
      - series: 'outbox_slot_retained_bytes{job="shop", instance="1", outbox="outbox"}'
        values: 6000000000x20
      - series: 'outbox_slot_retained_bytes{job="mail", instance="1", outbox="outbox"}'
        values: 5000000000x20
    alert_rule_test:
      - eval_time: 6m
        alertname: OutboxOldestPending
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "A message in outbox has been pending for over 60 s" }
      - eval_time: 6m
        alertname: OutboxDeadMessages
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "outbox has dead messages" }
      - eval_time: 6m
        alertname: OutboxProblem
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "outbox has a problem that `outbox status` names" }
      - eval_time: 6m
        alertname: OutboxRefused
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "The database or the broker refuses the credentials of outbox" }
      - eval_time: 6m
        alertname: OutboxSetNotReady
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "Some outboxes of outbox cannot be relayed; /readyz names them" }
      - eval_time: 6m
        alertname: OutboxConsumerFillsUp
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, consumer: billing, severity: page }
            exp_annotations: { summary: "billing is over halfway to its hard bound, where it stops receiving" }
      - eval_time: 6m
        alertname: OutboxConsumerCannotReceive
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, consumer: billing, severity: page }
            exp_annotations: { summary: "billing cannot receive from its broker, or cannot store what it has" }
      - eval_time: 6m
        alertname: OutboxConsumerGap
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, consumer: billing, severity: page }
            exp_annotations: { summary: "billing has missed events; `outbox status` says which, and how to bring them back" }
      - eval_time: 6m
        alertname: OutboxSlotUnread
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "Nothing reads the replication slot of outbox" }
      - eval_time: 6m
        alertname: OutboxSlotRetainsLog
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, severity: page }
            exp_annotations: { summary: "The replication slot of outbox keeps over 5 GB of log" }

  - name: publishes keep failing
    interval: 1m
    input_series:
      - series: 'outbox_failed_total{job="shop", instance="1", outbox="outbox", topic="orders", class="failed"}'
        values: 0+1x20
      - series: 'outbox_failed_total{job="mail", instance="1", outbox="outbox", topic="orders", class="failed"}'
        values: 5x20
    alert_rule_test:
      - eval_time: 10m
        alertname: OutboxFailing
        exp_alerts: []
      - eval_time: 18m
        alertname: OutboxFailing
        exp_alerts:
          - exp_labels: { job: shop, outbox: outbox, topic: orders, class: failed, severity: ticket }
            exp_annotations: { summary: "Publishes to orders keep ending as failed" }
