#include "common/op.h"
#include "polygons/kernel.h"
#include "polygons/math.h"

namespace mmext::poly {
namespace {

// Fewer rows than this are not worth waking a thread for.
constexpr int64_t kRowsPerThread = 128;

void expect_rows(const char* op, const char* argument, const Tensor& rows, int64_t columns,
                 const char* fields) {
  MMEXT_EXPECT(rows.dim() == 2 && rows.size(1) == columns, op, argument,
               c10::str("of shape [N, ", columns, "] (", fields, ")"), rows.sizes());
  expect_floating(op, argument, rows);
}

void expect_quads(const char* op, const char* argument, const Tensor& quads) {
  expect_rows(op, argument, quads, 8, "x1, y1, ..., x4, y4");
}

void expect_sets(const char* op, const Tensor& pointsets) {
  expect_rows(op, "pointsets", pointsets, 2 * kSetPoints, "x1, y1, ..., x9, y9");
}

template <typename Task>
void run_each(const char* op, at::Device device, const Task& task) {
  if (run_on_gpu(device, [&](auto stream) { cuda_each(op, task, stream); })) return;
  const auto rows = [](const void* context, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) compute(*static_cast<const Task*>(context), i);
  };
  run_parallel(task.count, kRowsPerThread, rows, &task);
}

Tensor all_pairs(const Tensor& rows, const Tensor& quads, bool over_first) {
  const auto type = compute_type(rows, quads);
  Tensor result = new_tensor({rows.size(0), quads.size(0)}, rows.options().dtype(type));
  if (result.numel() == 0) return result;
  const Tensor first = dense(rows, type), second = dense(quads, type);
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    const Pairs<T> pairs = {reading<T>(first), reading<T>(second),    rows.size(0),
                            quads.size(0),     int(rows.size(1) / 2), over_first,
                            writing<T>(result)};
    const auto on_gpu = [&](auto stream) {
      const Tensor workspace =
          new_tensor({cuda_workspace_bytes(pairs)}, result.options().dtype(at::kByte));
      cuda(pairs, workspace.data_ptr(), stream);
    };
    if (!run_on_gpu(result.device(), on_gpu)) with_isa([&](auto isa) { cpu<isa.value>(pairs); });
  });
  return result;
}

Tensor box_iou_quadri(const Tensor& bboxes1, const Tensor& bboxes2, c10::string_view mode,
                      bool aligned) {
  constexpr const char* kOp = "box_iou_quadri";
  expect_quads(kOp, "bboxes1", bboxes1);
  expect_quads(kOp, "bboxes2", bboxes2);
  MMEXT_EXPECT(mode == "iou" || mode == "iof", kOp, "mode", "'iou' or 'iof'", "'", mode, "'");
  if (!aligned) return all_pairs(bboxes1, bboxes2, mode == "iof");

  const int64_t count = bboxes1.size(0);
  MMEXT_EXPECT(bboxes2.size(0) == count, kOp, "bboxes2",
               c10::str("as long as bboxes1 (", count, ") when aligned"), bboxes2.size(0));
  const auto type = compute_type(bboxes1, bboxes2);
  const Tensor first = dense(bboxes1, type), second = dense(bboxes2, type);
  Tensor result = new_tensor({count}, first.options());
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    run_each(kOp, result.device(),
             AlignedOverlaps<T>{count, reading<T>(first), reading<T>(second), mode == "iof",
                                writing<T>(result)});
  });
  return result;
}

Tensor points_in_polygons(const Tensor& points, const Tensor& polygons) {
  expect_rows("points_in_polygons", "points", points, 2, "x, y");
  expect_quads("points_in_polygons", "polygons", polygons);
  return dense(all_pairs(points, polygons, false), at::kFloat);
}

Tensor convex_iou(const Tensor& pointsets, const Tensor& polygons) {
  expect_sets("convex_iou", pointsets);
  expect_quads("convex_iou", "polygons", polygons);
  return all_pairs(pointsets, polygons, false);
}

Tensor min_area_polygons(const Tensor& pointsets) {
  constexpr const char* kOp = "min_area_polygons";
  expect_sets(kOp, pointsets);
  const Tensor sets = dense(pointsets, compute_type(pointsets));
  Tensor corners = new_tensor({sets.size(0), 8}, sets.options());
  with_compute_type(sets.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    run_each(kOp, sets.device(),
             Rectangles<T>{sets.size(0), reading<T>(sets), writing<T>(corners)});
  });
  return corners;
}

std::tuple<Tensor, Tensor> convex_giou(const Tensor& pointsets, const Tensor& polygons) {
  constexpr const char* kOp = "convex_giou";
  expect_sets(kOp, pointsets);
  expect_quads(kOp, "polygons", polygons);
  const int64_t count = pointsets.size(0);
  MMEXT_EXPECT(polygons.size(0) == count, kOp, "polygons",
               c10::str("as long as pointsets (", count, ")"), polygons.size(0));
  const auto type = compute_type(pointsets, polygons);
  const Tensor sets = dense(pointsets, type), quads = dense(polygons, type);
  const Tensor values = new_tensor({count}, sets.options());
  const Tensor gradients = new_tensor(sets.sizes(), sets.options());
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    run_each(kOp, sets.device(),
             GeneralizedIous<T>{count, reading<T>(sets), reading<T>(quads), writing<T>(values),
                                writing<T>(gradients)});
  });
  return {values, gradients};
}

constexpr const char* kDiffIou = "diff_iou_rotated_2d";

void expect_box_pairs(const Tensor& box1, const Tensor& box2) {
  MMEXT_EXPECT(box1.dim() == 3 && box1.size(2) == 5, kDiffIou, "box1",
               "of shape [B, N, 5] (cx, cy, w, h, angle)", box1.sizes());
  expect_floating(kDiffIou, "box1", box1);
  MMEXT_EXPECT(box2.sizes() == box1.sizes(), kDiffIou, "box2",
               c10::str("of the shape of box1, ", box1.sizes()), box2.sizes());
  expect_floating(kDiffIou, "box2", box2);
}

Tensor diff_iou(const Tensor& box1, const Tensor& box2) {
  expect_box_pairs(box1, box2);
  const auto type = compute_type(box1, box2);
  const Tensor first = dense(box1, type), second = dense(box2, type);
  Tensor result = new_tensor(first.sizes().slice(0, 2), first.options());
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    run_each(kDiffIou, result.device(),
             BoxIous<T>{result.numel(), reading<T>(first), reading<T>(second), writing<T>(result)});
  });
  return result;
}

std::tuple<Tensor, Tensor> diff_iou_backward(const Tensor& grad_output, const Tensor& box1,
                                             const Tensor& box2) {
  expect_box_pairs(box1, box2);
  MMEXT_EXPECT(grad_output.sizes() == box1.sizes().slice(0, 2), kDiffIou, "grad_output",
               c10::str("of shape ", box1.sizes().slice(0, 2)), grad_output.sizes());
  expect_floating(kDiffIou, "grad_output", grad_output);
  const auto type = compute_type(box1, box2);
  const Tensor first = dense(box1, type), second = dense(box2, type);
  const Tensor grad = dense(grad_output, type);
  const Tensor grad_first = new_tensor(first.sizes(), first.options());
  const Tensor grad_second = new_tensor(first.sizes(), first.options());
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    run_each(
        kDiffIou, grad.device(),
        BoxIouGradients<T>{grad.numel(), reading<T>(grad), reading<T>(first), reading<T>(second),
                           writing<T>(grad_first), writing<T>(grad_second)});
  });
  return {dense(grad_first, box1.scalar_type()), dense(grad_second, box2.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(box_iou_quadri), Gradient::kNone,
            "box_iou_quadri(Tensor bboxes1, Tensor bboxes2, str mode='iou', bool aligned=False) "
            "-> Tensor");
  define_op(m, TORCH_FN(points_in_polygons), Gradient::kNone,
            "points_in_polygons(Tensor points, Tensor polygons) -> Tensor");
  define_op(m, TORCH_FN(min_area_polygons), Gradient::kNone,
            "min_area_polygons(Tensor pointsets) -> Tensor");
  define_op(m, TORCH_FN(convex_iou), Gradient::kNone,
            "convex_iou(Tensor pointsets, Tensor polygons) -> Tensor");
  define_op(m, TORCH_FN(convex_giou), Gradient::kNone,
            "convex_giou(Tensor pointsets, Tensor polygons) -> (Tensor, Tensor)");
  define_op(m, TORCH_FN(diff_iou), Gradient::kInPython,
            "diff_iou_rotated_2d(Tensor box1, Tensor box2) -> Tensor");
  define_op(m, TORCH_FN(diff_iou_backward), Gradient::kRefused,
            "diff_iou_rotated_2d_backward(Tensor grad_output, Tensor box1, Tensor box2) "
            "-> (Tensor, Tensor)");
}

}  // namespace mmext::poly
