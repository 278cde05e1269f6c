"""The local engine: vLLM's wire and cache rules, for tests and demos without a GPU."""
