#include "common/op.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "feature_align/kernel.h"

namespace mmext::feature_align {
namespace {

// images, channels, height, width, planar
using GridWords = Sizes<5>;
struct LinkWords {
  static constexpr const char* kLetters = "QQQ";

  template <typename A>
  Links<A> as() const {
    return {starts, sources, weights};
  }

  Data starts, sources, weights;
};

Grid grid_of(const GridWords& w) { return {w[0], w[1], w[2], w[3], w[4] != 0}; }

void list(const Call& call, GridWords grid, Data fields, double scale, int64_t points,
          LinkWords links) {
  const Grid g = grid_of(grid);
  const Boxes boxes = {fields, scale, int(points)};
  with_compute_type(call, [&](auto zero) {
    using A = decltype(zero);
    const Links<A> listed = links.as<A>();
    if (run_on_gpu(call, [&](auto stream) { CudaLinks<A>::list(g, boxes, listed, stream); }))
      return;
    for (int64_t row = 0; row < g.rows; ++row) link_row(g, boxes, row, listed);
  });
}

// A counting sort by source, which keeps the links of each in the order of their rows.
template <typename A>
void reverse_on_cpu(int64_t rows, int per_row, const Links<A>& links, const Links<A>& reversed) {
  std::vector<int32_t> next(rows + 2);
  for (int64_t i = 0; i < rows * per_row; ++i) ++next[links.sources[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy_n(next.begin(), rows + 1, reversed.starts);
  for (int32_t i = 0; i < rows * per_row; ++i) {
    const int32_t place = next[links.sources[i]]++;
    reversed.sources[place] = i / per_row;
    reversed.weights[place] = links.weights[i];
  }
}

// Only a GPU is given the sources sorted, with their order.
void reverse(const Call& call, int64_t rows, int64_t per_row, LinkWords links, Data sorted,
             Data order, LinkWords reversed) {
  with_compute_type(call, [&](auto zero) {
    using A = decltype(zero);
    const Reversal<A> reversal = {rows, per_row, sorted, order, links.weights, reversed.as<A>()};
    if (run_on_gpu(call, [&](auto stream) { CudaLinks<A>::reverse(reversal, stream); })) return;
    reverse_on_cpu(rows, int(per_row), links.as<A>(), reversed.as<A>());
  });
}

void add(const Call& call, GridWords grid, LinkWords links, Data input, Data output) {
  const auto problem = [&](auto zero) {
    using T = decltype(zero);
    return Problem<T>{grid_of(grid), links.as<Sum<T>>(), input, output};
  };
  dispatch(
      call, [&](auto isa, auto zero) { cpu<isa.value>(problem(zero)); },
      [&](auto stream, auto zero) { cuda(problem(zero), stream); });
}

}  // namespace

MMEXT_ENTRY(feature_align_list, list)
MMEXT_ENTRY(feature_align_reverse, reverse)
MMEXT_ENTRY(feature_align_add, add)

}  // namespace mmext::feature_align
