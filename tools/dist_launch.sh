# shellcheck shell=bash
# What dist_train.sh and dist_test.sh share. They source this file.

# launch USAGE SCRIPT N [ARGUMENT ...] becomes torchrun, with N processes of SCRIPT on this machine.
launch() {
    local usage=$1 script=$2 processes=$3 tools torchrun
    shift 3
    if ! [[ $processes =~ ^([1-9][0-9]*|auto|cpu|gpu)$ ]]; then
        echo "usage: $0 $usage" >&2
        echo "N is the number of processes on this machine${processes:+, not '$processes'}." >&2
        exit 2
    fi
    tools=$(dirname -- "${BASH_SOURCE[0]}")
    # The active environment's, or else that of the one that `make` sets up.
    if ! torchrun=$(command -v torchrun || command -v "$tools/../.venv/bin/torchrun"); then
        echo "$0: torchrun is not on the PATH. Activate the environment that has mmext." >&2
        exit 127
    fi
    # gloo would listen on the address of the host's name, which one machine has no need of.
    if [[ ${NNODES:-1} == 1 && $OSTYPE == linux* ]]; then
        export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
    fi
    exec "$torchrun" \
        --nnodes="${NNODES:-1}" \
        --node-rank="${NODE_RANK:-0}" \
        --master-addr="${MASTER_ADDR:-127.0.0.1}" \
        --master-port="${PORT:-29500}" \
        --nproc-per-node="$processes" \
        "$tools/$script" --launcher pytorch "$@"
}
