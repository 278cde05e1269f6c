global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: warmroute
    static_configs:
      - targets: ["router:9090"]
  # The simulated engines share the router's address. Put your own engines here.
  - job_name: vllm
    static_configs:
      - targets: ["router:8001", "router:8002"]
