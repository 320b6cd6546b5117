// Walking the channels of a channels-last map in vectors, and finishing a layer's results.
#pragma once

#include "common/conv.h"
#include "common/series.h"

namespace mmext {
namespace {

struct Span {
  int64_t first, count;
};

// Part `index` of [0, total), in parts of `size`.
MMEXT_INLINE Span part_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, lesser(size, total - index * size)};
}

// The size of the fewest equal parts that are no longer than `most`.
MMEXT_INLINE int64_t even_part(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// The first `count` lanes of a vector. The others read as zero, and their memory is never touched.
template <typename T>
struct Lanes {
  int count;

#ifdef __AVX512F__
  __attribute__((always_inline)) Vec<T> read(const T* from) const {
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
    if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1 << count) - 1, from);
  }
  __attribute__((always_inline)) void write(T* to, Vec<T> value) const {
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1 << count) - 1, value);
  }
#else
  __attribute__((always_inline)) Vec<T> read(const T* from) const {
    return __builtin_expect(count == kLanes<T>, 1) ? load<Vec<T> >(from) : read_some(from, count);
  }
  __attribute__((always_inline)) void write(T* to, Vec<T> value) const {
    __builtin_expect(count == kLanes<T>, 1) ? store(to, value) : write_some(to, value, count);
  }
  __attribute__((noinline, cold)) static Vec<T> read_some(const T* from, int count) {
    Vec<T> value = {};
    __builtin_memcpy(&value, from, count * sizeof(T));
    return value;
  }
  __attribute__((noinline, cold)) static void write_some(T* to, Vec<T> value, int count) {
    __builtin_memcpy(to, &value, count * sizeof(T));
  }
#endif

  // Elements from `at` on of an array that may be null.
  __attribute__((always_inline)) Vec<T> read_or(const void* from, int64_t at, T otherwise) const {
    return from ? read(static_cast<const T*>(from) + at) : splat(otherwise);
  }
};

// Calls step(i, lanes) over [0, count), a vector at a time.
template <typename T, typename Step>
MMEXT_INLINE void for_vectors(int64_t count, const Step& step) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    step(i, Lanes<T>{int(lesser<int64_t>(kLanes<T>, count - i))});
  }
}

template <typename T>
MMEXT_INLINE Vec<T> sigmoid(Vec<T> x) {
  const Vec<T> small = Series<T>::exp(-magnitude(x));
  return (x < 0 ? small : splat<T>(1)) / (1 + small);
}

// The epilogue of a vector of channels. A NaN stays one, as in torch.
template <typename T>
struct Finish {
  Lanes<T> lanes;
  Vec<T> scale, shift;
  const T* residual;
  Activation activation;

  Finish(const Epilogue& e, int64_t channel, Lanes<T> lanes)
      : lanes(lanes),
        scale(lanes.read_or(e.scale, channel, 1)),
        shift(lanes.read_or(e.shift, channel, 0)),
        residual(static_cast<const T*>(e.residual)),
        activation(e.activation) {}

  __attribute__((always_inline)) void operator()(Vec<T> x, T* output, int64_t at) const {
    x = x * scale + shift;
    if (residual) x += lanes.read(residual + at);
    if (activation == Activation::kRelu) x = greater(Vec<T>{}, x);
    if (activation == Activation::kSilu) x *= sigmoid<T>(x);
    lanes.write(output + at, x);
  }
};

}  // namespace
}  // namespace mmext
