# Run with: promtool test rules dashboards/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a lasting unroutable share fires, and a small or a caught one does not
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_publishes_total{instance="a", tenant="acme", exchange="events"}'
        values: 0+100x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="rules"}'
        values: 0+3x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="broker"}'
        values: 0+3x40
      - series: 'keyway_publishes_total{instance="a", tenant="acme", exchange="small"}'
        values: 0+100x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="small", stage="rules"}'
        values: 0+4x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="small", stage="alternate"}'
        values: 0+50x40
      - series: 'keyway_publishes_total{instance="a", tenant="acme", exchange="idle"}'
        values: 9+0x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="idle", stage="rules"}'
        values: 9+0x40
    alert_rule_test:
      - { eval_time: 9m, alertname: KeywayUnroutableRatio, exp_alerts: [] }
      - eval_time: 15m
        alertname: KeywayUnroutableRatio
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events }
            exp_annotations: &KeywayUnroutableRatio
              summary: Over 5% of an exchange's publishes reach no queue.
              description: A binding is missing or a key is wrong. The dashboard's key distribution and unknown prefixes show which.

  - name: a jump of __other__ fires nothing
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_publishes_total{instance="a", tenant="acme", exchange="__other__"}'
        values: 0+100x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="__other__", stage="rules"}'
        values: 1+0x14 9000+0x25
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="__other__", stage="alternate"}'
        values: 1+0x14 9000+0x25
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="__other__", reason="forbidden", mode="enforce"}'
        values: 1+0x14 9000+0x25
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="__other__"}'
        values: _x15 9000+0x25
    alert_rule_test:
      - { eval_time: 16m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 16m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 16m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 16m, alertname: KeywayUnroutableRatio, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayUnroutableRatio, exp_alerts: [] }
      - { eval_time: 21m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 21m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 26m, alertname: KeywayUnroutableRatio, exp_alerts: [] }

  - name: lasting growth of __other__ fires
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="__other__", stage="alternate"}'
        values: 1+1x40
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="__other__", reason="forbidden", mode="enforce"}'
        values: 1+1x40
    alert_rule_test:
      - eval_time: 15m
        alertname: KeywayAlternateInUse
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: __other__ }
            exp_annotations: &KeywayAlternateInUse
              summary: An alternate exchange is catching publishes.
              description: They matched no binding of their own exchange. Add the binding, then replay what the alternate kept.
      - eval_time: 15m
        alertname: KeywayRefusals
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: __other__, reason: forbidden }
            exp_annotations: &KeywayRefusals
              summary: keyway is refusing a tenant's requests.
              description: The reason label says why. At log level debug, keyway logs each refused publish.

  - name: the one event that makes a series fires, and then resolves
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="ordres"}'
        values: _x15 1+0x25
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="alternate"}'
        values: _x15 1+0x25
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="events", reason="forbidden", mode="enforce"}'
        values: _x15 1+0x25
    alert_rule_test:
      - { eval_time: 14m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 14m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 14m, alertname: KeywayRefusals, exp_alerts: [] }
      - eval_time: 15m
        alertname: KeywayNewUnknownPrefix
        exp_alerts:
          - exp_labels: { severity: info, tenant: acme, exchange: events, prefix: ordres }
            exp_annotations: &KeywayNewUnknownPrefix
              summary: A routing key starts with a new unknown word.
              description: It may be a typo. The admin listener's /v1/unknown-prefixes names the nearest known word.
      - eval_time: 15m
        alertname: KeywayAlternateInUse
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events }
            exp_annotations: *KeywayAlternateInUse
      - eval_time: 15m
        alertname: KeywayRefusals
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events, reason: forbidden }
            exp_annotations: *KeywayRefusals
      - { eval_time: 25m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 25m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 25m, alertname: KeywayRefusals, exp_alerts: [] }

  - name: events before the first scrape of a new process fire
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: _x15 1+0x25
      - series: 'process_start_time_seconds{instance="a"}'
        values: _x15 870+0x25
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="ordres"}'
        values: _x15 1+0x25
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="alternate"}'
        values: _x15 1+0x25
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="events", reason="forbidden", mode="enforce"}'
        values: _x15 1+0x25
    alert_rule_test:
      - eval_time: 15m
        alertname: KeywayNewUnknownPrefix
        exp_alerts:
          - exp_labels: { severity: info, tenant: acme, exchange: events, prefix: ordres }
            exp_annotations: *KeywayNewUnknownPrefix
      - eval_time: 15m
        alertname: KeywayAlternateInUse
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events }
            exp_annotations: *KeywayAlternateInUse
      - eval_time: 15m
        alertname: KeywayRefusals
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events, reason: forbidden }
            exp_annotations: *KeywayRefusals

  - name: old counts of a process that was just discovered do not fire
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: _x15 1+0x25
      - series: 'process_start_time_seconds{instance="a"}'
        values: _x15 0+0x25
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="ordres"}'
        values: _x15 70+0x25
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="alternate"}'
        values: _x15 70+0x25
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="events", reason="forbidden", mode="enforce"}'
        values: _x15 70+0x25
    alert_rule_test:
      - { eval_time: 15m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 15m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 15m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 20m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 20m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 20m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 21m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 21m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 21m, alertname: KeywayRefusals, exp_alerts: [] }

  - name: a later event fires, but its prefix is no longer new
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="ordres"}'
        values: 1+0x19 2+0x20
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="alternate"}'
        values: 1+0x19 2+0x20
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="events", reason="forbidden", mode="enforce"}'
        values: 1+0x19 2+0x20
    alert_rule_test:
      - { eval_time: 19m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayAlternateInUse, exp_alerts: [] }
      - { eval_time: 19m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 20m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }
      - eval_time: 20m
        alertname: KeywayAlternateInUse
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events }
            exp_annotations: *KeywayAlternateInUse
      - eval_time: 20m
        alertname: KeywayRefusals
        exp_alerts:
          - exp_labels: { severity: warning, tenant: acme, exchange: events, reason: forbidden }
            exp_annotations: *KeywayRefusals

  - name: a prefix that another instance had is not new
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="b"}'
        values: 1+0x40
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="ordres"}'
        values: 1 1 stale
      - series: 'keyway_unknown_prefix_total{instance="b", tenant="acme", exchange="events", prefix="ordres"}'
        values: _x30 1+0x10
    alert_rule_test:
      - { eval_time: 30m, alertname: KeywayNewUnknownPrefix, exp_alerts: [] }

  - name: report mode and other stages do not fire
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_refused_total{instance="a", tenant="acme", exchange="events", reason="forbidden", mode="report"}'
        values: 1+5x40
      - series: 'keyway_unroutable_total{instance="a", tenant="acme", exchange="events", stage="broker"}'
        values: 1+5x40
    alert_rule_test:
      - { eval_time: 15m, alertname: KeywayRefusals, exp_alerts: [] }
      - { eval_time: 15m, alertname: KeywayAlternateInUse, exp_alerts: [] }

  - name: markup in a label stays out of the annotations
    interval: 1m
    input_series:
      - series: 'keyway_build_info{instance="a"}'
        values: 1+0x40
      - series: 'keyway_unknown_prefix_total{instance="a", tenant="acme", exchange="events", prefix="<b>[x](y)*"}'
        values: _x15 1+0x25
    alert_rule_test:
      - eval_time: 15m
        alertname: KeywayNewUnknownPrefix
        exp_alerts:
          - exp_labels: { severity: info, tenant: acme, exchange: events, prefix: '<b>[x](y)*' }
            exp_annotations: *KeywayNewUnknownPrefix

  - name: health alerts pass over a blip, fire on a lasting fault, and resolve
    interval: 1m
    input_series:
      - series: 'keyway_config_last_reload_successful{instance="a"}'
        values: 1 0 1 1 0 0 0 0 1
      - series: 'keyway_upstream_up{instance="a", upstream="eu"}'
        values: 1 0 1 1 0 0 0 0 1
      - series: 'keyway_upstream_blocked{instance="a", upstream="eu"}'
        values: 0 2 0 0 3 3 3 3 0
      - series: 'keyway_upstream_up{instance="a", upstream="us"}'
        values: 1+0x8
      - series: 'keyway_upstream_blocked{instance="a", upstream="us"}'
        values: 0+0x8
    alert_rule_test:
      - { eval_time: 1m, alertname: KeywayReloadFailed, exp_alerts: [] }
      - { eval_time: 1m, alertname: KeywayUpstreamDown, exp_alerts: [] }
      - { eval_time: 1m, alertname: KeywayUpstreamBlocked, exp_alerts: [] }
      - eval_time: 7m
        alertname: KeywayReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: &KeywayReloadFailed
              summary: keyway rejected its rules file.
              description: The old rules stay in force, but a restart would fail. The log names the error.
      - eval_time: 7m
        alertname: KeywayUpstreamDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, upstream: eu }
            exp_annotations: &KeywayUpstreamDown
              summary: An upstream does not answer.
              description: Publishes that need this broker fail.
      - eval_time: 7m
        alertname: KeywayUpstreamBlocked
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, upstream: eu }
            exp_annotations: &KeywayUpstreamBlocked
              summary: A broker has blocked keyway's connections.
              description: Publishes to it wait. Look for a memory or disk alarm on the broker.
      - { eval_time: 8m, alertname: KeywayReloadFailed, exp_alerts: [] }
      - { eval_time: 8m, alertname: KeywayUpstreamDown, exp_alerts: [] }
      - { eval_time: 8m, alertname: KeywayUpstreamBlocked, exp_alerts: [] }
