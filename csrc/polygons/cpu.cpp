// A row's envelope (bounding box) is compared with the columns' a vector at a time, and only the
// pairs that intersect are computed. The tasks with a result per row are scalar code, which op.cpp
// builds once.
#include "common/envelopes.h"
#include "polygons/kernel.h"
#include "polygons/math.h"

namespace mmext::poly {
namespace {

// Less work than this is not worth waking a thread for.
constexpr int64_t kPairsPerThread = 4096;
constexpr int64_t kShapesPerThread = 512;

struct Column {
  Edges<EdgeVec> edges;
  Quad quad;
};

template <typename Shape>
__attribute__((noinline)) double overlap_with(const Shape& shape, const Column& column,
                                              bool over_first) {
  return overlap(shape, column.quad, column.edges, over_first);
}

// Calls visit(column) for each column whose envelope intersects `box`.
template <typename T, typename Visit>
MMEXT_INLINE void for_near(const Envelope<T>& box, const Envelope<Vec<T>>* groups, int64_t count,
                           const Visit& visit) {
  const Envelope<Vec<T>> spread = splat_envelope(box);
  for (int64_t g = 0; g < count; ++g) {
    for (unsigned lanes = bits(envelopes_meet(spread, groups[g])); lanes; lanes &= lanes - 1) {
      visit(g * kLanes<T> + __builtin_ctz(lanes));
    }
  }
}

template <int N, typename T>
void all_pairs(const Pairs<T>& p) {
  const int64_t group_count = ceil_div(p.columns, kLanes<T>);
  const Buffer<Envelope<Vec<T>>> groups(group_count);
  const Buffer<Column> columns(N == 1 ? 0 : p.columns);
  parallel_for(group_count, kShapesPerThread / kLanes<T>, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) groups[g] = splat_envelope(no_envelope<T>());
    for (int64_t j = begin * kLanes<T>; j < lesser(end * kLanes<T>, p.columns); ++j) {
      const T* const corners = p.second + 8 * j;
      set_lane<Envelope, T>(groups[j / kLanes<T>], j % kLanes<T>, envelope_of<4>(corners));
      if constexpr (N != 1) {
        columns[j].quad = make_quad(corners);
        columns[j].edges = edges_of<EdgeVec>(columns[j].quad);
      }
    }
  });

  const int64_t grain = lesser(kPairsPerThread / p.columns, kShapesPerThread);
  parallel_for(p.rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T* const xy = p.first + 2 * N * i;
      T* const row = p.result + i * p.columns;
      __builtin_memset(row, 0, p.columns * sizeof(T));
      if constexpr (N == 1) {
        for_near<T>(envelope_of<N>(xy), groups, group_count,
                    [&](int64_t j) { row[j] = encloses(p.second + 8 * j, point_at(xy, 0)); });
      } else {
        // Many rows intersect no column, and never need their hull.
        decltype(make_shape<N>(xy)) shape;
        bool made = false;
        for_near<T>(envelope_of<N>(xy), groups, group_count, [&](int64_t j) {
          if (!made) shape = make_shape<N>(xy), made = true;
          row[j] = T(overlap_with(shape, columns[j], p.over_first));
        });
      }
    }
  });
}

}  // namespace

template <Isa, typename T>
void cpu(const Pairs<T>& p) {
  if (p.row_points == 1) return all_pairs<1>(p);
  p.row_points == 4 ? all_pairs<4>(p) : all_pairs<kSetPoints>(p);
}

template void cpu<kIsa>(const Pairs<float>&);
template void cpu<kIsa>(const Pairs<double>&);

}  // namespace mmext::poly
