// The overlap of two rotated boxes. V is a number or a vector of numbers.
//
// Box B is moved into box A's frame, where A is the rectangle |x| <= a.half_w, |y| <= a.half_h.
// Clamping B's outline to that rectangle gives a curve that encloses exactly the shared region, so
// the shared area is the integral of clamp(x) d clamp(y) round B's four edges. That is continuous
// in both boxes, and needs no branch, sort or vertex list.
#pragma once

#include <math.h>

#include "common/scalar.h"

namespace mmext {

// The per-box values that a pair needs, precomputed once.
//
// `radius` is that of the bounding circle. It is NaN for a box that overlaps nothing, and infinite
// for one whose size is out of range for fast_overlap().
template <typename V>
struct Frame {
  V x, y, radius, half_w, half_h, cos, sin;
};

// B's centre and direction as seen from A.
template <typename V>
struct Pose {
  V x, y, cos, sin;
};

// `box` is (cx, cy, w, h, angle). `turn` is 1 for clockwise angles and -1 for the others.
template <typename T>
MMEXT_INLINE Frame<T> make_frame(const T* box, T turn) {
  const T w = box[2], h = box[3];
  bool valid = w > 0 && h > 0;
  for (int i = 0; i < 5; ++i) valid = valid && is_finite(box[i]);
  if (!valid) return {0, 0, T(NAN), 0, 0, 1, 0};
  const bool in_range = lesser(w, h) >= T(1e-12) && greater(w, h) <= T(1e12);
  const T angle = turn * box[4];
  // The margin keeps rounding from separating two bounding circles whose boxes share a corner's
  // tip.
  const T radius = in_range ? T(0.50001 * ::sqrt(double(w * w + h * h))) : T(INFINITY);
  if constexpr (sizeof(T) == sizeof(float)) {
    return {box[0], box[1], radius, w / 2, h / 2, ::cosf(angle), ::sinf(angle)};
  } else {
    return {box[0], box[1], radius, w / 2, h / 2, ::cos(angle), ::sin(angle)};
  }
}

template <typename V>
MMEXT_INLINE auto circles_meet(const Frame<V>& a, const Frame<V>& b) {
  const V dx = b.x - a.x, dy = b.y - a.y, reach = a.radius + b.radius;
  return dx * dx + dy * dy <= reach * reach;
}

template <typename V>
MMEXT_INLINE Pose<V> relative_pose(const Frame<V>& a, const Frame<V>& b) {
  const V dx = b.x - a.x, dy = b.y - a.y;
  return {dx * a.cos + dy * a.sin, dy * a.cos - dx * a.sin, a.cos * b.cos + a.sin * b.sin,
          a.cos * b.sin - a.sin * b.cos};
}

// The separating axis test: whether no side of either box separates the two. This makes the overlap
// of disjoint boxes exactly 0.
template <typename V>
MMEXT_INLINE auto boxes_meet(const Frame<V>& a, const Frame<V>& b, const Pose<V>& p) {
  const V c = magnitude(p.cos), s = magnitude(p.sin);
  return (magnitude(p.x) < a.half_w + c * b.half_w + s * b.half_h) &
         (magnitude(p.y) < a.half_h + s * b.half_w + c * b.half_h) &
         (magnitude(p.x * p.cos + p.y * p.sin) < b.half_w + c * a.half_w + s * a.half_h) &
         (magnitude(p.y * p.cos - p.x * p.sin) < b.half_h + s * a.half_w + c * a.half_h);
}

// The integral of clamp(x) d clamp(y) along the line through (x, y) with dx/dy = slope, between two
// heights that are already clamped.
template <typename V>
MMEXT_INLINE V edge_integral(V x, V y, V slope, V y_from, V y_to, V half_w) {
  const V x_from = x + (y_from - y) * slope, x_to = x + (y_to - y) * slope;
  const V from = clamp(x_from, -half_w, half_w), to = clamp(x_to, -half_w, half_w);
  // clamp(x) is constant at `from`, ramps, then is constant at `to`. `middle` is the fraction of
  // the way at which the ramp is half done. It is 0/0 only if there is no ramp, and then any number
  // will do.
  const V middle = clamp(((from + to) * 0.5f - x_from) / (x_to - x_from), V{}, V{} + 1);
  return (y_to - y_from) * (to - (to - from) * middle);
}

template <typename V>
MMEXT_INLINE V shared_area(const Frame<V>& a, const Frame<V>& b, const Pose<V>& p) {
  const V ux = b.half_w * p.cos, uy = b.half_w * p.sin;
  const V vx = -b.half_h * p.sin, vy = b.half_h * p.cos;
  const V x0 = p.x - (ux + vx), x1 = p.x + (ux - vx), x2 = p.x + (ux + vx), x3 = p.x - (ux - vx);
  const V y0 = p.y - (uy + vy), y1 = p.y + (uy - vy), y2 = p.y + (uy + vy), y3 = p.y - (uy - vy);
  const V c0 = clamp(y0, -a.half_h, a.half_h), c1 = clamp(y1, -a.half_h, a.half_h);
  const V c2 = clamp(y2, -a.half_h, a.half_h), c3 = clamp(y3, -a.half_h, a.half_h);
  // A horizontal edge adds nothing, as long as its slope is finite.
  const V steepest = V{} + 1e20f;
  const V along = clamp(p.cos / p.sin, -steepest, steepest);
  const V across = clamp(-p.sin / p.cos, -steepest, steepest);
  return (edge_integral(x0, y0, along, c0, c1, a.half_w) +
          edge_integral(x2, y2, along, c2, c3, a.half_w)) +
         (edge_integral(x1, y1, across, c1, c2, a.half_w) +
          edge_integral(x3, y3, across, c3, c0, a.half_w));
}

// IoU, or with `over_first` IoF (intersection over A's area), for boxes that intersect. It lies in
// [0, 1].
template <typename V>
MMEXT_INLINE V fast_overlap(const Frame<V>& a, const Frame<V>& b, const Pose<V>& p,
                            bool over_first) {
  const V area_a = 4 * a.half_w * a.half_h, area_b = 4 * b.half_w * b.half_h;
  const V shared = clamp(shared_area(a, b, p), V{}, lesser(area_a, area_b));
  const V whole = over_first ? area_a : area_a + (area_b - shared);
  return clamp(shared / whole, V{}, V{} + 1);
}

// Whether rounding in T could move fast_overlap() by more than a third of the 1e-5 that we promise.
// It shifts an edge by a few ulps of the pair's reach, along as much as the smaller box's length.
template <typename T, typename V>
MMEXT_INLINE auto needs_care(const Frame<V>& a, const Frame<V>& b, bool over_first) {
  constexpr T kLimit = sizeof(T) == sizeof(float) ? 32 : 1e6;
  const V quarter_a = a.half_w * a.half_h, quarter_b = b.half_w * b.half_h;
  const V quarter = over_first ? quarter_a : greater(quarter_a, quarter_b);
  return (a.radius + b.radius) * lesser(a.radius, b.radius) >= kLimit * quarter;
}

// More than rounding in T can move a pair's sines, or its positions in units of its size.
template <typename T>
constexpr T kSlack = T(16 * (sizeof(T) == sizeof(float) ? 0x1p-23 : 0x1p-52));

// Whether the IoU of two shapes is certainly at most `limit`, however thin they are. They lie
// within these boxes, and their areas add up to `areas` or more.
//
// Along each of the boxes' four axes, the shared region lies where the boxes' projections overlap.
// Any two of those bands cross in a parallelogram, whose area bounds the region's. Overflow and
// underflow can only make the answer "no".
template <typename T, typename V>
MMEXT_INLINE auto iou_at_most(const Frame<V>& a, const Frame<V>& b, V areas, T limit) {
  const Pose<V> p = relative_pose(a, b), q = relative_pose(b, a);
  const V c = magnitude(p.cos), s = magnitude(p.sin);
  const V slack = kSlack<T> * ((a.half_w + a.half_h) + (b.half_w + b.half_h)) + T(1e-37);
  const auto band = [](V apart, V own, V other) {
    return lesser(own + other - magnitude(apart), 2 * lesser(other, own));
  };
  const V ax = band(p.x, a.half_w, slack + c * b.half_w + s * b.half_h);
  const V ay = band(p.y, a.half_h, slack + s * b.half_w + c * b.half_h);
  const V bx = band(q.x, b.half_w, slack + c * a.half_w + s * a.half_h);
  const V by = band(q.y, b.half_h, slack + s * a.half_w + c * a.half_h);
  // The shared area at which the IoU is `limit`, less a margin.
  const T share = limit < 1 ? T(0.99999) * limit / (1 + limit) : T(INFINITY);
  const V needed = greater(share * lesser(areas, V{} + T(1e30)) - T(1e-30), V{});
  return (lesser(lesser(ax, ay), lesser(bx, by)) < 0) | (lesser(ax * ay, bx * by) < needed) |
         (lesser(ax * bx, ay * by) < needed * (s - kSlack<T>)) |
         (lesser(ax * by, ay * bx) < needed * (c - kSlack<T>));
}

// The same for the boxes themselves.
template <typename T, typename V>
MMEXT_INLINE auto iou_at_most(const Frame<V>& a, const Frame<V>& b, T limit) {
  return iou_at_most(a, b, 4 * (a.half_w * a.half_h + b.half_w * b.half_h), limit);
}

// More than rounding in T can move the IoU of fast_overlap(), for any pair. For near-copies of a
// thin box that bounds the IoU more tightly than iou_at_most() does.
template <typename T, typename V>
MMEXT_INLINE V iou_error(const Frame<V>& a, const Frame<V>& b) {
  const V reach = a.radius + b.radius;
  return kSlack<T> * reach * reach / greater(a.half_w * a.half_h, b.half_w * b.half_h);
}

// Two boxes that have an area, in float64 and in units of the pair's own size.
struct CarefulPair {
  Frame<double> a, b;
  Pose<double> pose;
  double unit;
};

template <typename T>
MMEXT_INLINE CarefulPair careful_pair(const T* box_a, const T* box_b, T turn) {
  const double unit =
      ::sqrt(double(greater(box_a[2], box_a[3]))) * ::sqrt(double(greater(box_b[2], box_b[3])));
  const auto frame = [&](const T* box) -> Frame<double> {
    const double angle = turn * box[4];
    // Halving first keeps the difference of two float64 centres finite.
    return {(0.5 * box[0] - 0.5 * box_a[0]) / unit * 2,
            (0.5 * box[1] - 0.5 * box_a[1]) / unit * 2,
            0,
            box[2] / unit / 2,
            box[3] / unit / 2,
            ::cos(angle),
            ::sin(angle)};
  };
  const Frame<double> a = frame(box_a), b = frame(box_b);
  Pose<double> pose = relative_pose(a, b);
  // For thin, near-parallel boxes, the product formula would lose the angle between them to
  // cancellation.
  const double between = turn * (double(box_b[4]) - double(box_a[4]));
  if (magnitude(between) < 1e-4) pose.sin = ::sin(between), pose.cos = ::cos(between);
  return {a, b, pose, unit};
}

// fast_overlap() for ill-conditioned pairs.
template <typename T>
MMEXT_INLINE T careful_overlap(const T* box_a, const T* box_b, T turn, bool over_first) {
  const CarefulPair p = careful_pair(box_a, box_b, turn);
  return boxes_meet(p.a, p.b, p.pose) ? T(fast_overlap(p.a, p.b, p.pose, over_first)) : 0;
}

// One pair, from its frames and its given numbers. frames.h has the same for a vector of pairs.
//
// For a caller that only asks whether the IoU is above `limit`, one that is not may come out as any
// number that is not. That spares thin boxes nearly all calls of careful_overlap().
template <typename T>
MMEXT_INLINE T overlap(const Frame<T>& a, const Frame<T>& b, const T* box_a, const T* box_b, T turn,
                       bool over_first, T limit = 0) {
  if (!circles_meet(a, b)) return 0;
  const bool care = needs_care<T>(a, b, over_first);
  if (care && iou_at_most(a, b, limit)) return 0;
  const Pose<T> pose = relative_pose(a, b);
  const T fast = boxes_meet(a, b, pose) ? fast_overlap(a, b, pose, over_first) : 0;
  if (!care || fast + iou_error<T>(a, b) < limit) return fast;
  return careful_overlap(box_a, box_b, turn, over_first);
}

}  // namespace mmext
