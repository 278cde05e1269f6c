"""Two SmolVLM engines behind the router: `make test-vllm`."""
