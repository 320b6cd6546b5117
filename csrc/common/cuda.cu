#include "common/cuda.cuh"

namespace mmext::gpu {

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream.handle), &status),
        "asking whether a graph is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace mmext::gpu
