# Routers as the endpoint picker of a Gateway, with a pool of vLLM pods that something else runs.
picker:
  enabled: true
  gateway: {name: inference-gateway}

discovery:
  selector: app=vllm
  port: 8000
