// One row of each task in kernel.h.
#pragma once

#include "common/geometry.h"
#include "common/polygon.h"
#include "polygons/kernel.h"

namespace mmext::poly {

// What a row of N points stands for.
template <int N, typename T>
MMEXT_INLINE auto make_shape(const T* xy) {
  if constexpr (N == 4) {
    return make_quad(xy);
  } else {
    return make_hull<N>(xy);
  }
}

template <typename T>
MMEXT_INLINE void fill(T* values, int count, double value) {
  for (int i = 0; i < count; ++i) values[i] = T(value);
}

template <typename T>
MMEXT_INLINE void compute(const AlignedOverlaps<T>& task, int64_t row) {
  const T *a = task.first + 8 * row, *b = task.second + 8 * row;
  const bool near = envelopes_meet(envelope_of<4>(a), envelope_of<4>(b));
  task.result[row] = near ? quad_overlap<double>(a, b, task.over_first) : 0;
}

// The unit vector along or across `edge` whose angle is in [0, pi/2).
MMEXT_INLINE Point first_quadrant(Point edge) {
  const double x = magnitude(edge.x), y = magnitude(edge.y), longer = greater(x, y);
  if (x == 0 || y == 0) return {1, 0};
  Point axis = {x / longer, y / longer};
  if ((edge.x > 0) != (edge.y > 0)) axis = {axis.y, axis.x};
  return axis * (1 / ::sqrt(dot(axis, axis)));
}

// The smallest rectangle has a side along one of the hull's edges.
template <typename T>
MMEXT_INLINE void compute(const Rectangles<T>& task, int64_t row) {
  const T* const xy = task.sets + 2 * kSetPoints * row;
  T* const corners = task.corners + 8 * row;
  if (is_broken(envelope_of<kSetPoints>(xy))) return fill(corners, 8, NAN);
  const auto hull = make_hull<kSetPoints>(xy);

  Point best_axis = {1, 0};
  Envelope<double> best = {};
  double least = INFINITY;
  for (int i = 0; i < hull.count; ++i) {
    const Point axis = first_quadrant(hull.at[after(hull, i)] - hull.at[i]);
    Envelope<double> box = {};
    for (int j = 1; j < hull.count; ++j) {
      const Point p = hull.at[j] - hull.at[0];
      const double u = dot(axis, p), v = axis.x * p.y - axis.y * p.x;
      box = {lesser(box.left, u), lesser(box.top, v), greater(box.right, u),
             greater(box.bottom, v)};
    }
    const double area = (box.right - box.left) * (box.bottom - box.top);
    // Ties are common, as on every acute triangle. The first edge wins them on every device.
    if (area < least * (1 - 1e-12)) least = area, best = box, best_axis = axis;
  }
  for (int i = 0; i < 4; ++i) {
    const double u = i == 0 || i == 3 ? best.right : best.left, v = i < 2 ? best.top : best.bottom;
    const Point p = hull.at[0] + (best_axis * u - outward(best_axis) * v);
    corners[2 * i] = T(p.x), corners[2 * i + 1] = T(p.y);
  }
}

// GIoU = shared / either - 1 + either / enclosing, where `either` is the union and the last is the
// hull of both shapes.
template <typename T>
MMEXT_INLINE void compute(const GeneralizedIous<T>& task, int64_t row) {
  const T *xy = task.sets + 2 * kSetPoints * row, *corners = task.quads + 8 * row;
  T* const gradients = task.gradients + 2 * kSetPoints * row;
  const bool broken = is_broken(envelope_of<kSetPoints>(xy)) || is_broken(envelope_of<4>(corners));
  task.values[row] = broken ? T(NAN) : 0;
  fill(gradients, 2 * kSetPoints, broken ? NAN : 0);
  if (broken) return;

  const auto a = make_hull<kSetPoints>(xy);
  const Quad b = make_quad(corners);
  Point both[kSetPoints + 4] = {};
  for (int i = 0; i < a.count; ++i) both[i] = a.at[i];
  for (int i = 0; i < 4; ++i) both[a.count + i] = b.at[i];
  const auto enclosing = make_hull(both, a.count + 4);
  if (!(enclosing.area > 0)) return;

  const double shared = shared_area(a, b, edges_of<double>(b));
  const double either = a.area + (b.area - shared), per_either = either > 0 ? 1 / either : 0;
  const double iou = lesser(shared * per_either, 1.0),
               filled = lesser(either / enclosing.area, 1.0);
  task.values[row] = T(iou - (1 - filled));

  const double by_either = 1 / enclosing.area - iou * per_either;
  Point sums[kSetPoints] = {};
  if (shared > 0) shared_area_gradient(a, b, 0, sums);
  for (int i = 0; i < a.count; ++i) {
    sums[i] = sums[i] * (per_either - by_either) + area_gradient(a, i) * by_either;
  }
  for (int i = 0; i < enclosing.count; ++i) {
    const int source = enclosing.source[i];
    if (source >= a.count) continue;
    // A corner of both shapes moves the enclosing hull only outwards, so it counts half.
    double weight = filled / enclosing.area;
    for (const Point& corner : b.at) {
      if (same(corner, enclosing.at[i])) weight = filled / enclosing.area / 2;
    }
    sums[source] = sums[source] - area_gradient(enclosing, i) * weight;
  }
  for (int i = 0; i < a.count; ++i) {
    gradients[2 * a.source[i]] = T(sums[i].x), gradients[2 * a.source[i] + 1] = T(sums[i].y);
  }
}

// 1 for boxes with an area, 0 if either has none, and NaN if a field is not finite.
template <typename T>
MMEXT_INLINE T soundness(const T* a, const T* b) {
  bool finite = true;
  for (int i = 0; i < 5; ++i) finite &= is_finite(a[i]) && is_finite(b[i]);
  return finite ? T(a[2] > 0 && a[3] > 0 && b[2] > 0 && b[3] > 0) : T(NAN);
}

template <typename T>
MMEXT_INLINE void compute(const BoxIous<T>& task, int64_t row) {
  const T *a = task.first + 5 * row, *b = task.second + 5 * row;
  const T sound = soundness(a, b);
  task.result[row] = sound == 1 ? careful_overlap(a, b, T(1), false) : sound;
}

MMEXT_INLINE Quad rectangle(const Frame<double>& box, const Pose<double>& pose) {
  const Point centre = {pose.x, pose.y}, axis = {pose.cos, pose.sin};
  const Point u = axis * box.half_w, v = outward(axis) * -box.half_h;
  return {{centre - (u + v), centre + (u - v), centre + (u + v), centre - (u - v)},
          4 * box.half_w * box.half_h,
          {}};
}

// Both boxes are laid out in the first one's frame, where edges that should coincide do.
template <typename T>
MMEXT_INLINE void compute(const BoxIouGradients<T>& task, int64_t row) {
  const T *box_a = task.first + 5 * row, *box_b = task.second + 5 * row;
  T *grad_a = task.grad_first + 5 * row, *grad_b = task.grad_second + 5 * row;
  const double grad = task.grad_result[row], sound = soundness(box_a, box_b);
  fill(grad_a, 5, 0 * sound * grad), fill(grad_b, 5, 0 * sound * grad);
  if (sound != 1) return;
  const CarefulPair pair = careful_pair(box_a, box_b, T(1));
  if (!boxes_meet(pair.a, pair.b, pair.pose)) return;

  const Pose<double> origin = {0, 0, 1, 0};
  const Quad a = rectangle(pair.a, origin), b = rectangle(pair.b, pair.pose);
  const double iou = fast_overlap(pair.a, pair.b, pair.pose, false);
  const double per_either = (1 + iou) / (a.area + b.area);
  const double by_shared = grad * (1 + iou) * per_either, by_area = -grad * iou * per_either;
  const double slack = 2e-15 * (pair.a.half_w + pair.a.half_h + pair.b.half_w + pair.b.half_h);

  const auto write = [&](const Frame<double>& box, const Pose<double>& pose, const Quad& own,
                         const Quad& other, T* result) {
    Point g[4];
    shared_area_gradient(own, other, slack, g);
    const Point axis = {pose.cos, pose.sin};
    const Point shift = (g[0] + g[1]) + (g[2] + g[3]);
    const Point by_u = (g[1] + g[2]) - (g[0] + g[3]), by_v = (g[2] + g[3]) - (g[0] + g[1]);
    const double widen = dot(axis, by_u) / 2, heighten = cross(axis, by_v) / 2;
    const double spin = box.half_w * cross(axis, by_u) - box.half_h * dot(axis, by_v);
    result[0] = T(by_shared * (shift.x * pair.a.cos - shift.y * pair.a.sin) / pair.unit);
    result[1] = T(by_shared * (shift.x * pair.a.sin + shift.y * pair.a.cos) / pair.unit);
    result[2] = T((product(by_shared, widen) + product(by_area, 2 * box.half_h)) / pair.unit);
    result[3] = T((product(by_shared, heighten) + product(by_area, 2 * box.half_w)) / pair.unit);
    result[4] = T(by_shared * spin);
  };
  write(pair.a, origin, a, b, grad_a);
  write(pair.b, pair.pose, b, a, grad_b);
}

}  // namespace mmext::poly
