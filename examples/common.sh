# Shared by the run.sh scripts, whose arguments are MODEL [more of vLLM's flags].
set -euo pipefail

(($#)) || { echo "usage: $0 MODEL [vllm flags]" >&2; exit 2; }
arguments=("$@")
example=$(dirname "$0")
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

# engine ROLE PORT GPU
engine() {
  CUDA_VISIBLE_DEVICES=$3 VLLM_NIXL_SIDE_CHANNEL_PORT=$((5600 + $3)) \
    "$example/../engine.sh" "$1" "${arguments[@]}" --port "$2" &
}

# Runs until it, or an engine, ends.
router() {
  warmroute serve --config "$example/router.yaml" &
  wait -n
}
