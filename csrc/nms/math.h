// The order of scores, and the overlap of two horizontal boxes. V is a number or a vector of them.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "common/scalar.h"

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

}  // namespace mmext::nms
