#include "common/op.h"

#include "box_iou_rotated/kernel.h"

namespace mmext::iou {
namespace {

// mmext/ops/kernels/box_iou_rotated.py allocates the workspace for the frames.
static_assert(sizeof(Frame<float>) == 7 * sizeof(float));
static_assert(sizeof(Frame<double>) == 7 * sizeof(double));

void run(const Call& call, Data first, Data second, int64_t rows, int64_t columns, bool clockwise,
         bool over_first, bool aligned, Data result, Data frames) {
  with_compute_type(call, [&](auto zero) {
    using T = decltype(zero);
    const T turn = clockwise ? 1 : -1;
    const Problem<T> problem = {first, second, rows, columns, turn, over_first, aligned, result};
    Frame<T>* const room = frames;
    if (run_on_gpu(call, [&](auto stream) { cuda(problem, room, stream); })) return;
    with_isa(call, [&](auto isa) { cpu<isa.value>(problem); });
  });
}

}  // namespace

MMEXT_ENTRY(box_iou_rotated, run)

}  // namespace mmext::iou
