"""warmroute, a cache-aware request router for vLLM and SGLang. Its modules are no public API."""
