// The cells that a bin of RoI pooling covers.
#pragma once

#include <math.h>

#include "common/roi.h"

namespace mmext::roi::pool {

// One side of a RoI, in cells.
struct Side {
  double start, length;
};

// `rounded` is torchvision's convention, and otherwise it is MMCV's.
MMEXT_INLINE Side side_of(double from, double to, double scale, bool rounded) {
  if (!rounded) return {from * scale, (to + 1 - from) * scale};
  const auto nearest = [&](double v) { return ::round(v * scale + ::copysign(kSlack, v)); };
  return {nearest(from), greater(nearest(to) - nearest(from) + 1, 1.0)};
}

struct Span {
  int32_t begin, end;
};

MMEXT_INLINE Span span_of(const Side& side, int64_t bin, int64_t bins, int64_t size) {
  if (!(side.length > 0)) return {0, 0};
  const auto edge = [&](int64_t i) { return side.start + double(i) * side.length / double(bins); };
  return {int32_t(clamp(::floor(edge(bin) + kSlack), 0.0, double(size))),
          int32_t(clamp(::ceil(edge(bin + 1) - kSlack), 0.0, double(size)))};
}

// An element came from the cell at its index.
struct AtIndex {
  template <typename A>
  MMEXT_INLINE Cells<A, 1> of(const Shape& s, const int32_t* indices, int64_t roi, int64_t channel,
                              int64_t bin) {
    const int32_t index = indices[pooled_at(s, s.channels, roi, channel, bin)];
    return {{index < s.cells ? index : -1}, {1}};
  }
};

}  // namespace mmext::roi::pool
