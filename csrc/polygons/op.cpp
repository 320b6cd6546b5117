#include "common/op.h"

#include "polygons/kernel.h"
#include "polygons/math.h"

namespace mmext::poly {
namespace {

// Fewer rows than this are not worth waking a thread for.
constexpr int64_t kRowsPerThread = 128;

// Runs the Task<T> that has these fields.
template <template <typename> class Task, typename... Fields>
void run_each(const Call& call, const char* op, Fields... fields) {
  with_compute_type(call, [&](auto zero) {
    using Typed = Task<decltype(zero)>;
    const Typed task = {fields...};
    if (run_on_gpu(call, [&](auto stream) { cuda_each(op, task, stream); })) return;
    const auto rows = [](const void* context, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) compute(*static_cast<const Typed*>(context), i);
    };
    run_parallel(task.count, kRowsPerThread, rows, &task);
  });
}

int64_t workspace_bytes(const Call& call, int64_t rows, int64_t columns, int64_t row_points) {
  int64_t bytes = 0;
  run_on_gpu(call, [&](auto) {
    with_compute_type(call, [&](auto zero) {
      bytes = cuda_workspace_bytes(
          Pairs<decltype(zero)>{nullptr, nullptr, rows, columns, int(row_points), false, nullptr});
    });
  });
  return bytes;
}

void all_pairs(const Call& call, Data first, Data second, int64_t rows, int64_t columns,
               int64_t row_points, bool over_first, Data result, Data workspace) {
  with_compute_type(call, [&](auto zero) {
    using T = decltype(zero);
    const Pairs<T> pairs = {first, second, rows, columns, int(row_points), over_first, result};
    if (run_on_gpu(call, [&](auto stream) { cuda(pairs, workspace.address, stream); })) return;
    with_isa(call, [&](auto isa) { cpu<isa.value>(pairs); });
  });
}

void aligned(const Call& call, int64_t count, Data first, Data second, bool over_first,
             Data result) {
  run_each<AlignedOverlaps>(call, "box_iou_quadri", count, first, second, over_first, result);
}

void rectangles(const Call& call, int64_t count, Data sets, Data corners) {
  run_each<Rectangles>(call, "min_area_polygons", count, sets, corners);
}

void giou(const Call& call, int64_t count, Data sets, Data quads, Data values, Data gradients) {
  run_each<GeneralizedIous>(call, "convex_giou", count, sets, quads, values, gradients);
}

void diff_iou(const Call& call, int64_t count, Data first, Data second, Data result) {
  run_each<BoxIous>(call, "diff_iou_rotated_2d", count, first, second, result);
}

void diff_iou_backward(const Call& call, int64_t count, Data grad, Data first, Data second,
                       Data grad_first, Data grad_second) {
  run_each<BoxIouGradients>(call, "diff_iou_rotated_2d", count, grad, first, second, grad_first,
                            grad_second);
}

}  // namespace

MMEXT_ENTRY(polygon_pairs_gpu_workspace_bytes, workspace_bytes)
MMEXT_ENTRY(polygon_pairs, all_pairs)
MMEXT_ENTRY(box_iou_quadri_aligned, aligned)
MMEXT_ENTRY(min_area_polygons, rectangles)
MMEXT_ENTRY(convex_giou, giou)
MMEXT_ENTRY(diff_iou_rotated, diff_iou)
MMEXT_ENTRY(diff_iou_rotated_backward, diff_iou_backward)

}  // namespace mmext::poly
