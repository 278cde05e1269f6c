#!/usr/bin/env bash
# E/PD: an encoder, and an engine that does the rest.
source "$(dirname "$0")/../common.sh"

export EMBEDDINGS=$scratch
engine encode 8101 0
engine combined 8102 1
router
