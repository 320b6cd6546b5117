// Where RoIAlign samples. Horizontal and rotated RoIs are both a lattice of points, so many to a
// bin, along two axes. Positions are float64, which keeps their fractions exact on a large map.
#pragma once

#include <math.h>

#include "common/roi.h"

namespace mmext::roi::align {

struct Settings {
  int64_t ratio;  // samples along a bin's side, or 0 for about one a cell
  bool aligned, clockwise;
};

// Sample k lies (k + shift) * step along the axis. Counts are float64, as a RoI may be huge.
struct Axis {
  double per_bin, step, shift;
  double first, end;  // The samples outside these are all off the map.
};

struct Region {
  int64_t image;  // -1 if the RoI gives zeros
  double x, y, cos, sin;
  Axis across, down;
  double weight;  // of a sample in its bin's mean
};

// The map spans `middle` plus and minus `reach` along this axis.
MMEXT_INLINE Axis make_axis(double length, int64_t bins, int64_t ratio, bool centred, double middle,
                            double reach) {
  const double per_bin =
      ratio > 0 ? double(ratio) : greater(::ceil(length / double(bins) - kSlack), 0.0);
  const double count = per_bin * double(bins);
  Axis axis = {per_bin, length / count, centred ? 0.5 - count / 2 : 0.5, 0, count};
  if (ratio == 0 && per_bin > 1) {
    // A step is then over half a cell, so the samples that remain are bounded by the map's size.
    axis.first = greater(::floor((middle - reach) / axis.step - axis.shift), 0.0);
    axis.end = lesser(axis.first + ::ceil(2 * reach / axis.step) + 2, count);
  }
  return axis;
}

MMEXT_INLINE Region make_region(const Shape& s, const Settings& settings, double scale,
                                const double* roi) {
  Region r = {};
  r.image = image_of(s, roi);
  if (r.image < 0) return r;
  const bool rotated = s.columns == 6;
  const double half_cell = settings.aligned ? 0.5 : 0.0;
  double w = (rotated ? roi[3] : roi[3] - roi[1]) * scale;
  double h = (rotated ? roi[4] : roi[4] - roi[2]) * scale;
  if (!settings.aligned) w = greater(w, 1.0), h = greater(h, 1.0);
  r.x = roi[1] * scale - half_cell;
  r.y = roi[2] * scale - half_cell;
  r.cos = rotated ? ::cos(roi[5]) : 1.0;
  r.sin = rotated ? ::sin(settings.clockwise ? roi[5] : -roi[5]) : 0.0;

  // Samples count as on the map from -1 to its size.
  const double dx = double(s.width - 1) / 2 - r.x, dy = double(s.height - 1) / 2 - r.y;
  const double reach_x = double(s.width + 2) / 2, reach_y = double(s.height + 2) / 2;
  const double c = magnitude(r.cos), n = magnitude(r.sin);
  r.across = make_axis(w, s.bins_w, settings.ratio, rotated, dx * r.cos + dy * r.sin,
                       reach_x * c + reach_y * n);
  r.down = make_axis(h, s.bins_h, settings.ratio, rotated, dy * r.cos - dx * r.sin,
                     reach_x * n + reach_y * c);
  r.weight = 1 / greater(r.across.per_bin * r.down.per_bin, 1.0);
  return r;
}

// The samples of one bin along one axis that may be on the map.
struct Run {
  double first;
  int64_t count;
};

// The most that a run can have.
MMEXT_INLINE int64_t longest_run(const Shape& s, const Settings& settings) {
  return settings.ratio > 0 ? settings.ratio : 2 * (s.height + s.width) + 12;
}

MMEXT_INLINE Run run_of(const Axis& axis, int64_t bin, int64_t longest) {
  const double first = greater(double(bin) * axis.per_bin, axis.first);
  const double end = lesser(double(bin + 1) * axis.per_bin, axis.end);
  return {first, int64_t(clamp(end - first, 0.0, double(longest)))};
}

MMEXT_INLINE double distance_of(const Axis& axis, const Run& run, int64_t i) {
  return (run.first + double(i) + axis.shift) * axis.step;
}

// A position along one side of the map, between two cells. Off the map, `low` is -1.
struct Between {
  int32_t low, high;
  double share;  // of the way to `high`
};

MMEXT_INLINE Between between(double position, int64_t size) {
  if (!(position >= -1 - kSlack && position <= double(size) + kSlack)) return {-1, -1, 0};
  position = clamp(position, 0.0, double(size - 1));
  const int32_t low = int32_t(position);
  return {low, low + (low + 1 < size), position - low};
}

// A sample: its four cells, and its position once moved onto the map.
template <typename A>
struct Spot : Cells<A, 4> {
  A y, x;
};

template <typename A>
MMEXT_INLINE Spot<A> spot_at(const Shape& s, double y, double x) {
  const Between row = between(y, s.height), column = between(x, s.width);
  if (row.low < 0 || column.low < 0) return {{{-1, -1, -1, -1}, {}}, -1, -1};
  const int32_t top = int32_t(row.low * s.width), bottom = int32_t(row.high * s.width);
  const A down = A(row.share), right = A(column.share);
  return {{{top + column.low, top + column.high, bottom + column.low, bottom + column.high},
           {(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right}},
          A(row.low + row.share),
          A(column.low + column.share)};
}

template <typename A>
MMEXT_INLINE Spot<A> spot_of(const Shape& s, const Region& r, const Run& rows, const Run& columns,
                             int64_t i, int64_t j) {
  const double v = distance_of(r.down, rows, i), u = distance_of(r.across, columns, j);
  return spot_at<A>(s, r.y + u * r.sin + v * r.cos, r.x + u * r.cos - v * r.sin);
}

// A sample off the map is zero. This tells whether a bin's maximum is 0 because such a sample beats
// `best`, or because no sample is on the map.
template <typename A>
MMEXT_INLINE bool zero_wins(const Region& r, int64_t samples_on_map, A best) {
  return samples_on_map == 0 ||
         (double(samples_on_map) < r.across.per_bin * r.down.per_bin && best < 0);
}

// A maximum came from the sample at its point. `points` has each channel's y, then each one's x.
struct AtPoint {
  template <typename A>
  MMEXT_INLINE Cells<A, 4> of(const Shape& s, const A* points, int64_t roi, int64_t channel,
                              int64_t bin) {
    const A y = points[pooled_at(s, 2 * s.channels, roi, channel, bin)];
    const A x = points[pooled_at(s, 2 * s.channels, roi, s.channels + channel, bin)];
    return spot_at<A>(s, y < 0 ? -2.0 : double(y), double(x));
  }
};

}  // namespace mmext::roi::align
