// The order of scores, the overlap of two horizontal boxes, and bounds on that of two
// quadrilaterals. V is a number or a vector of them.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "common/geometry.h"
#include "common/polygon.h"

namespace mmext::nms {

template <typename T>
using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
template <typename T>
using SignedKey = std::make_signed_t<Key<T>>;
template <typename T>
constexpr Key<T> kSignBit = Key<T>(1) << (8 * sizeof(T) - 1);

// A sort key that increases as the score decreases, and is largest for NaN.
template <typename T>
MMEXT_INLINE Key<T> rank_key(T score) {
  if (score != score) return ~Key<T>(0);
  score += T(0);  // -0 ties with 0.
  Key<T> raw;
  memcpy(&raw, &score, sizeof(raw));
  return raw & kSignBit<T> ? raw : ~raw ^ kSignBit<T>;
}

// Half of each coordinate, so that no side overflows. `scale_x` and `scale_y` are powers of two
// that bring the sides near 1, so that no area does either; neither step rounds.
template <typename V>
struct Extent {
  V left, top, right, bottom, scale_x, scale_y;
};

// An extent that intersects no other.
template <typename T>
MMEXT_INLINE Extent<T> no_extent() {
  return {T(INFINITY), T(INFINITY), -T(INFINITY), -T(INFINITY), 1, 1};
}

template <typename T>
MMEXT_INLINE T scale_of(T side) {
  constexpr int kLargest = sizeof(T) == sizeof(float) ? 126 : 1022;
  int exponent = 0;
  ::frexp(double(side), &exponent);
  return T(::ldexp(1.0, clamp(-exponent, -kLargest, kLargest)));
}

// `box` is (x1, y1, x2, y2), and a side is x2 - x1 + offset long.
template <typename T>
MMEXT_INLINE Extent<T> make_extent(const T* box, T offset) {
  const T left = box[0] / 2, top = box[1] / 2;
  const T right = (box[2] + offset) / 2, bottom = (box[3] + offset) / 2;
  const T w = right - left, h = bottom - top;
  if (!(w > 0 && h > 0 && is_finite(w) && is_finite(h))) return no_extent<T>();
  return {left, top, right, bottom, scale_of(w), scale_of(h)};
}

template <typename V>
MMEXT_INLINE auto extents_meet(const Extent<V>& a, const Extent<V>& b) {
  return (a.left < b.right) & (b.left < a.right) & (a.top < b.bottom) & (b.top < a.bottom);
}

// IoU, for extents that intersect.
template <typename V>
MMEXT_INLINE V extent_overlap(const Extent<V>& a, const Extent<V>& b) {
  const auto area = [&](V left, V top, V right, V bottom) {
    return ((right - left) * a.scale_x) * ((bottom - top) * a.scale_y);
  };
  const V shared = area(greater(a.left, b.left), greater(a.top, b.top), lesser(a.right, b.right),
                        lesser(a.bottom, b.bottom));
  const V both = area(a.left, a.top, a.right, a.bottom) + area(b.left, b.top, b.right, b.bottom);
  return clamp(shared / (both - shared), V{}, V{} + 1);
}

// What rules out most pairs of quadrilaterals before they are clipped. A thin one that lies askew
// has a large envelope, so `box` encloses it along its longest side.
template <typename V>
struct QuadBounds {
  poly::Envelope<V> envelope;
  Frame<V> box;  // It has no radius.
  V area;        // at most the true one
};

template <typename T>
MMEXT_INLINE QuadBounds<T> no_quad() {
  return {poly::no_envelope<T>(), {0, 0, 0, 0, 0, 1, 0}, 0};
}

template <typename T>
MMEXT_INLINE QuadBounds<T> make_quad_bounds(const T* xy) {
  using poly::Point, poly::point_at;
  const poly::Envelope<T> envelope = poly::envelope_of<4>(xy);
  if (is_broken(envelope)) return no_quad<T>();
  const Point p[4] = {point_at(xy, 0), point_at(xy, 1), point_at(xy, 2), point_at(xy, 3)};
  // Where two sides cross, this is too little, and may be 0.
  const double area = magnitude(cross(p[2] - p[0], p[3] - p[1])) / 2;
  if (area == 0 && poly::make_quad(xy).area == 0) return no_quad<T>();

  Point side = p[0] - p[3];
  for (int i = 0; i < 3; ++i) {
    const Point next = p[i + 1] - p[i];
    const bool longer = dot(next, next) > dot(side, side);
    side = {longer ? next.x : side.x, longer ? next.y : side.y};
  }
  const double length = ::sqrt(dot(side, side));
  const Point along = length > 1e-140 ? side * (1 / length) : Point{1, 0};
  const Point middle = (p[0] + p[1] + p[2] + p[3]) * 0.25;
  // The sides are measured from the rounded centre and axis, so that the box does enclose it.
  const T x = T(middle.x), y = T(middle.y), cos = T(along.x), sin = T(along.y);
  double half_w = 0, half_h = 0;
  for (const Point corner : p) {
    const Point from = corner - Point{x, y};
    half_w = greater(half_w, magnitude(from.x * cos + from.y * sin));
    half_h = greater(half_h, magnitude(from.y * cos - from.x * sin));
  }
  return {envelope, {x, y, 0, T(half_w), T(half_h + kSlack<double> * half_w), cos, sin}, T(area)};
}

template <typename T, typename V>
MMEXT_INLINE auto quad_iou_at_most(const QuadBounds<V>& a, const QuadBounds<V>& b, T limit) {
  return iou_at_most(a.box, b.box, a.area + b.area, limit);
}

}  // namespace mmext::nms
