// Stands in for the toolkit's header, so that a C++ compiler builds the .cu files for the host.
// scheduler.cpp runs their threads. Only what the kernels use is here.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
// This turns `extern __shared__ unsigned char dynamic_shared[]` into a pointer to the block's
// memory.
#define __shared__
#define dynamic_shared (*block_memory)

struct dim3 {
  explicit dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaFuncAttributes {};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = void*;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch configuration"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status);

namespace shim {
cudaError_t run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& body);
// Waits for the whole warp, and returns what each of its lanes gave.
const uint64_t* exchange(unsigned mask, uint64_t mine);
}  // namespace shim

template <typename Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  static_assert(sizeof(Arguments) <= 4096);
  return shim::run_grid(grid, block, shared_bytes,
                        [&] { kernel(*static_cast<Arguments*>(arguments[0])); });
}

void __syncthreads();
inline void __syncwarp() { shim::exchange(0xffffffffu, 0); }

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* const votes = shim::exchange(mask, vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane]) << lane;
  return result;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  uint64_t raw = 0;
  std::memcpy(&raw, &value, sizeof(T));
  std::memcpy(&value, shim::exchange(mask, raw) + (threadIdx.x % 32 ^ flip), sizeof(T));
  return value;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// Threads take turns only at barriers, so these are atomic as they stand.
template <typename T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

inline unsigned long long atomicMax(unsigned long long* address, unsigned long long value) {
  const unsigned long long old = *address;
  if (value > old) *address = value;
  return old;
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  const unsigned old = *address;
  *address = old | value;
  return old;
}
