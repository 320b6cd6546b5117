#!/bin/sh
# Succeeds if the extra `cuda` would put a GPU to use: there is one, its driver runs CUDA 13, and
# the build would find no nvcc. The arguments are the environment and the toolkit's usual folder.
set -eu
least_driver=580

[ "${FORCE_CUDA:-}" != 0 ] || exit 1
drivers=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || exit 1
driver=${drivers%%.*}
case $driver in "" | *[!0-9]*) exit 1 ;; esac
if [ "$driver" -lt "$least_driver" ]; then
  echo "The NVIDIA driver is $driver, and CUDA 13 needs $least_driver. PyPI's nvcc and its torch" \
    "from 2.11 on are for CUDA 13. To use this GPU, see \"With a GPU\" in docs/getting_started/install.md." >&2
  exit 1
fi
[ -z "${CUDA_HOME:-}" ] || exit 1
for nvcc in "$1"/lib/python*/site-packages/nvidia/cu*/bin/nvcc nvcc "$2/bin/nvcc"; do
  if command -v "$nvcc" >/dev/null; then exit 1; fi
done
echo "There is a GPU and no CUDA toolkit, so nvcc is installed from PyPI into $1"
