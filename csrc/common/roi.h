// Types and helpers shared by the kernels of the RoI operators.
#pragma once

#include "common/scalar.h"

namespace mmext::roi {

// A position this near to a discontinuity counts as on it, so that rounding never decides a tie.
constexpr double kSlack = 1e-9;

// Pooled tensors are [rois, channels, bins] if `planar`, and otherwise [rois, bins, channels]. A
// GPU's maps have the same layout. A CPU's are channels-last, but for the gradient of a maximum.
struct Shape {
  int64_t images, channels, rois, bins_h, bins_w;
  int columns;  // of a RoI, with its batch index
  bool planar;
  int64_t bins = bins_h * bins_w;
  int64_t height = 0, width = 0, cells = 0;  // on_level() fills these in.
};

// The features at one scale, or in a backward pass the sums of their gradient, which start at zero.
struct Level {
  void* map;
  int64_t height, width;
  double scale;
};

// An operator on a single map has a pyramid of one level.
struct Pyramid {
  static constexpr const char* kLetters = "QqQqqdQqqdQqqdQqqdQqqdQqqdQqqdQqqd";

  const int64_t* chosen;  // for each RoI, or null
  int64_t count;
  Level levels[8];
};

template <typename T>
struct Forward {
  Shape s;
  const double* rois;
  Pyramid pyramid;
  T* output;
};

template <typename T>
struct Backward {
  Shape s;
  const double* rois;
  Pyramid pyramid;
  const T* grad_output;
  bool ordered;  // A GPU must then add in a fixed order. A CPU always does.
};

// The level that was chosen for a RoI, or the nearest one that exists.
MMEXT_INLINE int level_of(const Pyramid& pyramid, int64_t roi) {
  return pyramid.chosen ? int(clamp<int64_t>(pyramid.chosen[roi], 0, pyramid.count - 1)) : 0;
}

MMEXT_INLINE Shape on_level(Shape s, const Level& level) {
  s.height = level.height, s.width = level.width, s.cells = level.height * level.width;
  return s;
}

// Where an image of a level starts. The -1 of image_of() gets the first, which it never reads.
template <typename T>
MMEXT_INLINE T* map_of(const Shape& s, const Level& level, int64_t image) {
  const int64_t size = level.height * level.width * s.channels;
  return static_cast<T*>(level.map) + greater<int64_t>(image, 0) * size;
}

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
