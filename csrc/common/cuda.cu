// Queries about the current GPU, for Python.
#include "common/cuda.cuh"

namespace mmext::gpu {
namespace {

__global__ void probe_kernel() {}

}  // namespace

#pragma GCC visibility push(default)

// Null if the kernels can run there. Otherwise the driver is too old, or the build lacks this GPU's
// architecture.
extern "C" const char* mmext_gpu_problem() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  (void)cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Whether the stream is being recorded into a CUDA graph, when nothing may synchronise.
extern "C" int mmext_is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) (void)cudaGetLastError();
  return status != cudaStreamCaptureStatusNone;
}

#pragma GCC visibility pop

}  // namespace mmext::gpu
