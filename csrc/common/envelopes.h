// SIMD code for polygons: their envelopes (axis-aligned bounding boxes) a vector at a time, and
// four edges at once.
#pragma once

#include "common/frames.h"
#include "common/polygon.h"

namespace mmext::poly {
namespace {

using EdgeVec = Vec<double, (kLanes<double> < 4 ? kLanes<double> : 4)>;

template <typename T>
MMEXT_INLINE Envelope<Vec<T>> splat_envelope(const Envelope<T>& box) {
  return {splat(box.left), splat(box.top), splat(box.right), splat(box.bottom)};
}

}  // namespace
}  // namespace mmext::poly
