# A router, two simulated engines under load, Prometheus and Grafana. See docs/deploy.md.
name: warmroute

x-simulated: &simulated
  build: .
  restart: unless-stopped
  # A simulated engine publishes its events on loopback only.
  network_mode: service:router

services:
  router:
    build: .
    command: [serve, --host, 0.0.0.0, --admin-host, 0.0.0.0]
    environment:
      WARMROUTE_BACKENDS: ${WARMROUTE_BACKENDS:-http://127.0.0.1:8001,http://127.0.0.1:8002}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9090:9090"]
    restart: unless-stopped
    stop_grace_period: 10m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]

  engine-1:
    <<: *simulated
    command: [engine, --simulated, --host, 0.0.0.0, --port, "8001"]

  engine-2:
    <<: *simulated
    command: [engine, --simulated, --host, 0.0.0.0, --port, "8002"]

  # If it starts before the engines, it ends, and is started again.
  traffic:
    <<: *simulated
    command: [bench, "http://127.0.0.1:8000", --workload, agents, --concurrency, "8", --duration, "3600"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./examples/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./charts/warmroute/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9091:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/cache.json
    volumes:
      - ./examples/compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/warmroute.yaml:ro
      - ./examples/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/warmroute.yaml:ro
      - ./charts/warmroute/files/dashboards:/etc/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
