// What the kernels of the RoI operators share.
#pragma once

#include "common/scalar.h"

namespace mmext::roi {

// A position this near to a jump counts as on it, so that rounding never decides a tie.
constexpr double kSlack = 1e-9;

// Maps are channels-last. Pooled tensors are [rois, channels, bins] if `planar`, and otherwise
// [rois, bins, channels]; on a GPU they are never planar.
struct Shape {
  int64_t images, channels, height, width, rois, bins_h, bins_w;
  int columns;  // of a RoI, with its batch index
  bool planar;
  int64_t bins = bins_h * bins_w, cells = height * width;
};

template <typename T>
struct Forward {
  using Type = T;
  Shape s;
  const double* rois;
  const T* input;
  T* output;
};

template <typename T>
struct Backward {
  using Type = T;
  Shape s;
  const double* rois;
  const T* grad_output;
  Sum<T>* grad_input;  // Already zero. For a maximum it is planar if the pooled tensors are.
  bool ordered;        // A GPU must then add in a fixed order. A CPU always does.
};

// The image of a RoI, or -1 if a field is not finite or there is no such image.
MMEXT_INLINE int64_t image_of(const Shape& s, const double* roi) {
  for (int i = 0; i < s.columns; ++i) {
    if (!is_finite(roi[i])) return -1;
  }
  return roi[0] >= 0 && roi[0] < double(s.images) ? int64_t(roi[0]) : -1;
}

// The position in a pooled tensor that has `channels` channels.
MMEXT_INLINE int64_t pooled_at(const Shape& s, int64_t channels, int64_t roi, int64_t channel,
                               int64_t bin) {
  return s.planar ? (roi * channels + channel) * s.bins + bin
                  : (roi * s.bins + bin) * channels + channel;
}

// The cells, as y * width + x, that a value came from. There are none if the first is -1.
template <typename A, int kCount>
struct Cells {
  static constexpr int kSize = kCount;
  int32_t cells[kCount];
  A weights[kCount];
};

// Whether a value replaces the best so far. The first maximum stays, and so does the first NaN.
template <typename V>
MMEXT_INLINE auto beats(V value, V best) {
  return ((value <= best) == 0) & (best == best);
}

}  // namespace mmext::roi
