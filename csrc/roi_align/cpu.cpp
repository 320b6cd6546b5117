// A bin's mean is a weighted sum of cells. Each weight is computed once and serves all channels, a
// vector at a time. The backward pass adds by the same weights, with the channels split among the
// threads.
#include "common/roi_cpu.h"
#include "roi_align/kernel.h"

namespace mmext::roi::align {
namespace {

// Calls visit(spot) for each of a bin's samples that is on the map.
template <typename T, typename Visit>
MMEXT_INLINE void for_spots(const Shape& s, const Region& r, int64_t longest, int64_t bin,
                            const Visit& visit) {
  const Run rows = run_of(r.down, bin / s.bins_w, longest);
  const Run columns = run_of(r.across, bin % s.bins_w, longest);
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t j = 0; j < columns.count; ++j) {
      const Spot<T> spot = spot_of<T>(s, r, rows, columns, i, j);
      if (spot.cells[0] >= 0) visit(spot);
    }
  }
}

int64_t longest_on_any_level(const Shape& s, const Pyramid& pyramid, const Settings& settings) {
  int64_t longest = 0;
  for (int i = 0; i < pyramid.count; ++i) {
    longest = greater(longest, longest_run(on_level(s, pyramid.levels[i]), settings));
  }
  return longest;
}

// Lists the cells of a bin's mean, and their weights.
template <typename T>
class Weigher {
 public:
  explicit Weigher(int64_t longest)
      : longest_(longest), rows_(2 * longest), columns_(2 * longest) {}

  // Calls visit(cells) with up to four at a time, and how many of them are real.
  template <typename Visit>
  void for_cells(const Shape& s, const Region& r, int64_t bin, const Visit& visit) const {
    if (s.columns == 6) {
      return for_spots<T>(s, r, longest_, bin, [&](Cells<T, 4> four) {
        for (T& weight : four.weights) weight *= T(r.weight);
        visit(four, 4);
      });
    }
    // A horizontal bin's weights are a row's times a column's, so neighbouring samples merge.
    const int64_t rows = merge(r.down, bin / s.bins_w, r.y, s.height, rows_);
    const int64_t columns = merge(r.across, bin % s.bins_w, r.x, s.width, columns_);
    Cells<T, 4> four;
    int count = 0;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        four.cells[count] = int32_t(rows_[i].index * s.width + columns_[j].index);
        four.weights[count] = T(rows_[i].weight * columns_[j].weight * r.weight);
        if (++count == 4) visit(four, 4), count = 0;
      }
    }
    if (count > 0) visit(four, count);
  }

 private:
  struct Line {
    int32_t index;
    double weight;
  };

  int64_t merge(const Axis& axis, int64_t bin, double origin, int64_t size, Line* lines) const {
    int64_t count = 0;
    const auto add = [&](int32_t index, double weight) {
      for (int64_t i = greater<int64_t>(count - 2, 0); i < count; ++i) {
        if (lines[i].index == index) return void(lines[i].weight += weight);
      }
      lines[count++] = {index, weight};
    };
    const Run run = run_of(axis, bin, longest_);
    for (int64_t i = 0; i < run.count; ++i) {
      const Between place = between(origin + distance_of(axis, run, i), size);
      if (place.low >= 0) add(place.low, 1 - place.share), add(place.high, place.share);
    }
    return count;
  }

  const int64_t longest_;
  const Buffer<Line> rows_, columns_;
};

// Calls use(c, value) with the weighted sum of four cells, for channels c onwards.
template <typename T, typename Use>
MMEXT_INLINE void blend(const T* map, int64_t channels, const Cells<T, 4> four, const Use& use) {
  const T *a = map + four.cells[0] * channels, *b = map + four.cells[1] * channels;
  const T *d = map + four.cells[2] * channels, *e = map + four.cells[3] * channels;
  for_lanes<T>(channels, [&](int64_t c, auto lanes) {
    using V = decltype(lanes);
    use(c, four.weights[0] * load<V>(a + c) + four.weights[1] * load<V>(b + c) +
               four.weights[2] * load<V>(d + c) + four.weights[3] * load<V>(e + c));
  });
}

template <typename T>
MMEXT_INLINE void add_scaled(T* to, const T* from, int64_t count, T weight) {
  for_lanes<T>(count, [&](int64_t c, auto lanes) {
    using V = decltype(lanes);
    store(to + c, load<V>(to + c) + weight * load<V>(from + c));
  });
}

template <typename T>
void mean_of_bin(const Weigher<T>& weigher, const Shape& s, const Region& r, int64_t bin,
                 const T* map, T* mean) {
  const int64_t channels = s.channels;
  fill(mean, channels, T(0));
  weigher.for_cells(s, r, bin, [=](const Cells<T, 4>& four, int count) {
    if (count == 4) {
      return blend(map, channels, four, [=](int64_t c, auto value) {
        store(mean + c, load<decltype(value)>(mean + c) + value);
      });
    }
    for (int i = 0; i < count; ++i) {
      add_scaled(mean, map + four.cells[i] * channels, channels, four.weights[i]);
    }
  });
}

template <typename T>
void max_of_bin(const Shape& s, const Region& r, int64_t longest, int64_t bin, const T* map,
                T* best, T* ys) {
  T* const xs = ys + s.channels;
  int64_t seen = 0;
  for_spots<T>(s, r, longest, bin, [&](const Spot<T> spot) {
    if (seen++ == 0) {
      fill(best, s.channels, -T(INFINITY));
      fill(ys, s.channels, spot.y);
      fill(xs, s.channels, spot.x);
    }
    blend<T>(map, s.channels, spot, [&](int64_t c, auto value) {
      using V = decltype(value);
      const auto wins = beats(value, load<V>(best + c));
      store(best + c, wins ? value : load<V>(best + c));
      store(ys + c, wins ? spot.y - V{} : load<V>(ys + c));
      store(xs + c, wins ? spot.x - V{} : load<V>(xs + c));
    });
  });
  for (int64_t c = 0; c < s.channels; ++c) {
    if (zero_wins(r, seen, seen ? best[c] : 0)) best[c] = 0, ys[c] = xs[c] = -1;
  }
}

}  // namespace

template <Isa, typename T>
void cpu_forward(const Forward<T>& p, const Settings& settings, T* points) {
  const int64_t longest = longest_on_any_level(p.s, p.pyramid, settings);
  const int64_t size = p.s.bins * p.s.channels;
  for_roi_shares(p.s, [&](int64_t begin, int64_t end) {
    const Weigher<T> weigher(longest);
    const Buffer<T> tile(size), point_tile(points ? 2 * size : 0);
    for (int64_t i = begin; i < end; ++i) {
      const Level& level = p.pyramid.levels[level_of(p.pyramid, i)];
      const Shape s = on_level(p.s, level);
      const Region r = make_region(s, settings, level.scale, p.rois + i * s.columns);
      const T* const map = map_of<T>(s, level, r.image);
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        T* const values = tile + bin * s.channels;
        points ? max_of_bin(s, r, longest, bin, map, values, point_tile + 2 * bin * s.channels)
               : mean_of_bin(weigher, s, r, bin, map, values);
      }
      store_tile<T>(s, s.channels, i, tile, p.output);
      if (points) store_tile<T>(s, 2 * s.channels, i, point_tile, points);
    }
  });
}

template <Isa, typename T>
void cpu_backward(const Backward<T>& p, const Settings& settings, const T* points) {
  if (points) return add_at_sources<AtPoint>(p, points);
  for_channel_shares(p.s, [&](int64_t first, int64_t count) {
    const Weigher<T> weigher(longest_on_any_level(p.s, p.pyramid, settings));
    const Buffer<T> tile(p.s.planar ? p.s.bins * count : 0);
    const int64_t channels = p.s.channels;
    for (int64_t i = 0; i < p.s.rois; ++i) {
      const Level& level = p.pyramid.levels[level_of(p.pyramid, i)];
      const Shape s = on_level(p.s, level);
      const Region r = make_region(s, settings, level.scale, p.rois + i * s.columns);
      if (r.image < 0) continue;
      const T* const given = p.grad_output + pooled_at(s, channels, i, first, 0);
      if (s.planar) transpose<T, T>(given, count, s.bins, tile);
      T* const map = map_of<T>(s, level, r.image) + first;
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        const T* const grad = s.planar ? tile + bin * count : given + bin * channels;
        weigher.for_cells(s, r, bin, [=](const Cells<T, 4>& four, int real) {
          for (int k = 0; k < real; ++k) {
            add_scaled(map + four.cells[k] * channels, grad, count, four.weights[k]);
          }
        });
      }
    }
  });
}

template void cpu_forward<kIsa>(const Forward<float>&, const Settings&, float*);
template void cpu_forward<kIsa>(const Forward<double>&, const Settings&, double*);
template void cpu_backward<kIsa>(const Backward<float>&, const Settings&, const float*);
template void cpu_backward<kIsa>(const Backward<double>&, const Settings&, const double*);

}  // namespace mmext::roi::align
