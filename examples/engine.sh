#!/usr/bin/env bash
# Runs `vllm serve` with the flags that a role needs. Later flags beat these.
#
#   engine.sh encode|prefill|decode|combined MODEL --port PORT [more of vLLM's flags]
#
# EMBEDDINGS  a folder that the encoder writes, and the other engines read
# VLLM        the program to run, by default `vllm`
set -euo pipefail

fail() { echo "engine.sh: $1" >&2; exit 2; }
(($# >= 2)) || fail "usage: engine.sh ROLE MODEL [vllm flags]"
role=$1 model=$2
shift 2

share_embeddings() {
  flags+=(--ec-transfer-config '{"ec_connector": "ECExampleConnector", "ec_role": "'"$1"'",
    "ec_connector_extra_config": {"shared_storage_path": "'"$EMBEDDINGS"'"}}')
}
share_kv() {
  flags+=(--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "'"$1"'"}')
}

# What the router needs of every engine that has a KV cache.
flags=(--enable-scale-out --enable-prompt-tokens-details --kv-events-config
  '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}')

case $role in
  encode)
    [[ ${EMBEDDINGS:-} ]] || fail "an encoder needs EMBEDDINGS, a folder to write to"
    flags=(--no-enable-prefix-caching)
    share_embeddings ec_producer
    ;;
  prefill) share_kv kv_producer ;;
  decode) share_kv kv_consumer ;;
  combined) ;;
  *) fail "the role must be encode, prefill, decode or combined, not '$role'" ;;
esac
# A decoder too: after a preemption it computes the prompt again, and it may have no pixels.
if [[ $role != encode && ${EMBEDDINGS:-} ]]; then share_embeddings ec_consumer; fi

exec "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 "${flags[@]}" "$@"
