// Vectors, scratch memory and threads for a file that is built once per instruction set.
//
// Such a file must not use inline code from the standard library: the linker keeps one copy of it,
// perhaps the one with instructions that this machine lacks.
#pragma once

#include "common/cpu.h"
#include "common/scalar.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace mmext {
namespace {

// The build names the variant. Its vectors are the compiler's, so any width builds for any CPU.
constexpr Isa kIsa = Isa::MMEXT_ISA;
constexpr int kVectorBytes = kIsa == Isa::kAvx512 ? 64 : kIsa == Isa::kAvx2 ? 32 : 16;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <typename T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <typename V, typename T>
MMEXT_INLINE V load(const T* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <typename V, typename T>
MMEXT_INLINE void store(T* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <typename T>
MMEXT_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <typename T>
MMEXT_INLINE T sum_lanes(Vec<T> v) {
  T sum = 0;
  for (int i = 0; i < kLanes<T>; ++i) sum += v[i];
  return sum;
}

// Bit i is set where lane i of a comparison's result is true.
template <typename Mask>
MMEXT_INLINE unsigned bits(Mask mask) {
  constexpr int kBytes = sizeof(Mask), kLaneBytes = sizeof(mask[0]);
#ifdef __AVX512DQ__
  if constexpr (kBytes == 64 && kLaneBytes == 4) return _mm512_movepi32_mask((__m512i)mask);
  if constexpr (kBytes == 64 && kLaneBytes == 8) return _mm512_movepi64_mask((__m512i)mask);
#endif
#ifdef __AVX__
  if constexpr (kBytes == 32 && kLaneBytes == 4) return _mm256_movemask_ps((__m256)mask);
  if constexpr (kBytes == 32 && kLaneBytes == 8) return _mm256_movemask_pd((__m256d)mask);
#endif
#ifdef __SSE2__
  if constexpr (kBytes == 16 && kLaneBytes == 4) return _mm_movemask_ps((__m128)mask);
  if constexpr (kBytes == 16 && kLaneBytes == 8) return _mm_movemask_pd((__m128d)mask);
#endif
  unsigned result = 0;
  for (int i = 0; i < kBytes / kLaneBytes; ++i) result |= unsigned(mask[i] != 0) << i;
  return result;
}

// Calls step(i, V{}) over [0, count): V is a vector while a whole one fits, then T.
template <typename T, typename Step>
MMEXT_INLINE void for_lanes(int64_t count, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) step(i, Vec<T>{});
  for (; i < count; ++i) step(i, T{});
}

// Uninitialised scratch memory.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(allocate(count * sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_parallel(count, greater<int64_t>(grain, 1), call, &body);
}

}  // namespace
}  // namespace mmext
