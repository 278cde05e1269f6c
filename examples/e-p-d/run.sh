#!/usr/bin/env bash
# E/P/D: an encoder, a prefiller and a decoder.
source "$(dirname "$0")/../common.sh"

export EMBEDDINGS=$scratch
engine encode 8101 0
engine prefill 8102 1
engine decode 8103 2
router
