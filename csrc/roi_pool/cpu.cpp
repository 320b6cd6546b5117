// Each cell of a bin is held against the best so far, a vector of channels at a time.
#include "common/roi_cpu.h"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

// An integer as wide as T, so that one comparison selects both values and indices.
template <typename T>
using Index = decltype(+(Vec<T>{} < Vec<T>{})[0]);

template <typename T>
void pool_bin(const Shape& s, const T* map, Span rows, Span columns, T* best, Index<T>* at) {
  const int64_t channels = s.channels, width = s.width;
  const bool empty = rows.begin >= rows.end || columns.begin >= columns.end;
  // Starting from the first cell's index makes it win if every value is minus infinity.
  fill(best, channels, empty ? T(0) : -T(INFINITY));
  fill(at, channels, Index<T>(empty ? -1 : rows.begin * width + columns.begin));
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    for (int64_t x = columns.begin; x < columns.end; ++x) {
      const Index<T> cell = Index<T>(y * width + x);
      const T* const values = map + cell * channels;
      int64_t c = 0;
      for (; c + kLanes<T> <= channels; c += kLanes<T>) {
        const Vec<T> value = load<Vec<T>>(values + c), old = load<Vec<T>>(best + c);
        const auto wins = beats(value, old);
        store(best + c, wins ? value : old);
        store(at + c, wins ? splat(cell) : load<Vec<Index<T>>>(at + c));
      }
      for (; c < channels; ++c) {
        if (beats(values[c], best[c])) best[c] = values[c], at[c] = cell;
      }
    }
  }
}

}  // namespace

template <Isa, typename T>
void cpu_forward(const Forward<T>& p, const Settings& settings, int32_t* indices) {
  const Shape& s = p.s;
  for_roi_shares(s, [&](int64_t begin, int64_t end) {
    const Buffer<T> best(s.bins * s.channels);
    const Buffer<Index<T>> at(s.bins * s.channels);
    for (int64_t i = begin; i < end; ++i) {
      const double* const roi = p.rois + i * s.columns;
      const int64_t image = image_of(s, roi);
      const Side across = side_of(roi[1], roi[3], settings);
      const Side down = image < 0 ? Side{0, 0} : side_of(roi[2], roi[4], settings);
      const T* const map = p.input + greater<int64_t>(image, 0) * s.cells * s.channels;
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

template void cpu_forward<kIsa>(const Forward<float>&, const Settings&, int32_t*);
template void cpu_forward<kIsa>(const Forward<double>&, const Settings&, int32_t*);
template void cpu_backward<kIsa>(const Backward<float>&, const int32_t*);
template void cpu_backward<kIsa>(const Backward<double>&, const int32_t*);

}  // namespace mmext::roi::pool
