#include "common/op.h"

#include "prior_box/kernel.h"

namespace mmext::prior {
namespace {

// `numbers` is in the host's memory: step_x, step_y, offset, the four variances, and the reaches.
void run(const Call& call, Sizes<3> shape, Data numbers, bool clip, Data boxes, Data variances) {
  const double* const n = numbers;
  const Problem problem = {shape[0], shape[1], shape[2],
                           n + 7,    n[0],     n[1],
                           n[2],     clip,     {float(n[3]), float(n[4]), float(n[5]), float(n[6])},
                           boxes,    variances};
  if (run_on_gpu(call, [&](auto stream) { cuda(problem, stream); })) return;
  with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
}

}  // namespace

MMEXT_ENTRY(prior_box, run)

}  // namespace mmext::prior
