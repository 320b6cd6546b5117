#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "ms_deform_attn/math.h"

namespace mmext::attention {

// A map is one head of one image, and a row is one head of one query. Both are counted through the
// whole batch.
template <typename T>
struct Inputs {
  int64_t images, keys, heads, channels, queries, points;
  Levels levels;
  const T* value;           // [images, keys, heads, channels]
  const Sum<T>* locations;  // [rows, levels, points, 2]
  const Sum<T>* weights;    // [rows, levels, points]
  int64_t rows = images * queries * heads, key_stride = heads * channels;
};

// Where the first key of a map lies in `value`.
template <typename T>
MMEXT_INLINE int64_t first_key(const Inputs<T>& in, int64_t map) {
  return map / in.heads * in.keys * in.key_stride + map % in.heads * in.channels;
}

template <typename T>
MMEXT_INLINE int64_t map_of(const Inputs<T>& in, int64_t row) {
  return row / (in.queries * in.heads) * in.heads + row % in.heads;
}

template <typename T>
MMEXT_INLINE int64_t row_of(const Inputs<T>& in, int64_t map, int64_t query) {
  return (map / in.heads * in.queries + query) * in.heads + map % in.heads;
}

template <typename T>
struct Forward {
  Inputs<T> in;
  T* output;  // [rows, channels]
};

template <typename T>
struct Backward {
  Inputs<T> in;
  const T* grad_output;
  Sum<T>* grad_value;  // It comes filled with zeros.
  Sum<T>*grad_locations, *grad_weights;
  bool in_order;  // whether a GPU must sum in a fixed order
};

// The levels must be good ones.
template <Isa, typename T>
void cpu(const Forward<T>& problem);
template <Isa, typename T>
void cpu(const Backward<T>& problem);

// A bad level makes the output NaN, and the gradients of the locations and weights.
template <typename T>
void cuda(const Forward<T>& problem, gpu::Stream stream);
template <typename T>
void cuda(const Backward<T>& problem, gpu::Stream stream);

}  // namespace mmext::attention
