# Routers in front of vLLM pods that something else runs, with keys on both sides.
discovery:
  selector: app=vllm
  namespace: inference
  port: 8000

secrets:
  backendApiKey: {name: warmroute-keys, key: backend}
  tenants: {name: warmroute-keys, key: tenants}

router:
  autoscaling: {enabled: true}
