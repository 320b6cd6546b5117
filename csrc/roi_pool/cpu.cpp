// Each cell of a bin is compared with the maximum so far, a vector of channels at a time.
#include "common/roi_cpu.h"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

// An integer as wide as T, so that one comparison selects both values and indices.
template <typename T>
using Index = decltype(+(Vec<T>{} < Vec<T>{})[0]);

// kCount values of type V, a vector or one number, stay in registers while the cells pass.
template <int kCount, typename V, typename I, typename T>
MMEXT_INLINE void pool_channels(const Shape& s, const T* map, Span rows, Span columns, T* best,
                                Index<T>* at) {
  constexpr int kStep = sizeof(V) / sizeof(T);
  const int64_t channels = s.channels, width = s.width;
  V values[kCount];
  I cells[kCount];
  // Starting from the first cell's index makes it win if every value is minus infinity.
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    values[i] = -T(INFINITY) - V{};
    cells[i] = Index<T>(rows.begin * width + columns.begin) - I{};
  }
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    const T* from = map + (y * width + columns.begin) * channels;
    I cell = Index<T>(y * width + columns.begin) - I{};
    for (int64_t x = columns.begin; x < columns.end; ++x, from += channels, cell += 1) {
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const V value = load<V>(from + i * kStep);
        const auto wins = beats(value, values[i]);
        values[i] = wins ? value : values[i];
        cells[i] = wins ? cell : cells[i];
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    store(best + i * kStep, values[i]);
    store(at + i * kStep, cells[i]);
  }
}

template <typename T>
void pool_bin(const Shape& s, const T* map, Span rows, Span columns, T* best, Index<T>* at) {
  if (rows.begin >= rows.end || columns.begin >= columns.end) {
    fill(best, s.channels, T(0));
    return fill(at, s.channels, Index<T>(-1));
  }
  int64_t c = 0;
  for (; c + 4 * kLanes<T> <= s.channels; c += 4 * kLanes<T>) {
    pool_channels<4, Vec<T>, Vec<Index<T>>>(s, map + c, rows, columns, best + c, at + c);
  }
  for (; c + kLanes<T> <= s.channels; c += kLanes<T>) {
    pool_channels<1, Vec<T>, Vec<Index<T>>>(s, map + c, rows, columns, best + c, at + c);
  }
  for (; c < s.channels; ++c) {
    pool_channels<1, T, Index<T>>(s, map + c, rows, columns, best + c, at + c);
  }
}

}  // namespace

template <Isa, typename T>
void cpu_forward(const Forward<T>& p, bool rounded, int32_t* indices) {
  for_roi_shares(p.s, [&](int64_t begin, int64_t end) {
    const Buffer<T> best(p.s.bins * p.s.channels);
    const Buffer<Index<T>> at(p.s.bins * p.s.channels);
    for (int64_t i = begin; i < end; ++i) {
      const Level& level = p.pyramid.levels[level_of(p.pyramid, i)];
      const Shape s = on_level(p.s, level);
      const double* const roi = p.rois + i * s.columns;
      const int64_t image = image_of(s, roi);
      const Side across = side_of(roi[1], roi[3], level.scale, rounded);
      const Side down = image < 0 ? Side{0, 0} : side_of(roi[2], roi[4], level.scale, rounded);
      const T* const map = map_of<T>(s, level, image);
      for (int64_t y = 0, start = 0; y < s.bins_h; ++y) {
        const Span rows = span_of(down, y, s.bins_h, s.height);
        for (int64_t x = 0; x < s.bins_w; ++x, start += s.channels) {
          pool_bin(s, map, rows, span_of(across, x, s.bins_w, s.width), best + start, at + start);
        }
      }
      store_tile<T>(s, s.channels, i, best, p.output);
      store_tile<Index<T>>(s, s.channels, i, at, indices);
    }
  });
}

template <Isa, typename T>
void cpu_backward(const Backward<T>& p, const int32_t* indices) {
  add_at_sources<AtIndex>(p, indices);
}

template void cpu_forward<kIsa>(const Forward<float>&, bool, int32_t*);
template void cpu_forward<kIsa>(const Forward<double>&, bool, int32_t*);
template void cpu_backward<kIsa>(const Backward<float>&, const int32_t*);
template void cpu_backward<kIsa>(const Backward<double>&, const int32_t*);

}  // namespace mmext::roi::pool
