# Qwen3-VL-8B on four H100s, one engine to a GPU, with render servers on CPUs.
vllm:
  model: Qwen/Qwen3-VL-8B-Instruct
  args:
    - --max-model-len=65536
    # Without video, profiling sets less memory aside and leaves more for the cache.
    - '--limit-mm-per-prompt={"image": 16, "video": 0}'

engines:
  h100:
    replicas: 4
    maxNumBatchedTokens: 16384
    resources:
      requests: {cpu: 8, memory: 48Gi}
      limits: {nvidia.com/gpu: 1, memory: 64Gi}
    # The label of NVIDIA's GPU Operator. Clouds have their own.
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

render:
  enabled: true
  autoscaling: {enabled: true}
