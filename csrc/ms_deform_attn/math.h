// Where a sample of deformable attention lies among its level's keys, and its gradients.
#pragma once

#include <math.h>

#include "common/polygon.h"

namespace mmext::attention {

// Half a cell is then exact in float32, anywhere within a map's size of the map.
constexpr int64_t kLongestSide = 1 << 22;

// A map whose cells are the keys from `start` on, row by row.
struct Level {
  int64_t height, width, start;
};

MMEXT_INLINE int64_t end_of(const Level& level) { return level.start + level.height * level.width; }

// The levels' sizes and starts stay on the device, so only a kernel can check them.
struct Levels {
  int64_t count;
  const int64_t *shapes, *starts;
};

MMEXT_INLINE Level level_at(const Levels& levels, int64_t i) {
  return {levels.shapes[2 * i], levels.shapes[2 * i + 1], levels.starts[i]};
}

// The first level that does not lie among the keys and after those before it, or else -1.
MMEXT_INLINE int64_t first_bad_level(const Levels& levels, int64_t keys) {
  for (int64_t i = 0, end = 0; i < levels.count; ++i) {
    const Level level = level_at(levels, i);
    if (lesser(level.height, level.width) < 0 ||
        greater(level.height, level.width) > kLongestSide || level.start < end ||
        level.start > keys - level.height * level.width) {
      return i;
    }
    end = end_of(level);
  }
  return -1;
}

// x * size - edge, with the sign that it has in float64. Training starts with every sample on a
// cell's centre, where the gradient jumps, so rounding must not choose the side.
MMEXT_INLINE float past(float x, float size, float edge) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMAF)
  return ::fmaf(x, size, -edge);
#else
  return float(double(x) * size - edge);
#endif
}
MMEXT_INLINE double past(double x, double size, double edge) {
  return poly::product(x, size) - edge;
}

// A position along one axis, `fraction` of the way from the centre of cell `low` to the next.
template <typename A>
struct Between {
  int low;
  A fraction;
};

// `location` runs from 0 to 1 across the map. A NaN lies off the map, with a NaN fraction.
template <typename A>
MMEXT_INLINE Between<A> between(A location, int size) {
  const A x = clamp(location, A(-1), A(2));
  const int near = int(past(x, A(size), A(0.5)));
  const A beyond = past(x, A(size), A(near) + A(0.5));
  const int back = beyond < 0;
  return {near - back, location == location ? beyond + A(back) : location};
}

// Corners are numbered row by row. One that is off the map has the key -1, and the value 0.
template <typename A>
struct Sample {
  int64_t keys[4];
  A right, down;
};

template <typename A>
MMEXT_INLINE Sample<A> locate(const Level& level, const A* xy) {
  const int width = int(level.width), height = int(level.height);
  const Between<A> x = between(xy[0], width), y = between(xy[1], height);
  const int64_t first = level.start + y.low * level.width + x.low;
  Sample<A> sample = {{first, first + 1, first + width, first + width + 1}, x.fraction, y.fraction};
  if ((x.low < 0) | (x.low + 1 >= width) | (y.low < 0) | (y.low + 1 >= height)) {
    for (int i = 0; i < 4; ++i) {
      const bool on_map = (unsigned(x.low + i % 2) < unsigned(width)) &
                          (unsigned(y.low + i / 2) < unsigned(height));
      sample.keys[i] = on_map ? sample.keys[i] : -1;
    }
  }
  return sample;
}

// What a corner's value counts for in the output, in a sample of this weight.
template <typename A>
MMEXT_INLINE A corner_weight(const Sample<A>& sample, int corner, A weight) {
  return weight * (corner / 2 ? sample.down : 1 - sample.down) *
         (corner % 2 ? sample.right : 1 - sample.right);
}

// A sample's value, and how that changes from one column to the next and from one row to the next.
template <typename V>
struct Slopes {
  V value, across, down;
};

// V is a channel, or a vector of them. Subtracting first keeps the slopes of a flat map precise.
template <typename A, typename V>
MMEXT_INLINE Slopes<V> slopes_of(const Sample<A>& sample, const V (&corners)[4]) {
  const V upper = corners[1] - corners[0], left = corners[2] - corners[0];
  const V twist = (corners[3] - corners[2]) - upper, down = left + sample.right * twist;
  return {corners[0] + sample.right * upper + sample.down * down, upper + sample.down * twist,
          down};
}

// `sums` are the slopes' dot products with the output's gradient.
template <typename A>
MMEXT_INLINE void write_gradients(const Level& level, const Slopes<A>& sums, A weight, A* grad_xy,
                                  A* grad_weight) {
  grad_xy[0] = weight * A(level.width) * sums.across;
  grad_xy[1] = weight * A(level.height) * sums.down;
  *grad_weight = sums.value;
}

}  // namespace mmext::attention
