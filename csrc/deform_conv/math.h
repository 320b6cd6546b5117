// Where a tap of a deformable convolution samples the map, and the bilinear arithmetic.
#pragma once

#include <math.h>

#include "deform_conv/kernel.h"

namespace mmext::deform {

template <typename T>
struct Sample {
  // The four cells round the point, in row order, as y * width + x. Off the map a cell is -1 and
  // counts as zero.
  int32_t cells[4];
  // How far the point lies below and to the right of the first cell, in [0, 1]. Both are NaN for a
  // NaN offset, and carry it into everything that uses the sample.
  T down, right;
};

// The tap's own cell (y, x), moved by (dy, dx). Whole cells are added as integers: a sum in T would
// lose the offset's low bits on a large map.
template <typename T>
MMEXT_INLINE Sample<T> locate(int64_t y, int64_t x, T dy, T dx, int64_t height, int64_t width) {
  if (dy != dy || dx != dx) return {{-1, -1, -1, -1}, T(NAN), T(NAN)};
  const Sample<T> nowhere = {{-1, -1, -1, -1}, 0, 0};
  if (greater(magnitude(dy), magnitude(dx)) > T(1e18)) return nowhere;
  const auto floor_of = [](T v) { return int64_t(v) - (T(int64_t(v)) > v); };
  const int64_t whole_y = floor_of(dy), whole_x = floor_of(dx);
  const int64_t top = y + whole_y, left = x + whole_x;
  const T down = dy - T(whole_y), right = dx - T(whole_x);
  // As in MMCV, a point exactly one cell before the map is off it, and has no gradient.
  if (top < (down > 0 ? -1 : 0) || top >= height || left < (right > 0 ? -1 : 0) || left >= width) {
    return nowhere;
  }
  const bool has_top = top >= 0, has_bottom = top + 1 < height;
  const bool has_left = left >= 0, has_right = left + 1 < width;
  const int64_t first = top * width + left;
  return {
      {int32_t(has_top && has_left ? first : -1), int32_t(has_top && has_right ? first + 1 : -1),
       int32_t(has_bottom && has_left ? first + width : -1),
       int32_t(has_bottom && has_right ? first + width + 1 : -1)},
      down,
      right};
}

// One tap of one output pixel, in one deformable group.
template <typename T>
struct Point {
  Sample<T> sample;
  T mask;
  int32_t image;
};

// A tap's number, and its cell for the first output pixel.
struct Tap {
  int64_t number, y, x;
};

MMEXT_INLINE Tap tap_of(const Layout& l, int64_t number) {
  return {number, number / l.kernel_w * l.dilation_h - l.pad_h,
          number % l.kernel_w * l.dilation_w - l.pad_w};
}

template <typename T>
MMEXT_INLINE Point<Sum<T>> locate_point(const Layout& l, const Slab<T>& slab, int64_t deform_group,
                                        const Tap& tap, int64_t image, int64_t y, int64_t x) {
  const int64_t plane = (image * l.deform_groups + deform_group) * l.taps + tap.number;
  const int64_t pixel = y * l.out_width + x;
  const Sum<T>* const dy = slab.offset + 2 * plane * l.pixels + pixel;
  return {locate(y * l.stride_h + tap.y, x * l.stride_w + tap.x, dy[0], dy[l.pixels], l.height,
                 l.width),
          slab.mask ? slab.mask[plane * l.pixels + pixel] : 1, int32_t(image)};
}

template <typename T>
struct PointGradient {
  T dy, dx, mask;
};

template <typename T>
MMEXT_INLINE void store_gradient(const Layout& l, const Slab<T>& slab, int64_t deform_group,
                                 int64_t tap, int64_t image, int64_t pixel,
                                 const PointGradient<Sum<T>>& gradient) {
  const int64_t plane = (image * l.deform_groups + deform_group) * l.taps + tap;
  if (slab.grad_mask) slab.grad_mask[plane * l.pixels + pixel] = gradient.mask;
  if (!slab.grad_offset) return;
  slab.grad_offset[2 * plane * l.pixels + pixel] = gradient.dy;
  slab.grad_offset[(2 * plane + 1) * l.pixels + pixel] = gradient.dx;
}

template <typename T>
struct Weights {
  T of[4];
};

template <typename T>
MMEXT_INLINE Weights<T> weights_of(const Sample<T>& s, T scale) {
  const T upper = (1 - s.down) * scale, lower = s.down * scale;
  return {{upper * (1 - s.right), upper * s.right, lower * (1 - s.right), lower * s.right}};
}

// V is T or a vector of T, over channels; `v` holds the values of the four cells.
template <typename T, typename V>
MMEXT_INLINE V blend(const Weights<T>& w, const V (&v)[4]) {
  return w.of[0] * v[0] + w.of[1] * v[1] + w.of[2] * v[2] + w.of[3] * v[3];
}

template <typename T, typename V>
MMEXT_INLINE V slope_down(const Sample<T>& s, const V (&v)[4]) {
  return (1 - s.right) * (v[2] - v[0]) + s.right * (v[3] - v[1]);
}

template <typename T, typename V>
MMEXT_INLINE V slope_right(const Sample<T>& s, const V (&v)[4]) {
  return (1 - s.down) * (v[1] - v[0]) + s.down * (v[3] - v[2]);
}

}  // namespace mmext::deform
