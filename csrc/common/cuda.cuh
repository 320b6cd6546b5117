// Kernel launches, and device-side helpers.
//
// Every kernel takes one struct and loops over its tiles, so it is right on a grid of any size.
// Positions in global memory are 64-bit; positions in a tile are int.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/cuda.h"
#include "common/scalar.h"

#define MMEXT_DEVICE static __device__ __forceinline__

namespace mmext {

template <bool kBrain>
inline __device__ Float16<kBrain>::Float16(float value)
    : bits(kBrain ? __bfloat16_as_ushort(__float2bfloat16(value))
                  : __half_as_ushort(__float2half(value))) {}

template <bool kBrain>
inline __device__ Float16<kBrain>::operator float() const {
  return kBrain ? __bfloat162float(__ushort_as_bfloat16(bits))
                : __half2float(__ushort_as_half(bits));
}

}  // namespace mmext

namespace mmext::gpu {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // Clears the error, if it is one that the context survives.
  throw std::runtime_error(std::string("mmext: ") + what +
                           " failed: " + cudaGetErrorString(status));
}

struct Geometry {
  int64_t tiles;
  int threads;
  size_t shared_bytes = 0;
};

// Launches nothing when there are no tiles.
template <typename Arguments>
void launch(const char* what, void (*kernel)(Arguments), Geometry geometry, Stream stream,
            Arguments arguments) {
  constexpr int64_t kMostBlocks = 1 << 20;
  if (geometry.tiles == 0) return;
  void* pointers[] = {&arguments};
  check(cudaLaunchKernel(kernel, dim3(unsigned(lesser(geometry.tiles, kMostBlocks))),
                         dim3(geometry.threads), pointers, geometry.shared_bytes,
                         static_cast<cudaStream_t>(stream.handle)),
        what);
}

// For kernels with a thread per item: `for (i = first_item(); i < count; i += item_stride())`.
constexpr int kThreads = 256;
inline Geometry thread_per_item(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }
MMEXT_DEVICE int64_t first_item() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
MMEXT_DEVICE int64_t item_stride() { return int64_t(gridDim.x) * blockDim.x; }

// The same for kernels with a warp per item.
inline Geometry warp_per_item(int64_t count) { return thread_per_item(count * kWarp); }
MMEXT_DEVICE int64_t first_warp() { return first_item() / kWarp; }
MMEXT_DEVICE int64_t warp_stride() { return item_stride() / kWarp; }

inline int whole_warps(int64_t threads) { return int(ceil_div(threads, kWarp)) * kWarp; }

extern __shared__ __align__(16) unsigned char dynamic_shared[];

template <typename T>
MMEXT_DEVICE T* shared(size_t byte_offset = 0) {
  return reinterpret_cast<T*>(dynamic_shared + byte_offset);
}

// N elements that move in one instruction. By default they are 16 bytes.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kSize = N;
  T at[N];
};

inline bool is_pack_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

// The sum over a warp, in every lane. With fewer `lanes`, a power of two, each run has its own sum.
template <typename T>
MMEXT_DEVICE T warp_sum(T value, int lanes = kWarp) {
#pragma unroll
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

}  // namespace mmext::gpu
