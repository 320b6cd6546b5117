// Reading and writing a channels-last map at sample points, a vector of channels at a time.
#pragma once

#include "common/vec.h"
#include "deform_conv/kernel.h"
#include "deform_conv/math.h"

namespace mmext::deform {
namespace {

// Locates a tap for output pixels [first, first + count), which are numbered through the slab.
template <typename T>
void locate_points(const Layout& l, const Slab<T>& slab, int64_t deform_group, int64_t tap,
                   int64_t first, int64_t count, Point<T>* points) {
  const Tap place = tap_of(l, tap);
  int64_t image = first / l.pixels, y = first % l.pixels / l.out_width, x = first % l.out_width;
  for (int64_t i = 0; i < count; ++i) {
    points[i] = locate_point(l, slab, deform_group, place, image, y, x);
    if (++x == l.out_width) x = 0, ++y;
    if (y == l.out_height) y = 0, ++image;
  }
}

template <typename T>
class Sampler {
 public:
  explicit Sampler(const Layout& l)
      : channels_(l.channels), cells_(l.height * l.width), zeros_(l.channels) {
    __builtin_memset(zeros_, 0, channels_ * sizeof(T));
  }

  // Writes a row of `to` per point: channels [channel, channel + count) of the masked sample.
  void gather(const T* map, const Point<T>* points, int64_t rows, int64_t channel, int64_t count,
              T* to, int64_t stride) const {
    for (const Point<T>* point = points; point < points + rows; ++point, to += stride) {
      const Cells corners = cells_of(map, *point, channel);
      const Weights<T> weights = weights_of(point->sample, point->mask);
      for_lanes<T>(count, [&](int64_t c, auto lanes) {
        decltype(lanes) values[4];
        corners.read(c, values);
        store(to + c, blend(weights, values));
      });
    }
  }

  // The adjoint of gather(): adds each row of `from` to its point's cells.
  void scatter(T* map, const Point<T>* points, int64_t rows, int64_t channel, int64_t count,
               const T* from, int64_t stride) const {
    for (const Point<T>* point = points; point < points + rows; ++point, from += stride) {
      const Weights<T> weights = weights_of(point->sample, point->mask);
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        if (point->sample.cells[corner] < 0) continue;
        T* const cell = map + start_of(*point, corner) + channel;
        const T weight = weights.of[corner];
        for_lanes<T>(count, [&](int64_t c, auto lanes) {
          using V = decltype(lanes);
          store(cell + c, load<V>(cell + c) + weight * load<V>(from + c));
        });
      }
    }
  }

  // From `grad`, the gradient of the row that gather() writes for this point.
  PointGradient<T> differentiate(const T* map, const Point<T>& point, int64_t channel,
                                 int64_t count, const T* grad) const {
    const Cells corners = cells_of(map, point, channel);
    const Sample<T> sample = point.sample;
    const Weights<T> weights = weights_of(sample, T(1));
    Vec<T> wide[3] = {};
    T tail[3] = {};
    const auto add = [&](int64_t c, auto& sums) {
      auto g = sums[0];
      g = load<decltype(g)>(grad + c);
      decltype(g) values[4];
      corners.read(c, values);
      sums[0] += g * slope_down(sample, values);
      sums[1] += g * slope_right(sample, values);
      sums[2] += g * blend(weights, values);
    };
    int64_t c = 0;
    for (; c + kLanes<T> <= count; c += kLanes<T>) add(c, wide);
    for (; c < count; ++c) add(c, tail);
    const auto total = [&](int i) { return sum_lanes<T>(wide[i]) + tail[i]; };
    return {point.mask * total(0), point.mask * total(1), total(2)};
  }

 private:
  struct Cells {
    const T* at[4];
    template <typename V>
    void read(int64_t c, V (&values)[4]) const {
      for (int i = 0; i < 4; ++i) values[i] = load<V>(at[i] + c);
    }
  };

  int64_t start_of(const Point<T>& point, int corner) const {
    return (point.image * cells_ + point.sample.cells[corner]) * channels_;
  }

  // Cells off the map read zeros. Multiplying a real cell by a weight of zero would propagate its
  // NaN.
  Cells cells_of(const T* map, const Point<T>& point, int64_t channel) const {
    Cells corners;
    for (int i = 0; i < 4; ++i) {
      corners.at[i] = point.sample.cells[i] < 0 ? zeros_ : map + start_of(point, i) + channel;
    }
    return corners;
  }

  int64_t channels_, cells_;
  Buffer<T> zeros_;
};

}  // namespace
}  // namespace mmext::deform
