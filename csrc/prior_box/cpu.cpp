#include "common/vec.h"
#include "prior_box/kernel.h"
#include "prior_box/math.h"

namespace mmext::prior {

template <Isa>
void cpu(const Problem& problem) {
  constexpr int64_t kBoxesPerThread = 8192;
  // Half a box at a time where a vector cannot hold a whole one.
  constexpr int kWidth = kLanes<double> < 4 ? 2 : 4;
  using Wide = Vec<double, kWidth>;
  using Narrow = Vec<float, kWidth>;
  const auto pairs = [](double x, double y) {
    const double box[4] = {x, y, x, y};
    return load<Wide>(box);
  };

  const int64_t row = problem.width * problem.priors;
  parallel_for(problem.height, kBoxesPerThread / row, [&](int64_t begin, int64_t end) {
    const Problem p = problem;
    const Wide step = pairs(p.step_x, p.step_y), offset = pairs(p.offset, p.offset);
    int64_t at = 4 * begin * row;
    for (int64_t y = begin; y < end; ++y) {
      for (int64_t x = 0; x < p.width; ++x) {
        const Wide cell = pairs(x, y);
        for (int64_t i = 0; i < 4 * p.priors; i += kWidth, at += kWidth) {
          const Wide value = corner(cell, offset, step, load<Wide>(p.reaches + i), p.clip);
          store(p.boxes + at, __builtin_convertvector(value, Narrow));
          store(p.variances + at, load<Narrow>(p.variance + i % 4));
        }
      }
    }
  });
}

template void cpu<kIsa>(const Problem&);

}  // namespace mmext::prior
