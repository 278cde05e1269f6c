"""Every cache layout and fault that a CPU engine can show: `make test-vllm-full`."""
