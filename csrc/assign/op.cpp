#include "common/op.h"

#include "assign/kernel.h"

namespace mmext::assign {
namespace {

void run(const Call& call, int64_t images, int64_t count, int64_t columns, Data anchors,
         Data usable, Data objects, Data starts, double positive, double negative_low,
         double negative_high, double least_claim, bool claims_all, Data match, Data best,
         Data records) {
  with_compute_type(call, [&](auto zero) {
    using T = decltype(zero);
    // torch, too, rounds a threshold to the tensor's type before it compares.
    const Rule<T> rule = {T(positive), T(negative_low), T(negative_high), T(least_claim),
                          claims_all};
    const Problem<T> problem = {images,  count,  int(columns), anchors, usable,
                                objects, starts, rule,         match,   best};
    if (run_on_gpu(call, [&](auto stream) { cuda(problem, records, stream); })) return;
    with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
  });
}

}  // namespace

MMEXT_ENTRY(max_iou_assign, run)

}  // namespace mmext::assign
