#include "common/op.h"

#include "task_aligned/kernel.h"

namespace mmext::aligned {
namespace {

static_assert(sizeof(Pick) == 16, "Python gives each pick two int64.");

void check_labels(const int64_t* labels, int64_t count, int64_t classes) {
  for (int64_t i = 0; i < count; ++i) {
    if (labels[i] >= 0 && labels[i] < classes) continue;
    refuse("each of labels must be 0 or more and below the number of classes, %lld, got %lld",
           (long long)classes, (long long)labels[i]);
  }
}

void run(const Call& call, int64_t images, int64_t count, int64_t classes, Data points, Data logits,
         Data boxes, Data usable, Data objects, Data labels, Data starts, int64_t topk,
         double alpha, double beta, double min_size, Data picks, Data kept, Data bids, Data match,
         Data quality) {
  const Rule rule = {int(topk), alpha, beta, min_size};
  const Ledger ledger = {picks, kept, bids};
  with_compute_type(call, [&](auto zero) {
    const Problem<decltype(zero)> problem = {images, count,  classes, points, logits,
                                             boxes,  usable, objects, labels, starts,
                                             rule,   ledger, match,   quality};
    if (run_on_gpu(call, [&](auto stream) { cuda(problem, stream); })) return;
    // A GPU would have to synchronise to check. There such an object gets no anchor.
    check_labels(problem.labels, problem.starts[images], classes);
    with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
  });
}

}  // namespace

MMEXT_ENTRY(task_aligned_assign, run)

}  // namespace mmext::aligned
