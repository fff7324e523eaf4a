# Prometheus alert rules. operations.md says what to do about each.
#
# Every outbox is named `outbox` by default, so the rules tell services apart by the labels cluster, namespace and job.
# Otherwise a healthy service would hide one that is down. If another label tells yours apart, add it to each list, or
# give each outbox its own `name`. All relays of one outbox must agree in these labels.
groups:
  - name: outbox
    rules:
      - alert: OutboxOldestPending
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_oldest_pending_seconds) > 60
        labels: { severity: page }
        annotations: { summary: "A message in {{ or $labels.consumer $labels.outbox }} has been pending for over 60 s" }
      - alert: OutboxDeadMessages
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_dead) > 0
        labels: { severity: page }
        annotations: { summary: "{{ or $labels.consumer $labels.outbox }} has dead messages" }
      - alert: OutboxProblem
        expr: max by (cluster, namespace, job, outbox) (outbox_problems) > 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.outbox }} has a problem that `outbox status` names" }
      - alert: OutboxNoRelay
        # The last part is for one outbox of several. It also fires for a day after you retire one.
        expr: >-
          sum by (cluster, namespace, job, outbox, consumer) (outbox_shards_owned) == 0
          or absent(outbox_shards_owned)
          or (
            sum by (cluster, namespace, job, outbox, consumer) (last_over_time(outbox_shards_owned[1d]))
            unless on (cluster, namespace, job, outbox, consumer) outbox_shards_owned
          )
        for: 1m
        labels: { severity: page }
        annotations: { summary: "No relay works on {{ or $labels.consumer $labels.outbox }}" }
      - alert: OutboxNameShared
        # One outbox has 64 shards. A pattern counts those of all its outboxes.
        expr: >-
          sum by (cluster, namespace, job, outbox, consumer) (outbox_shards_owned) > 64
          unless on (cluster, namespace, job, outbox, consumer) outbox_set_relays
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Several outboxes have the labels of {{ or $labels.consumer $labels.outbox }}, so one can hide another's alerts; give each its own name" }
      - alert: OutboxRefused
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_refused_seconds) > 120
        labels: { severity: page }
        annotations: { summary: "The database or the broker refuses the credentials of {{ or $labels.consumer $labels.outbox }}" }
      - alert: OutboxSetNotReady
        expr: max by (cluster, namespace, job, outbox) (outbox_set_not_ready) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Some outboxes of {{ $labels.outbox }} cannot be relayed; /readyz names them" }
      - alert: OutboxNotSampled
        # The last part is for a backlog that has never been read, and so has no gauges at all.
        expr: >-
          time() - max by (cluster, namespace, job, outbox, consumer) (outbox_sampled_timestamp_seconds) > 300
          or (
            group by (cluster, namespace, job, outbox, consumer) (outbox_shards_owned and outbox_shards_owned offset 5m)
            unless on (cluster, namespace, job, outbox, consumer) outbox_sampled_timestamp_seconds
          )
        labels: { severity: page }
        annotations: { summary: "The backlog of {{ or $labels.consumer $labels.outbox }} cannot be read, so its gauges are stale or missing" }
      - alert: OutboxFailing
        expr: sum by (cluster, namespace, job, outbox, consumer, topic, class) (rate(outbox_failed_total[5m])) > 0
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Publishes to {{ $labels.topic }} keep ending as {{ $labels.class }}" }
      - alert: OutboxConsumerFillsUp
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_received_fullness) > 0.5
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} is over halfway to its hard bound, where it stops receiving" }
      - alert: OutboxConsumerCannotReceive
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_sources_unavailable) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} cannot receive from its broker, or cannot store what it has" }
      - alert: OutboxConsumerGap
        expr: max by (cluster, namespace, job, outbox, consumer) (outbox_gaps) > 0
        labels: { severity: page }
        annotations: { summary: "{{ $labels.consumer }} has missed events; `outbox status` says which, and how to bring them back" }
      - alert: OutboxSlotUnread
        expr: min by (cluster, namespace, job, outbox) (outbox_slot_unread) == 1
        for: 1m
        labels: { severity: page }
        annotations: { summary: "Nothing reads the replication slot of {{ $labels.outbox }}" }
      - alert: OutboxSlotRetainsLog
        expr: max by (cluster, namespace, job, outbox) (outbox_slot_retained_bytes) > 5e9
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The replication slot of {{ $labels.outbox }} keeps over 5 GB of log" }
