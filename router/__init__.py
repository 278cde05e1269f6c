"""warmroute, a cache-aware request router for vLLM. These modules are not a public API."""
