// Quadrilaterals and convex hulls: their areas, the area that two share, and its gradient.
//
// Over any x, a polygon is a signed sum of the half-lines below its edges. So the area that two
// share is -1/2 of the integral of |y_a(x) - y_b(x)|, summed over every pair of edges and signed by
// their directions. That is continuous in the corners, holds for concave outlines, and needs no
// vertex list, so near-identical shapes cannot break it.
//
// All of it is float64, and uses only differences of coordinates. The side of a line on which a
// point lies is then exact for float32 coordinates of like size. V is a number or a vector of them.
#pragma once

#include <math.h>
#include <string.h>

#include "common/scalar.h"

// For the longer functions, which a host compiler should not inline into each caller.
#ifdef __CUDACC__
#define MMEXT_ROUTINE MMEXT_INLINE
#else
#define MMEXT_ROUTINE static inline
#endif

namespace mmext::poly {

struct Point {
  double x, y;
};

// Never fused into an FMA, which would make cross(a, a) differ from 0.
MMEXT_INLINE double product(double a, double b) {
#if defined(__CUDA_ARCH__)
  return __dmul_rn(a, b);
#elif defined(__FP_FAST_FMA)
  const volatile double result = a * b;
  return result;
#else
  return a * b;
#endif
}

MMEXT_INLINE Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y}; }
MMEXT_INLINE Point operator-(Point a, Point b) { return {a.x - b.x, a.y - b.y}; }
MMEXT_INLINE Point operator*(Point a, double factor) { return {a.x * factor, a.y * factor}; }
MMEXT_INLINE bool same(Point a, Point b) { return a.x == b.x && a.y == b.y; }
MMEXT_INLINE double dot(Point a, Point b) { return a.x * b.x + a.y * b.y; }
MMEXT_INLINE double cross(Point a, Point b) { return product(a.x, b.y) - product(a.y, b.x); }
// Twice the triangle's signed area. Outlines here run in the direction that makes it positive.
MMEXT_INLINE double turn(Point a, Point b, Point c) { return cross(b - a, c - a); }
// As long as the edge, and pointing out of its outline.
MMEXT_INLINE Point outward(Point edge) { return {edge.y, -edge.x}; }
MMEXT_INLINE int sign(double x) { return (x > 0) - (x < 0); }

template <typename T>
MMEXT_INLINE Point point_at(const T* xy, int i) {
  return {xy[2 * i], xy[2 * i + 1]};
}

// A shape's axis-aligned bounding box. It rejects most pairs before any exact work.
template <typename V>
struct Envelope {
  V left, top, right, bottom;
};

// The envelope of a broken shape. It intersects no other.
template <typename T>
MMEXT_INLINE Envelope<T> no_envelope() {
  return {T(INFINITY), T(INFINITY), -T(INFINITY), -T(INFINITY)};
}

template <typename T>
MMEXT_INLINE bool is_broken(const Envelope<T>& box) {
  return box.left > box.right;
}

// A shape is broken if a coordinate is not finite, or so large that products could overflow.
template <int N, typename T>
MMEXT_INLINE Envelope<T> envelope_of(const T* xy) {
  constexpr T kLargest = T(sizeof(T) == sizeof(float) ? 0x1.fffffep127 : 1e100);
  Envelope<T> box = no_envelope<T>();
  bool valid = true;
  for (int i = 0; i < N; ++i) {
    const T x = xy[2 * i], y = xy[2 * i + 1];
    valid &= (magnitude(x) <= kLargest) & (magnitude(y) <= kLargest);
    box = {lesser(box.left, x), lesser(box.top, y), greater(box.right, x), greater(box.bottom, y)};
  }
  return valid ? box : no_envelope<T>();
}

template <typename V>
MMEXT_INLINE auto envelopes_meet(const Envelope<V>& a, const Envelope<V>& b) {
  return (a.left < b.right) & (b.left < a.right) & (a.top < b.bottom) & (b.top < a.bottom);
}

// Convex or concave.
struct Quad {
  static constexpr int count = 4;
  Point at[4];
  double area;
  Envelope<double> box;
};

// It has one corner if all its points are the same, and two if they lie on a line.
template <int N>
struct Hull {
  int count;
  unsigned char source[N];  // which of the given points each corner is: the first, among equals
  Point at[N];
  double area;
  Envelope<double> box;
};

template <typename Shape>
MMEXT_INLINE int after(const Shape& shape, int i) {
  return i + 1 == shape.count ? 0 : i + 1;
}

template <typename Shape>
MMEXT_ROUTINE void measure(Shape& shape) {
  Envelope<double> box = no_envelope<double>();
  double twice = 0;
  for (int i = 0; i < shape.count; ++i) {
    const Point p = shape.at[i];
    box = {lesser(box.left, p.x), lesser(box.top, p.y), greater(box.right, p.x),
           greater(box.bottom, p.y)};
    if (i >= 2) twice += turn(shape.at[0], shape.at[i - 1], p);
  }
  shape.box = box;
  shape.area = twice / 2;
}

MMEXT_INLINE void exchange(Point& a, Point& b) {
  const Point old = a;
  a = b, b = old;
}

// The corners may run either way. If two sides cross, it is the convex shape with those corners.
template <typename T>
MMEXT_ROUTINE Quad make_quad(const T* xy) {
  Quad quad = {{point_at(xy, 0), point_at(xy, 1), point_at(xy, 2), point_at(xy, 3)}, 0, {}};
  Point* const p = quad.at;
  const int t0 = sign(turn(p[0], p[1], p[3])), t1 = sign(turn(p[0], p[1], p[2]));
  const int t2 = sign(turn(p[1], p[2], p[3])), t3 = sign(turn(p[0], p[2], p[3]));
  if (t0 * t1 < 0 && t2 * t3 < 0) {
    exchange(p[1], p[2]);
  } else if (t1 * t2 < 0 && t3 * t0 < 0) {
    exchange(p[2], p[3]);
  }
  measure(quad);
  if (quad.area < 0) exchange(p[1], p[3]);
  quad.area = magnitude(quad.area);
  return quad;
}

// Andrew's monotone chain over the first `count` points. It starts at the leftmost.
template <int N>
MMEXT_ROUTINE Hull<N> make_hull(const Point (&points)[N], int count) {
  // Ranking by counting has no branch to mispredict.
  int sorted[N] = {};
  for (int i = 0; i < count; ++i) {
    int rank = 0;
    for (int j = 0; j < count; ++j) {
      const Point p = points[i], q = points[j];
      rank += (q.x < p.x) | ((q.x == p.x) & ((q.y < p.y) | ((q.y == p.y) & (j < i))));
    }
    sorted[rank] = i;
  }
  int distinct = 1;
  for (int i = 1; i < count; ++i) {
    if (!same(points[sorted[i]], points[sorted[distinct - 1]])) sorted[distinct++] = sorted[i];
  }

  // A point is offered to one chain only, so rounding cannot make more corners than points.
  const Point first = points[sorted[0]], last = points[sorted[distinct - 1]];
  int chain[N + 1] = {sorted[0]}, size = 1;
  for (int side = -1; side <= 1 && distinct > 1; side += 2) {
    const int fixed = size;
    for (int step = 1; step < distinct; ++step) {
      const int index = sorted[side < 0 ? step : distinct - 1 - step];
      const Point p = points[index];
      if (step < distinct - 1 && sign(turn(first, last, p)) != side) continue;
      while (size > fixed && turn(points[chain[size - 2]], points[chain[size - 1]], p) <= 0) --size;
      chain[size++] = index;
    }
  }

  Hull<N> hull = {};
  hull.count = greater(size - 1, 1);  // The second chain ends where the first began.
  for (int i = 0; i < hull.count; ++i) {
    hull.source[i] = static_cast<unsigned char>(chain[i]);
    hull.at[i] = points[chain[i]];
  }
  measure(hull);
  hull.area = greater(hull.area, 0.0);
  return hull;
}

template <int N, typename T>
MMEXT_INLINE Hull<N> make_hull(const T* xy) {
  Point points[N];
  for (int i = 0; i < N; ++i) points[i] = point_at(xy, i);
  return make_hull(points, N);
}

// Whether `p` lies inside the four corners' outline and not on it, by the even-odd rule.
template <typename T>
MMEXT_INLINE bool encloses(const T* corners, Point p) {
  bool inside = false, on_outline = false;
  for (int i = 0; i < 4; ++i) {
    const Point a = point_at(corners, i) - p, b = point_at(corners, (i + 1) % 4) - p;
    const double side = cross(a, b);
    on_outline |= (side == 0) & (dot(a, b) <= 0);
    inside ^= ((a.y > 0) != (b.y > 0)) & ((side > 0) == (b.y > 0));
  }
  return inside && !on_outline;
}

// An edge as a function of x. `y` is its height at `left`, and `direction` is 1 or -1.
template <typename V>
struct Edge {
  V left, right, y, slope, direction;
};

template <typename V>
MMEXT_INLINE Edge<V> make_edge(V x0, V y0, V x1, V y1) {
  const V dx = x1 - x0, one = V{} + 1;
  // A vertical edge adds nothing, as long as its slope is finite.
  const V slope = (y1 - y0) / (magnitude(dx) > 1e-200 ? dx : one);
  return {lesser(x0, x1), greater(x0, x1), dx > 0 ? y0 : y1, slope, dx > 0 ? one : -one};
}

// A quadrilateral's edges, as many to a V as it has lanes.
template <typename V>
struct Edges {
  static constexpr int kLanes = sizeof(V) / sizeof(double), kGroups = 4 / kLanes;
  Edge<V> group[kGroups];
};

template <typename V>
MMEXT_ROUTINE Edges<V> edges_of(const Quad& quad) {
  double x[5], y[5];
  for (int i = 0; i < 5; ++i) x[i] = quad.at[i % 4].x, y[i] = quad.at[i % 4].y;
  Edges<V> edges;
  for (int g = 0; g < Edges<V>::kGroups; ++g) {
    const auto lanes = [&](const double* from) {
      V values;
      memcpy(&values, from + g * Edges<V>::kLanes, sizeof(V));
      return values;
    };
    edges.group[g] = make_edge(lanes(x), lanes(y), lanes(x + 1), lanes(y + 1));
  }
  return edges;
}

// Twice the area between two edges where both span x, signed by their directions.
template <typename V>
MMEXT_INLINE V gap(const Edge<double>& a, const Edge<V>& b) {
  const V from = greater(a.left - V{}, b.left), to = lesser(a.right - V{}, b.right);
  const auto apart = [&](V x) {
    return (a.y - b.y) + ((x - a.left) * a.slope - (x - b.left) * b.slope);
  };
  const V d0 = apart(from), d1 = apart(to), sum = magnitude(d0) + magnitude(d1);
  // Edges that cross bound two triangles, not a trapezium.
  const V mean = d0 * d1 < 0 ? sum + 2 * d0 * d1 / sum : sum;
  return from < to ? (to - from) * mean * a.direction * b.direction : V{};
}

// A bound on the rounding error of shared_area().
MMEXT_INLINE double noise(const Envelope<double>& a, const Envelope<double>& b) {
  const double width = lesser(a.right, b.right) - greater(a.left, b.left);
  return 4e-15 * greater(width, 0.0) * (greater(a.bottom, b.bottom) - lesser(a.top, b.top));
}

// It is at most the smaller area, and exactly 0 for shapes that are apart or only touch.
template <typename Shape, typename V>
MMEXT_ROUTINE double shared_area(const Shape& a, const Quad& b, const Edges<V>& edges_b) {
  V sums = {};
  for (int i = 0; i < a.count; ++i) {
    const Point p = a.at[i], q = a.at[after(a, i)];
    const Edge<double> edge = make_edge(p.x, p.y, q.x, q.y);
    for (const Edge<V>& others : edges_b.group) sums += gap(edge, others);
  }
  double lanes[Edges<V>::kLanes], shared = 0;
  memcpy(lanes, &sums, sizeof(V));
  for (const double sum : lanes) shared -= sum / 4;
  return shared > noise(a.box, b.box) ? lesser(shared, lesser(a.area, b.area)) : 0;
}

// The part of an edge that lies in a shape, as a fraction of its length, split between its two ends
// by linear interpolation.
struct Share {
  double start, end;
};

// A stretch that runs along the shape's outline, to within `slack`, counts half.
MMEXT_ROUTINE Share share_inside(Point p, Point q, const Quad& shape, double slack) {
  const Point edge = q - p;
  const double doubt = slack * (magnitude(edge.x) + magnitude(edge.y));
  double side[4], along[4];
  for (int i = 0; i < 4; ++i) {
    side[i] = cross(edge, shape.at[i] - p), along[i] = dot(edge, shape.at[i] - p);
    if (magnitude(side[i]) <= doubt) side[i] = 0;
  }
  double whole = 0, end = 0;
  for (int i = 0; i < 4; ++i) {
    const int j = after(shape, i);
    // Going along the edge's line, 1 enters the shape and -1 leaves it.
    const double step = 0.5 * (sign(side[i]) - sign(side[j]));
    if (step == 0) continue;
    const double place = along[i] + (along[j] - along[i]) * (side[i] / (side[i] - side[j]));
    const double t = clamp(place / dot(edge, edge), 0.0, 1.0);
    whole += step * (1 - t), end += step * (1 - t * t) / 2;
  }
  return {whole - end, end};
}

// The gradient of the shared area by each of A's corners: only what lies in B moves the outline of
// the shared region. Where edges coincide, this is the mean of the derivatives on either side.
template <typename Shape>
MMEXT_ROUTINE void shared_area_gradient(const Shape& a, const Quad& b, double slack,
                                        Point* result) {
  for (int i = 0; i < a.count; ++i) result[i] = {0, 0};
  for (int i = 0; i < a.count; ++i) {
    const int j = after(a, i);
    const Share share = share_inside(a.at[i], a.at[j], b, slack);
    const Point normal = outward(a.at[j] - a.at[i]);
    result[i] = result[i] + normal * share.start, result[j] = result[j] + normal * share.end;
  }
}

// The gradient of a shape's own area by its corner `i`.
template <typename Shape>
MMEXT_INLINE Point area_gradient(const Shape& shape, int i) {
  return outward(shape.at[after(shape, i)] - shape.at[(i ? i : shape.count) - 1]) * 0.5;
}

// IoU, or with `over_first` IoF (intersection over A's area). It lies in [0, 1].
template <typename Shape, typename V>
MMEXT_ROUTINE double overlap(const Shape& a, const Quad& b, const Edges<V>& edges_b,
                             bool over_first) {
  if (!(a.area > 0 && b.area > 0)) return 0;
  if (over_first && noise(a.box, b.box) > 1e-4 * a.area) {
    // Beside B, A's area is lost in rounding. The part of its outline that lies in B stands in.
    double inside = 0, whole = 0;
    for (int i = 0; i < a.count; ++i) {
      const Point p = a.at[i], q = a.at[after(a, i)];
      const Share share = share_inside(p, q, b, 0);
      const double length = ::sqrt(dot(q - p, q - p));
      inside += length * (share.start + share.end), whole += length;
    }
    return clamp(inside / whole, 0.0, 1.0);
  }
  const double shared = shared_area(a, b, edges_b);
  return lesser(shared / (over_first ? a.area : a.area + (b.area - shared)), 1.0);
}

// The same from the given corners, of quadrilaterals whose envelopes intersect.
template <typename V, typename T>
MMEXT_INLINE T quad_overlap(const T* first, const T* second, bool over_first) {
  const Quad b = make_quad(second);
  return T(overlap(make_quad(first), b, edges_of<V>(b), over_first));
}

}  // namespace mmext::poly
