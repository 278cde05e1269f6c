# A fleet is the replicas of one job in one namespace. Outside Kubernetes, `namespace` is empty.
# Each `for` is longer than its rate's window, so that a single burst fires nothing.
groups:
  - name: warmroute.serving
    rules:
      - alert: WarmrouteNoBackend
        expr: min by (namespace, job, instance) (warmroute_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} has no backend that can serve.
          runbook: >-
            Open the status page on its admin port, which says why each backend is out. If it lists
            none, check the discovery settings.

      - alert: WarmrouteRequestsFailing
        expr: |
          sum by (namespace, job) (rate(warmroute_errors_total{reason=~"no_backend|backend_failed|backend_silent|unknown_response|internal"}[5m]))
            / (
                sum by (namespace, job) (rate(warmroute_requests_total[5m]))
              + sum by (namespace, job) (rate(warmroute_errors_total[5m]))
            ) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The routers of {{ $labels.job }} answer over 5% of requests with a 5xx.
          runbook: >-
            Split warmroute_errors_total by reason. The router's log has a line for each such
            request, with the backends that it tried; read those engines' logs.

      - alert: WarmrouteReplicaDown
        expr: |
          group by (namespace, job, instance) (up == 0)
            and on (namespace, job, instance) last_over_time(warmroute_open_requests[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.instance }} no longer answers on its admin port.
          runbook: >-
            Read its log, and see whether it was killed for memory. If it runs, check that Prometheus
            is allowed to reach the admin port.

      - alert: WarmrouteReplicaSaturated
        expr: |
          max by (namespace, job, instance) (rate(process_cpu_seconds_total[5m])) > 0.85
            and on (namespace, job, instance) warmroute_open_requests
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.instance }} uses over 85% of a core.
          runbook: Give the router a second core, which turns on workers. If it has them, add replicas.

      - alert: WarmrouteBackendDown
        expr: min by (namespace, job, backend) (warmroute_backend_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} gets no traffic.
          runbook: >-
            The status page says why, unless the engine is asleep. Read the engine's log, or take
            it off the list if it is gone for good. If it still drains, restart it or send
            DELETE /drain.

      - alert: WarmrouteEngineDown
        # A pod that is not ready leaves discovery, and so has no backend_up series.
        expr: |
          group by (namespace, job, instance) (up == 0)
            and on (namespace, job, instance) last_over_time(vllm:num_requests_running[1d])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.instance }} no longer answers.
          runbook: Read its log, and that of its last run if it keeps restarting.

      - alert: WarmrouteBackendFailing
        expr: |
          sum by (namespace, job, backend) (rate(warmroute_replies_total{outcome=~"backend_error|cut"}[5m]))
            / sum by (namespace, job, backend) (rate(warmroute_replies_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} fails over 5% of its requests.
          runbook: >-
            Read the engine's log, and restart it if it is alone in failing. If all backends fail,
            suspect the requests, since vLLM answers 500 when a media URL's server fails.

      - alert: WarmrouteOverloaded
        expr: sum by (namespace, job, reason) (rate(warmroute_errors_total{reason=~"queue_full|memory_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The routers of {{ $labels.job }} answer 429 for {{ $labels.reason }}.
          runbook: >-
            For queue_full, add engines. For memory_full, raise limits.total_body_bytes or add
            router replicas.

      - alert: WarmrouteQueueSlow
        expr: |
          (
              sum by (namespace, job) (rate(warmroute_queue_wait_seconds_count[5m]))
            - sum by (namespace, job) (rate(warmroute_queue_wait_seconds_bucket{le="10.0"}[5m]))
          ) / sum by (namespace, job) (rate(warmroute_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The routers of {{ $labels.job }} hold over 5% of requests for more than 10 s.
          runbook: >-
            The engines are full. If the hit rate fell at the same time, mend that first; otherwise
            add engines.

      - alert: WarmrouteDiscoveryFailing
        expr: sum by (namespace, job, source) (rate(warmroute_discovery_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Discovery by {{ $labels.source }} fails, so the list of servers may be stale.
          runbook: >-
            The router's log names the cause. Check the file's syntax, the DNS name, the pods'
            warmroute/ labels and annotations, or that the service account may list and watch pods.

  - name: warmroute.cache
    rules:
      - alert: WarmrouteRenderFailing
        expr: |
          (
              sum by (namespace, job) (rate(warmroute_render_fallbacks_total{reason!~"rejected|no_route"}[5m]))
            + sum by (namespace, job) (rate(warmroute_background_renders_total{outcome=~"failed|shed"}[5m]))
          ) / (
              sum by (namespace, job) (rate(warmroute_layouts_total{source=~"rendered|failed|content"}[5m]))
            + sum by (namespace, job) (rate(warmroute_background_renders_total[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 25% of the renders of {{ $labels.job }} fail, so hits are estimates.
          runbook: >-
            Split warmroute_render_fallbacks_total by reason. For busy or timeout, add render
            servers; for no_route, start the engines with --enable-scale-out; otherwise run
            warmroute doctor.

      - alert: WarmrouteEventsMissing
        # Encoders and pooling models have no events, and count no prompt tokens either.
        expr: |
          min by (namespace, job, backend) (warmroute_events_live) == 0
            and sum by (namespace, job, backend) (rate(warmroute_prompt_tokens_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No KV events arrive from {{ $labels.backend }}, so its cache is only estimated.
          runbook: >-
            Start the engine with --kv-events-config and the endpoint tcp://*:PORT, and let the
            routers reach that port. warmroute doctor checks both.

      - alert: WarmrouteEventsLost
        expr: sum by (namespace, job, backend) (rate(warmroute_event_batches_lost_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: KV events from {{ $labels.backend }} keep being lost.
          runbook: >-
            Set a replay_endpoint in the engine's --kv-events-config, and let the routers reach that
            port.

      - alert: WarmrouteEventsLate
        # The gauge keeps its last value while an engine is idle.
        expr: |
          max by (namespace, job, backend) (
            warmroute_event_lag_seconds and rate(warmroute_event_batches_total[5m]) > 0
          ) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV events from {{ $labels.backend }} arrive over 2 s late.
          runbook: >-
            Compare the two hosts' clocks first. If they agree, the router is short of CPU or the
            network is slow.

      - alert: WarmroutePredictionsWrong
        expr: |
          sum by (namespace, job, backend) (rate(warmroute_prediction_mismatches_total{cause=~"layout|phantom|missing"}[15m]))
            / sum by (namespace, job, backend) (rate(warmroute_predictions_checked_total[15m])) > 0.1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of predictions for {{ $labels.backend }} are wrong, through layout or index.
          runbook: >-
            Run warmroute doctor. Renderers and engines need the same vLLM version, --model string,
            chat template and media settings, and events need a replay_endpoint.

      - alert: WarmrouteStageFailing
        expr: |
          sum by (namespace, job, stage) (rate(warmroute_stages_total{outcome="failed"}[5m]))
            / sum by (namespace, job, stage) (rate(warmroute_stages_total{outcome!="skipped"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} stage fails, so later stages do its work.
          runbook: >-
            Run warmroute doctor, which checks each role's --ec-transfer-config and
            --kv-transfer-config.

      - alert: WarmrouteHitsGivenUp
        expr: |
          (
              sum by (namespace, job) (rate(warmroute_best_cached_tokens_total[15m]))
            - sum by (namespace, job) (rate(warmroute_predicted_cached_tokens_total[15m]))
          ) / sum by (namespace, job) (rate(warmroute_prompt_tokens_total[15m])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The routers of {{ $labels.job }} give up over 20 points of hit rate.
          runbook: >-
            Check that the policy is cache-aware. If it is, the backends that hold the prefixes are
            too busy to use, so add engines.

      - alert: WarmrouteUnverified
        expr: |
          sum by (namespace, job) (rate(warmroute_verified_prompt_tokens_total[15m]))
            / sum by (namespace, job) (rate(warmroute_prompt_tokens_total[15m])) < 0.01
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Hardly any reply to {{ $labels.job }} reports its hit, so predictions go unchecked.
          runbook: >-
            Start the engines with --enable-prompt-tokens-details, and for streams also with
            --enable-force-include-usage.
