# Prometheus rules for keyway. They expect a scrape at least once a minute.
#
# Label values are text that clients chose, and receivers render annotations as markup. So no annotation quotes a
# label. A notification template that shows labels must escape them.
groups:
  - name: keyway-routing
    rules:
      # The instances whose new series hold only recent events: those that were scraped then, or have started since.
      # Any other has just been discovered, or is back after a gap in the scrapes, and its counts may be old.
      - record: instance:keyway_watched:5m
        expr: |
          group by (job, instance) (
            keyway_build_info offset 5m
            or time() - process_start_time_seconds < 300 and on (job, instance) keyway_build_info
          )

      # A series first appears at 1 or more, which increase() misses. So a new series counts with its whole value.
      - record: series:keyway_publishes:increase5m
        expr: |
          (max_over_time(keyway_publishes_total[5m]) unless keyway_publishes_total offset 5m)
            and on (job, instance) instance:keyway_watched:5m
          or increase(keyway_publishes_total[5m])

      - record: series:keyway_unroutable:increase5m
        expr: |
          (max_over_time(keyway_unroutable_total[5m]) unless keyway_unroutable_total offset 5m)
            and on (job, instance) instance:keyway_watched:5m
          or increase(keyway_unroutable_total[5m])

      - record: series:keyway_refused:increase5m
        expr: |
          (max_over_time(keyway_refused_total[5m]) unless keyway_refused_total offset 5m)
            and on (job, instance) instance:keyway_watched:5m
          or increase(keyway_refused_total[5m])

      # `__other__` jumps when a quiet series is folded into it. `for` outlasts the window, so one jump cannot fire.
      - alert: KeywayUnroutableRatio
        expr: |
          sum by (job, tenant, exchange) (series:keyway_unroutable:increase5m{stage!="alternate"})
            / sum by (job, tenant, exchange) (series:keyway_publishes:increase5m) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of an exchange's publishes reach no queue.
          description: A binding is missing or a key is wrong. The dashboard's key distribution and unknown prefixes show which.

      # New means that no instance had it during the day before, so a restart does not bring it up again.
      - alert: KeywayNewUnknownPrefix
        expr: |
          group by (job, tenant, exchange, prefix) (
            keyway_unknown_prefix_total{prefix!="__other__"} and on (job, instance) instance:keyway_watched:5m
          )
          unless group by (job, tenant, exchange, prefix) (last_over_time(keyway_unknown_prefix_total[1d] offset 5m))
        labels:
          severity: info
        annotations:
          summary: A routing key starts with a new unknown word.
          description: It may be a typo. The admin listener's /v1/unknown-prefixes names the nearest known word.

      # Here and for refusals, one event fires. `__other__` must grow in two windows, which one jump does not do.
      - alert: KeywayAlternateInUse
        expr: |
          sum by (job, tenant, exchange) (
            series:keyway_unroutable:increase5m{stage="alternate", exchange!="__other__"}
            or series:keyway_unroutable:increase5m{stage="alternate"} and series:keyway_unroutable:increase5m offset 6m > 0
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: An alternate exchange is catching publishes.
          description: They matched no binding of their own exchange. Add the binding, then replay what the alternate kept.

      - alert: KeywayRefusals
        expr: |
          sum by (job, tenant, exchange, reason) (
            series:keyway_refused:increase5m{mode="enforce", exchange!="__other__"}
            or series:keyway_refused:increase5m{mode="enforce"} and series:keyway_refused:increase5m offset 6m > 0
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: keyway is refusing a tenant's requests.
          description: The reason label says why. At log level debug, keyway logs each refused publish.

  - name: keyway-health
    rules:
      - alert: KeywayReloadFailed
        expr: keyway_config_last_reload_successful == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: keyway rejected its rules file.
          description: The old rules stay in force, but a restart would fail. The log names the error.

      - alert: KeywayUpstreamDown
        expr: keyway_upstream_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: An upstream does not answer.
          description: Publishes that need this broker fail.

      - alert: KeywayUpstreamBlocked
        expr: keyway_upstream_blocked > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A broker has blocked keyway's connections.
          description: Publishes to it wait. Look for a memory or disk alarm on the broker.
