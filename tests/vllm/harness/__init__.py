"""Installs, starts and stops real vLLM and the router. Shared by the tests and the benchmarks."""
