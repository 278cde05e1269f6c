apiVersion: v2
name: warmroute
description: A cache-aware request router for vLLM and SGLang, with optional engines and render servers
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, and for preStop hooks that sleep without a shell.
kubeVersion: ">=1.30.0-0"
