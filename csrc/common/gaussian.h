// Two rotated boxes as Gaussians, and the distances between them. V is a double or a vector of
// them.
//
// A box's Gaussian has its half sides as standard deviations. Each is worked on in its own axes, so
// no covariance matrix is formed, and every determinant is a sum of positive terms. That keeps thin
// boxes exact.
#pragma once

#include "common/libm.h"

namespace mmext::gaussian {

// MMRotate's limits: of a side, and of what a square root is taken of.
constexpr double kLeastSide = 1e-7, kMostSide = 1e7, kLeastSquare = 1e-7;

template <typename V>
struct Shape {
  V x, y, half_w, half_h;
  Axis<V> axis;
  V poison;  // 0, or NaN if a field is not finite
};

// `box` is (cx, cy, w, h, angle).
template <typename Math, typename V>
MMEXT_INLINE Shape<V> make_shape(const V* box) {
  const V least = V{} + kLeastSide, most = V{} + kMostSide;
  V poison = {};
  for (int i = 0; i < 5; ++i) poison += box[i] - box[i];
  return {box[0],
          box[1],
          clamp(box[2], least, most) / 2,
          clamp(box[3], least, most) / 2,
          Math::axis(box[4]),
          poison};
}

// A pair as one of its boxes sees it: along that box's side w, and across it.
template <typename V>
struct View {
  V along, across;              // Its variances.
  V other_along, other_across;  // The other box's, in these directions.
  V area;                       // The root of its determinant.
  V u, v;                       // The way from the first box's centre to the second's.
};

template <typename V>
struct Pair {
  View<V> first, second;
  Axis<V> turn;  // From the first box's axis to the second's.
};

template <typename V>
MMEXT_INLINE Pair<V> make_pair(const Shape<V>& a, const Shape<V>& b) {
  const V cos = a.axis.cos * b.axis.cos + a.axis.sin * b.axis.sin;
  const V sin = a.axis.cos * b.axis.sin - a.axis.sin * b.axis.cos;
  const V dx = b.x - a.x, dy = b.y - a.y;
  Pair<V> pair = {{}, {}, {cos, sin}};
  for (int i = 0; i < 2; ++i) {
    const Shape<V>&own = i ? b : a, &other = i ? a : b;
    const V along = other.half_w * other.half_w, across = other.half_h * other.half_h;
    (i ? pair.second : pair.first) = {own.half_w * own.half_w,
                                      own.half_h * own.half_h,
                                      along * (cos * cos) + across * (sin * sin),
                                      along * (sin * sin) + across * (cos * cos),
                                      own.half_w * own.half_h,
                                      dx * own.axis.cos + dy * own.axis.sin,
                                      dy * own.axis.cos - dx * own.axis.sin};
  }
  return pair;
}

// Derivatives by the logarithms of a box's variances, and by its u and v.
template <typename V>
struct Slopes {
  V along, across, u, v;
};

// A function of a pair, with its derivatives. The compiler drops those that are not read.
template <typename V>
struct Term {
  V value;
  Slopes<V> first, second;
  V skew;  // By the squared sine of the turn.
};

template <typename V>
MMEXT_INLINE Slopes<V> scaled(const Slopes<V>& s, V by) {
  return {s.along * by, s.across * by, s.u * by, s.v * by};
}

// The chain rule, for a function of the term with this value and derivative.
template <typename V>
MMEXT_INLINE Term<V> chain(const Term<V>& term, V value, V slope) {
  return {value, scaled(term.first, slope), scaled(term.second, slope), term.skew * slope};
}

// It is constant below kLeastSquare, so that a box which equals its target has a finite gradient.
template <typename Math, typename V>
MMEXT_INLINE Term<V> square_root(const Term<V>& term) {
  const V root = Math::sqrt(greater(V{} + kLeastSquare, term.value));
  return chain(term, root, term.value < kLeastSquare ? V{} : 0.5 / root);
}

// How much a turn matters. It is 0 if either box is square.
template <typename V>
MMEXT_INLINE V elongations(const Pair<V>& p) {
  return (p.first.along - p.first.across) * (p.second.along - p.second.across);
}

// `offset` and `size` are the factors of the two sums in bhattacharyya().
template <typename V>
MMEXT_INLINE Slopes<V> bhattacharyya_slopes(const View<V>& g, V offset, V size) {
  return {g.along * (size * (g.across + g.other_across) + offset * g.v * g.v) - 0.25,
          g.across * (size * (g.along + g.other_along) + offset * g.u * g.u) - 0.25,
          2 * offset * g.across * g.u, 2 * offset * g.along * g.v};
}

// The Bhattacharyya distance B, or as `hellinger` the distance sqrt(1 - exp(-B)), which is one
// minus ProbIoU (Llerena et al. 2021). Here a variance is that of a uniform box, a third of the
// usual.
template <typename Math, typename V>
MMEXT_INLINE Term<V> bhattacharyya(const Pair<V>& p, bool hellinger) {
  const View<V>&a = p.first, &b = p.second;
  // The determinant of the summed covariances, and their adjugate's form of the offset.
  const V size = a.along * (a.across + a.other_across) + a.across * a.other_along + b.area * b.area;
  const V offset =
      (a.across * a.u * a.u + a.along * a.v * a.v) + (b.across * b.u * b.u + b.along * b.v * b.v);
  const V inverse = 1 / size, by_offset = 0.75 * inverse, apart = by_offset * offset;
  const V by_size = (0.5 - apart) * inverse, alike = 4 * a.area * b.area * inverse;
  Term<V> term = {apart, bhattacharyya_slopes(a, by_offset, by_size),
                  bhattacharyya_slopes(b, by_offset, by_size), by_size * elongations(p)};
  if (hellinger) {
    const V shared = Math::exp(-apart) * Math::sqrt(alike);
    return square_root<Math>(chain(term, 1 - shared, shared));
  }
  term.value -= Math::log(alike) / 2;
  return term;
}

}  // namespace mmext::gaussian
