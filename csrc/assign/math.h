// The rule of MMDetection's MaxIoUAssigner, and its IoU of horizontal boxes. V is a number or a
// vector of numbers.
#pragma once

#include <math.h>

#include "assign/kernel.h"
#include "common/scalar.h"

namespace mmext::assign {

constexpr int64_t kLeftOut = -1, kBackground = 0;

template <typename V>
struct Upright {
  V left, top, right, bottom, area;
};

// The assigner finds ties with ==, so this must round as bbox_overlaps does, to the last bit. Each
// product therefore goes through a minimum or maximum, which keeps it from being fused into an FMA.
// The one here also makes a box with a NaN in it overlap nothing.
template <typename T>
MMEXT_INLINE Upright<T> make_upright(const T* box) {
  const T area = lesser((box[2] - box[0]) * (box[3] - box[1]), T(INFINITY));
  return {box[0], box[1], box[2], box[3], area};
}

template <typename T, typename V>
MMEXT_INLINE V upright_overlap(const Upright<V>& a, const Upright<V>& b) {
  const V w = greater(lesser(a.right, b.right) - greater(a.left, b.left), V{});
  const V h = greater(lesser(a.bottom, b.bottom) - greater(a.top, b.top), V{});
  const V shared = greater(w * h, V{});
  return greater(shared / greater(a.area + b.area - shared, V{} + T(1e-6)), V{});
}

// An anchor's match before any object claims it. `nearest` is the first object with IoU `best`.
template <typename T>
MMEXT_INLINE int64_t match_of(const Rule<T>& rule, bool has_objects, T best, int64_t nearest) {
  if (!has_objects) return kBackground;
  if (best >= rule.positive) return nearest + 1;
  return best >= rule.negative_low && best < rule.negative_high ? kBackground : kLeftOut;
}

}  // namespace mmext::assign
