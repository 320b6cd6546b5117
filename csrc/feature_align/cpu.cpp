// Each link serves a vector of channels. A planar (NCHW) map is transposed a few planes at a time,
// while they are in cache.
#include "common/roi_cpu.h"
#include "feature_align/kernel.h"

namespace mmext::feature_align {
namespace {

constexpr int64_t kPlanes = 16, kStripCells = 64, kElementsPerThread = 1 << 14;

// `map` is channels-last, and begins at `first_row`.
template <typename T>
MMEXT_INLINE void sum_row(const Problem<T>& p, int64_t row, const T* map, int64_t first_row,
                          int64_t channels, T* sums) {
  const Links<T> links = p.links;
  const int64_t begin = links.starts[row], end = links.starts[row + 1], rows = p.g.rows;
  for_lanes<T>(channels, [&](int64_t c, auto lanes) {
    using V = decltype(lanes);
    V sum = load<V>(map + (row - first_row) * channels + c);
    for (int64_t i = begin; i < end; ++i) {
      if (links.sources[i] == rows) continue;
      sum += links.weights[i] * load<V>(map + (links.sources[i] - first_row) * channels + c);
    }
    store(sums + c, sum);
  });
}

template <typename T>
void sum_planes(const Problem<T>& p, int64_t image, int64_t first, T* map) {
  const int64_t cells = p.g.cells, count = lesser(kPlanes, p.g.channels - first);
  const int64_t offset = (image * p.g.channels + first) * cells;
  roi::transpose(p.input + offset, count, cells, map);
  T strip[kStripCells * kPlanes];
  for (int64_t start = 0; start < cells; start += kStripCells) {
    const int64_t length = lesser(kStripCells, cells - start);
    for (int64_t i = 0; i < length; ++i) {
      sum_row(p, image * cells + start + i, map, image * cells, count, strip + i * count);
    }
    for (int64_t c = 0; c < count; ++c) {
      T* const to = p.output + offset + c * cells + start;
      for (int64_t i = 0; i < length; ++i) to[i] = strip[i * count + c];
    }
  }
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  const Grid& g = p.g;
  if (!g.planar) {
    return parallel_for(g.rows, kElementsPerThread / g.channels, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        sum_row(p, row, p.input, 0, g.channels, p.output + row * g.channels);
      }
    });
  }
  const int64_t groups = ceil_div(g.channels, kPlanes);
  const int64_t size = g.cells * lesser(kPlanes, g.channels);
  parallel_for(g.images * groups, kElementsPerThread / size, [&](int64_t begin, int64_t end) {
    const Buffer<T> map(size);
    for (int64_t i = begin; i < end; ++i) sum_planes<T>(p, i / groups, i % groups * kPlanes, map);
  });
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::feature_align
