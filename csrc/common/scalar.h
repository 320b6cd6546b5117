// Arithmetic that reads the same on a number, on a CPU vector and in a CUDA thread.
#pragma once

#include <cstdint>

// Internal linkage keeps a copy built for wide vectors from being linked into a narrower variant.
#ifdef __CUDACC__
#define MMEXT_INLINE static __host__ __device__ __forceinline__
#define MMEXT_ON_DEVICE __device__
#else
#define MMEXT_INLINE static inline __attribute__((always_inline))
#define MMEXT_ON_DEVICE
#endif

namespace mmext {

// Only GPU kernels compute on these, and cuda.cuh defines their conversions.
template <bool kBrain>
struct Float16 {
  Float16() = default;
  inline MMEXT_ON_DEVICE Float16(float value);
  inline MMEXT_ON_DEVICE operator float() const;

  uint16_t bits;
};
using Half = Float16<false>;
using BFloat16 = Float16<true>;

// The type in which numbers of type T are summed: double for double, and otherwise float.
template <typename T>
struct SumOf {
  using type = float;
};
template <>
struct SumOf<double> {
  using type = double;
};
template <typename T>
using Sum = typename SumOf<T>::type;

// Both return `b` when either argument is NaN, as the x86 instructions do.
template <typename V>
MMEXT_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <typename V>
MMEXT_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

// A NaN becomes `low`.
template <typename V>
MMEXT_INLINE V clamp(V x, V low, V high) {
  return lesser(greater(x, low), high);
}

template <typename V>
MMEXT_INLINE V magnitude(V x) {
  return greater(x, -x);
}

template <typename T>
MMEXT_INLINE bool is_finite(T x) {
  return x - x == 0;
}

MMEXT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace mmext
