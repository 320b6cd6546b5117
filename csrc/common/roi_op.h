// Helpers shared by the entry points of the RoI operators.
#pragma once

#include <algorithm>

#include "common/op.h"
#include "common/roi.h"

namespace mmext::roi {

// images, channels, rois, bins_h, bins_w, columns, planar
using ShapeWords = Sizes<7>;

// Rejects a RoI whose batch index is out of range. A GPU would have to synchronise to check, so
// there such a RoI gives zeros.
inline Shape checked_shape(const Call& call, const ShapeWords& w, const double* rois) {
  const Shape s = {w[0], w[1], w[2], w[3], w[4], int(w[5]), w[6] != 0};
  for (int64_t i = 0; call.isa >= 0 && i < s.rois; ++i) {
    const double* const roi = rois + i * s.columns;
    if (image_of(s, roi) < 0 &&
        std::all_of(roi, roi + s.columns, [](double v) { return is_finite(v); })) {
      refuse(
          "the batch index of each of rois must be 0 or more and below the batch size, %lld, got "
          "%g in row %lld",
          (long long)s.images, roi[0], (long long)i);
    }
  }
  return s;
}

}  // namespace mmext::roi
