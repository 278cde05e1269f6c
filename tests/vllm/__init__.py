"""The router against real vLLM on a CPU: `make test-vllm` and `make test-vllm-full`."""
