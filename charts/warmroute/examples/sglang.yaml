# Two SGLang engines, each on one GPU.
sglang:
  model: Qwen/Qwen3-8B
  args: [--context-length, 32768]

engines:
  main:
    engine: sglang
    replicas: 2
    resources:
      limits: {nvidia.com/gpu: 1}
