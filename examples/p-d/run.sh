#!/usr/bin/env bash
# P/D: a prefiller and a decoder.
source "$(dirname "$0")/../common.sh"

engine prefill 8101 0
engine decode 8102 1
router
