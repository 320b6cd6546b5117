// The nearest point of a set. V is a number or a vector of them.
#pragma once

#include <math.h>

#include "common/scalar.h"

namespace mmext::chamfer {

template <typename V, typename T>
MMEXT_INLINE V squared_distance(V x, V y, const T* point) {
  const V dx = x - point[0], dy = y - point[1];
  return dx * dx + dy * dy;
}

// Whether a distance replaces the least so far. The first minimum stays, and so does the first NaN.
template <typename V>
MMEXT_INLINE auto is_nearer(V distance, V least) {
  return ((distance < least) | (distance != distance)) & (least == least);
}

// Adds to `sum` the gradient, at `point`, of `grad` times its squared distance from `other`.
template <typename T>
MMEXT_INLINE void add_pull(T* sum, T grad, const T* point, const T* other) {
  sum[0] += 2 * grad * (point[0] - other[0]);
  sum[1] += 2 * grad * (point[1] - other[1]);
}

}  // namespace mmext::chamfer
