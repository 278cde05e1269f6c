# Qwen3-8B on four H100s. Each engine keeps 200 GiB of prompts in host memory, which the others
# pull from, and hands its conversations on before it stops.
vllm:
  model: Qwen/Qwen3-8B
  cpuTier: {enabled: true}

engines:
  h100:
    replicas: 4
    maxNumBatchedTokens: 16384
    resources:
      requests: {cpu: 8, memory: 216Gi}
      limits: {nvidia.com/gpu: 1, memory: 224Gi}
