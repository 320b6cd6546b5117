#!/usr/bin/env bash
# `mmext train` on N processes. NNODES, NODE_RANK, MASTER_ADDR and PORT are as in MMDetection.
set -e
source "$(dirname -- "$(readlink -f -- "$0")")/dist_launch.sh"
launch "CONFIG N [arguments of mmext train]" train.py "$2" "$1" "${@:3}"
