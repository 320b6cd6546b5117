#include "common/op.h"

#include "chamfer_distance/kernel.h"

namespace mmext::chamfer {
namespace {

// Runs the kernel of make(T{}).
template <typename Make>
void run(const Call& call, const Make& make) {
  with_compute_type(call, [&](auto zero) {
    const auto problem = make(zero);
    if (run_on_gpu(call, [&](auto stream) { cuda(problem, stream); })) return;
    with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
  });
}

void forward(const Call& call, int64_t sets, int64_t count, int64_t other_count, Data points,
             Data others, Data distances, Data nearest) {
  run(call, [&](auto zero) {
    return Forward<decltype(zero)>{sets, count, other_count, points, others, distances, nearest};
  });
}

void backward(const Call& call, int64_t sets, int64_t count, Data points, Data grad, Data nearest,
              int64_t other_count, Data others, Data other_grad, Data other_nearest, Data result) {
  run(call, [&](auto zero) {
    return Backward<decltype(zero)>{sets,
                                    {count, points, grad, nearest},
                                    {other_count, others, other_grad, other_nearest},
                                    result};
  });
}

}  // namespace

MMEXT_ENTRY(chamfer_distance, forward)
MMEXT_ENTRY(chamfer_distance_backward, backward)

}  // namespace mmext::chamfer
