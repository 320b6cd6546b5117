#!/usr/bin/env bash
# `mmext test` on N processes. NNODES, NODE_RANK, MASTER_ADDR and PORT are as in MMDetection.
set -e
source "$(dirname -- "$(readlink -f -- "$0")")/dist_launch.sh"
launch "CONFIG CHECKPOINT N [arguments of mmext test]" test.py "$3" "$1" "$2" "${@:4}"
