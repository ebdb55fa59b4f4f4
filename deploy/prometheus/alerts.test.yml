# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one deployment dies while another lives
    interval: 1m
    input_series:
      - {series: 'milena_ready{job="eu",instance="a"}', values: 1x10 stale}
      - {series: 'milena_ready{job="eu",instance="b"}', values: 1x20 0x20}
      - {series: 'milena_ready{job="us",instance="c"}', values: 1x40}
      - {series: 'up{job="eu",instance="a"}', values: 1x10 0x30}
      - {series: 'up{job="eu",instance="not-a-worker"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: MilenaNoWorker}
      - eval_time: 25m
        alertname: MilenaNoWorker
        exp_alerts:
          - exp_labels: {severity: page, job: eu}
            exp_annotations: &no-worker
              summary: No worker is ready, so nothing is translated.
              runbook: docs/runbook.md#milenanoworker
      - {eval_time: 15m, alertname: MilenaWorkerDown}
      - eval_time: 25m
        alertname: MilenaWorkerDown
        exp_alerts:
          - exp_labels: {severity: ticket, job: eu, instance: a}
            exp_annotations:
              summary: Worker a is unreachable or not ready.
              runbook: docs/runbook.md#milenaworkerdown

  - name: no worker ever started
    interval: 1m
    alert_rule_test:
      - eval_time: 5m
        alertname: MilenaNoWorker
        exp_alerts: [{exp_labels: {severity: page}, exp_annotations: *no-worker}]

  - name: a stuck partition, but neither an idle nor a busy one
    interval: 1m
    input_series:
      - {series: 'milena_consumer_lag_records{topic="t",partition="0"}', values: 7x10}
      - {series: 'milena_last_progress_timestamp_seconds{topic="t",partition="0"}', values: 0x10}
      - {series: 'milena_consumer_lag_records{topic="t",partition="1"}', values: 0x9 1}
      - {series: 'milena_last_progress_timestamp_seconds{topic="t",partition="1"}', values: 0x10}
      - {series: 'milena_consumer_lag_records{topic="t",partition="2"}', values: 9000x10}
      - {series: 'milena_last_progress_timestamp_seconds{topic="t",partition="2"}', values: 0+60x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: MilenaPartitionStuck}
      - eval_time: 10m
        alertname: MilenaPartitionStuck
        exp_alerts:
          - exp_labels: {severity: page, topic: t, partition: "0"}
            exp_annotations:
              summary: t partition 0 has records waiting and does not move.
              runbook: docs/runbook.md#milenapartitionstuck

  - name: lasting produce errors, but neither a blip nor fencing
    interval: 1m
    input_series:
      - {series: 'milena_produce_errors_total{reason="unauthorized"}', values: 0+1x10}
      - {series: 'milena_produce_errors_total{reason="fenced"}', values: 0+1x10}
      - {series: 'milena_produce_errors_total{reason="timeout"}', values: 0 4x9}
    alert_rule_test:
      - eval_time: 7m
        alertname: MilenaProduceErrors
        exp_alerts:
          - exp_labels: {severity: page, reason: unauthorized}
            exp_annotations:
              summary: "Writes to Kafka keep failing: unauthorized."
              runbook: docs/runbook.md#milenaproduceerrors

  - name: rejections are not hidden by chunks, and a trickle pages nobody
    interval: 1m
    input_series:
      - {series: 'milena_records_total{route="busy",kind="request",outcome="rejected"}', values: 0+5x20}
      - {series: 'milena_records_total{route="busy",kind="request",outcome="clean"}', values: 0+95x20}
      - {series: 'milena_records_total{route="busy",kind="chunk",outcome="clean"}', values: 0+90000x20}
      - {series: 'milena_records_total{route="quiet",kind="request",outcome="rejected"}', values: 0+1x20}
      - {series: 'milena_records_total{route="fine",kind="request",outcome="rejected"}', values: 0+1x20}
      - {series: 'milena_records_total{route="fine",kind="request",outcome="clean"}', values: 0+999x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: MilenaRequestsRejected
        exp_alerts:
          - exp_labels: {severity: page, route: busy}
            exp_annotations:
              summary: 5% of requests on route busy are rejected.
              runbook: docs/runbook.md#milenarequestsrejected

  - name: late records
    interval: 1m
    input_series:
      - {series: 'milena_record_age_seconds_bucket{route="slow",le="5.0"}', values: 0+90x20}
      - {series: 'milena_record_age_seconds_bucket{route="slow",le="15.0"}', values: 0+100x20}
      - {series: 'milena_record_age_seconds_bucket{route="slow",le="+Inf"}', values: 0+100x20}
      - {series: 'milena_record_age_seconds_bucket{route="quick",le="5.0"}', values: 0+100x20}
      - {series: 'milena_record_age_seconds_bucket{route="quick",le="15.0"}', values: 0+100x20}
      - {series: 'milena_record_age_seconds_bucket{route="quick",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: MilenaRecordsLate
        exp_alerts:
          - exp_labels: {severity: page, route: slow}
            exp_annotations:
              summary: More than 1% of records on route slow wait over 5 s.
              runbook: docs/runbook.md#milenarecordslate

  - name: a loss code is new for one provider, and a worker's replacement forgets nothing
    interval: 1m
    input_series:
      - series: 'milena_loss_last_seen_timestamp_seconds{instance="old",source="anthropic",target="openai-chat",code="unknown-member"}'
        values: 0+60x100 stale
      - series: 'milena_loss_last_seen_timestamp_seconds{instance="new",source="anthropic",target="openai-chat",code="unknown-member"}'
        values: _x180 10800+60x100
      - series: 'milena_loss_last_seen_timestamp_seconds{instance="new",source="gemini",target="openai-chat",code="unknown-member"}'
        values: _x180 10800x100
      - series: 'milena_loss_last_seen_timestamp_seconds{instance="new",source="gemini",target="openai-chat",code="bookkeeping",severity="info"}'
        values: _x180 10800x100
    alert_rule_test:
      - {eval_time: 170m, alertname: MilenaNewLossCode}
      - eval_time: 182m
        alertname: MilenaNewLossCode
        exp_alerts:
          - exp_labels: {severity: ticket, source: gemini, target: openai-chat, code: unknown-member}
            exp_annotations:
              summary: Loss code unknown-member is new from gemini to openai-chat.
              runbook: docs/runbook.md#milenanewlosscode
      - {eval_time: 250m, alertname: MilenaNewLossCode}

  - name: a single dead letter, even one from before the first scrape
    interval: 1m
    input_series:
      - {series: 'milena_dead_letters_total{route="r",reason="invalid-json"}', values: 0x29 1x40}
      - {series: 'milena_dead_letters_total{route="r",reason="loss-denied"}', values: 1x70}
      - {series: 'milena_dead_letters_total{route="r",reason="too-large"}', values: 0x70}
    alert_rule_test:
      - eval_time: 2m
        alertname: MilenaDeadLetters
        exp_alerts:
          - exp_labels: {severity: ticket, route: r, reason: loss-denied}
            exp_annotations:
              summary: "Route r wrote dead letters: loss-denied."
              runbook: docs/runbook.md#milenadeadletters
      - eval_time: 31m
        alertname: MilenaDeadLetters
        exp_alerts:
          - exp_labels: {severity: ticket, route: r, reason: invalid-json}
            exp_annotations:
              summary: "Route r wrote dead letters: invalid-json."
              runbook: docs/runbook.md#milenadeadletters
      - {eval_time: 60m, alertname: MilenaDeadLetters}

  - name: broken streams, but not a provider's own errors
    interval: 1m
    input_series:
      - {series: 'milena_streams_total{route="r",outcome="timeout"}', values: 0x4 1x5}
      - {series: 'milena_streams_total{route="r",outcome="error"}', values: 0+3x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: MilenaStreamsBroken}
      - eval_time: 6m
        alertname: MilenaStreamsBroken
        exp_alerts:
          - exp_labels: {severity: ticket, route: r, outcome: timeout}
            exp_annotations:
              summary: Streams on route r ended in a timeout.
              runbook: docs/runbook.md#milenastreamsbroken

  - name: context goes missing on a route that had it
    interval: 1m
    input_series:
      - {series: 'milena_context_missing_total{route="live"}', values: 0x119 1+1x10}
      - {series: 'milena_context_missing_total{route="logs"}', values: 0+50x130}
    alert_rule_test:
      - eval_time: 125m
        alertname: MilenaContextMissing
        exp_alerts:
          - exp_labels: {severity: ticket, route: live}
            exp_annotations:
              summary: Answers on route live have begun to arrive without llm-context.
              runbook: docs/runbook.md#milenacontextmissing

  - name: steady placeholders, but not one change of provider
    interval: 1m
    input_series:
      - {series: 'milena_signatures_total{route="steady",outcome="placeholder"}', values: 0+2x40}
      - {series: 'milena_signatures_total{route="once",outcome="placeholder"}', values: 0 9x39}
    alert_rule_test:
      - eval_time: 35m
        alertname: MilenaPlaceholderSignatures
        exp_alerts:
          - exp_labels: {severity: ticket, route: steady}
            exp_annotations:
              summary: Requests on route steady keep arriving without their reasoning signatures.
              runbook: docs/runbook.md#milenaplaceholdersignatures

  - name: repeated rebalances, but not a rollout
    interval: 1m
    input_series:
      - {series: 'milena_rebalances_total{job="flapping"}', values: 0+1x40}
      - {series: 'milena_rebalances_total{job="rollout"}', values: 0+4x4 16x35}
    alert_rule_test:
      - eval_time: 25m
        alertname: MilenaRebalancing
        exp_alerts:
          - exp_labels: {severity: ticket, job: flapping}
            exp_annotations:
              summary: The workers keep rebalancing.
              runbook: docs/runbook.md#milenarebalancing

  - name: partitions that nobody serves, but not an output that nobody uses
    interval: 1m
    input_series:
      - {series: 'milena_topic_problems{job="eu",problem="unserved-partitions"}', values: 0x4 1x10}
      - {series: 'milena_topic_problems{job="us",problem="closed-output"}', values: 2x15}
    alert_rule_test:
      - {eval_time: 6m, alertname: MilenaUnservedPartitions}
      - eval_time: 10m
        alertname: MilenaUnservedPartitions
        exp_alerts:
          - exp_labels: {severity: page, job: eu}
            exp_annotations:
              summary: An input has more partitions than the changelog, and nobody translates the extra ones.
              runbook: docs/runbook.md#milenaunservedpartitions

  - name: a worker finds records deleted before its first scrape
    interval: 1m
    input_series:
      - {series: 'milena_input_jumps_total{cause="deleted"}', values: 1x40}
      - {series: 'milena_input_jumps_total{cause="replaced"}', values: 0x40}
    alert_rule_test:
      - eval_time: 5m
        alertname: MilenaInputJumped
        exp_alerts:
          - exp_labels: {severity: page, cause: deleted}
            exp_annotations:
              summary: "Input records may be lost: deleted."
              runbook: docs/runbook.md#milenainputjumped
      - {eval_time: 30m, alertname: MilenaInputJumped}
