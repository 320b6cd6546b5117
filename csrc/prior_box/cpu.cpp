// A box's x depends only on its column and its y only on its row, so each is computed once.
#include "common/vec.h"
#include "prior_box/kernel.h"
#include "prior_box/math.h"

namespace mmext::prior {
namespace {

using Box = Vec<float, 4>;

// The boxes of the cell at (i, i).
void diagonal_cell(const Problem& p, int64_t i, Box* boxes) {
  using Pair = Vec<double, 2>;
  const Pair cell = double(i) - Pair{}, offset = p.offset - Pair{}, step = {p.step_x, p.step_y};
  for (int64_t k = 0; k < p.priors; ++k) {
    const Pair near = corner(cell, offset, step, load<Pair>(p.reaches + 4 * k), p.clip);
    const Pair far = corner(cell, offset, step, load<Pair>(p.reaches + 4 * k + 2), p.clip);
    boxes[k] = Box{float(near[0]), float(near[1]), float(far[0]), float(far[1])};
  }
}

}  // namespace

template <Isa>
void cpu(const Problem& p) {
  constexpr int64_t kBoxesPerThread = 16384;
  const int64_t priors = p.priors, row = p.width * priors;
  const Buffer<Box> columns(row);
  for (int64_t x = 0; x < p.width; ++x) diagonal_cell(p, x, columns + x * priors);

  parallel_for(p.height, kBoxesPerThread / row, [&](int64_t begin, int64_t end) {
    const Buffer<Box> own_row(priors);
    const Box *const xs = columns, *const ys = own_row, variance = load<Box>(p.variance);
    const int64_t count = priors, length = row;
    for (int64_t y = begin; y < end; ++y) {
      diagonal_cell(p, y, own_row);
      float *const boxes = p.boxes + 4 * y * row, *const variances = p.variances + 4 * y * row;
      for (int64_t i = 0, k = 0; i < length; ++i, k = k + 1 < count ? k + 1 : 0) {
        store(boxes + 4 * i, Vec<int32_t, 4>{1, 0, 1, 0} ? xs[i] : ys[k]);
        store(variances + 4 * i, variance);
      }
    }
  });
}

template void cpu<kIsa>(const Problem&);

}  // namespace mmext::prior
