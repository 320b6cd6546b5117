#include "common/op.h"

#include "gaussian_loss/kernel.h"

namespace mmext::gaussian {
namespace {

// The loss, or with `grad_loss` the gradients.
void run(const Call& call, int64_t count, Data pred, Data target, Data weight, int64_t distance,
         int64_t fun, double tau, double alpha, bool sqrt, bool normalize, double angle_weight,
         Data loss, Data grad_loss, Data grad_pred, Data grad_target) {
  const Rule rule = {Distance(distance), Fun(fun), tau, alpha, sqrt, normalize, angle_weight};
  with_compute_type(call, [&](auto zero) {
    const Problem<decltype(zero)> problem = {count, pred,      target,    weight,     rule,
                                             loss,  grad_loss, grad_pred, grad_target};
    if (run_on_gpu(call, [&](auto stream) { cuda(problem, stream); })) return;
    with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
  });
}

}  // namespace

MMEXT_ENTRY(gaussian_box_loss, run)

}  // namespace mmext::gaussian
