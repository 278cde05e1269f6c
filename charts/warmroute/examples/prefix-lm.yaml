# A prefix-LM model attends both ways within an image, so each image must fit one step.
# The router sends a request only to engines whose steps hold its largest item.
vllm:
  model: google/gemma-3-12b-it
  args: [--max-model-len=32768]

secrets:
  # The model is gated.
  huggingFaceToken: {name: hugging-face, key: token}

router:
  config:
    models:
      google/gemma-3-12b-it: {prefix_lm: true}

engines:
  main:
    replicas: 2
    # `warmroute doctor --model MODEL` prints the least that a model needs.
    maxNumBatchedTokens: 8192
    resources:
      requests: {cpu: 8, memory: 48Gi}
      limits: {nvidia.com/gpu: 1, memory: 64Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
