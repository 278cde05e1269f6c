# docs/deploy.md explains these, and examples/ has whole fleets.

# The start of every object's name. By default it is made from the release's.
fullnameOverride: ""
imagePullSecrets: []

router:
  image:
    # No image is published: build the Dockerfile, and push it to a registry of your own.
    repository: warmroute
    tag: ""  # the chart's appVersion
    pullPolicy: IfNotPresent
  # Any setting of docs/reference.md, except ports, keys and others that have a value here.
  config:
    log_format: json
  port: 8000
  adminPort: 9090
  # How long open requests may take once a pod is told to stop.
  drainSeconds: 600
  replicas: 2
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 60
  # The disruption budget: how many pods may be evicted at once.
  maxUnavailable: 1
  # Processes that relay. 0 gives one for each whole core of the CPU request, and one for a picker.
  workers: 0
  # Bodies may take 1 GiB, and frontend decoding 2 GiB more.
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}
  env: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# With any container here, the router is their sidecar, at http://127.0.0.1:<router.port>.
application:
  containers: []

# It leads to the router, or else to the application's port named `http`.
service:
  type: ClusterIP
  port: 8000
  annotations: {}

serviceAccount:
  # An existing account. By default the chart makes one.
  name: ""
  annotations: {}

# Which pods are backends. Turn it off to use only router.config.backends.
discovery:
  enabled: true
  selector: ""  # by default, the pods that this release runs
  namespace: ""  # by default, the release's
  port: 8000

# Makes the routers the endpoint picker of an InferencePool. See docs/gateway.md.
picker:
  enabled: false
  port: 9002
  # Gateways expect TLS. The certificate is self-signed, unless there is secrets.tls.
  tls: true
  # The Gateway that sends the requests. Its namespace is by default the release's.
  gateway: {name: "", namespace: ""}
  # A pool of yours to follow. Without it, the chart makes a pool of the pods that `discovery`
  # names, and a route to it, with the three values below.
  existingPool: ""
  hostnames: []
  # For a whole reply, where 0s is none. Make it "" for a gateway that takes no timeouts.
  timeout: 0s
  # While no router is ready, the gateway picks by itself. It cannot go with tenants.
  failOpen: false

# Each is the {name, key} of a Secret that you made. The chart never holds a key.
secrets:
  backendApiKey: {}  # given to routers, engines and render servers; needs `tenants`
  tenants: {}  # YAML, such as `search: {api_key: KEY}`
  huggingFaceToken: {}
  tls: {}  # only the {name} of a kubernetes.io/tls Secret, for the router's main port

# What engines and render servers share, so that they agree on tokens and media hashes.
vllm:
  image:
    repository: vllm/vllm-openai
    tag: v0.36.0
    pullPolicy: IfNotPresent
  model: ""
  args: []
  env: []
  volumes: []
  volumeMounts: []
  # Tells the router which images an engine has encoded. vLLM 0.32 lacks the flag.
  encoderEvents: true
  # An existing ReadWriteMany claim for weights. Without it, each new pod downloads them.
  cacheClaim: ""
  # An existing ReadWriteMany claim, through which encoders hand their embeddings on.
  embeddingsClaim: ""
  # Keeps prompts in host memory, and lets engines pull them from each other: see docs/tiers.md.
  # It is for pools with the role combined, and takes the rest of their resources.requests.memory.
  cpuTier:
    enabled: false
    reservedGiBPerGpu: 16  # for vLLM's own processes
  startupSeconds: 1800
  drainSeconds: 600
  # The image's own `vllm` user.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

# What SGLang engines share. They may serve another model than the vLLM engines.
sglang:
  image:
    repository: lmsysorg/sglang
    tag: v1.0.1
    pullPolicy: IfNotPresent
  model: ""
  args: []
  env: []
  volumes: []
  volumeMounts: []
  cacheClaim: ""
  startupSeconds: 1800
  drainSeconds: 600
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

# Pools of engines, by name. Each is a Deployment.
engines: {}
#  main:
#    engine: vllm                # or sglang
#    role: combined              # or encode, prefill or decode
#    replicas: 2                 # leave it out if an autoscaler of yours sets it
#    maxUnavailable: 1
#    maxNumBatchedTokens: 16384  # told to both the engine and the router
#    args: []
#    resources: {limits: {nvidia.com/gpu: 1}}
#    # Also env, podLabels, podAnnotations, nodeSelector, tolerations, affinity,
#    # priorityClassName and runtimeClassName.

# Render servers on CPUs, which take tokenizing and image hashing off the engines.
render:
  enabled: false
  replicas: 2
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 60
  maxUnavailable: 1
  args: []
  # vLLM keeps up to 4 GiB of processed media.
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {memory: 10Gi}
  env: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Closes the admin port, and the chart's engines and render servers. The lists hold NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may reach the Service. Empty means anyone, or with picker.enabled nobody.
  clients: []
  # Who may reach the picker and the engines' HTTP port. Empty means the pods of picker.gateway.
  gateways: []
  # Who may reach the admin port, and the engines' metrics. Empty means nobody.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # These two need the Prometheus Operator, and the labels by which it selects them.
  serviceMonitor:  # for the routers, and a PodMonitor for the chart's engines
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}
