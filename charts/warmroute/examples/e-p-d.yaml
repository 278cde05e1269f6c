# Qwen3-VL-8B with encoding, prefill and decode on separate GPUs. See docs/engines.md.
# For P/D, remove the encoders. For E/PD, replace the other two pools with a combined one.
vllm:
  model: Qwen/Qwen3-VL-8B-Instruct
  args:
    - --max-model-len=65536
    - '--limit-mm-per-prompt={"image": 16, "video": 0}'
  # Make this ReadWriteMany claim first. vLLM never deletes a file from it.
  embeddingsClaim: embeddings

engines:
  encode:
    role: encode
    replicas: 1
    resources: &one-gpu
      requests: {cpu: 8, memory: 48Gi}
      limits: {nvidia.com/gpu: 1, memory: 64Gi}
    tolerations: &gpu-nodes
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Without an RDMA device in these two pools' resources, NIXL moves the cache over TCP.
  prefill:
    role: prefill
    replicas: 2
    maxNumBatchedTokens: 16384
    resources: *one-gpu
    tolerations: *gpu-nodes
  decode:
    role: decode
    replicas: 2
    resources: *one-gpu
    tolerations: *gpu-nodes

router:
  config:
    # Only the encoders get pixels, and they pull them from the router.
    frontend_decoding: true
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 6Gi}
