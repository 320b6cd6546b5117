#include "common/op.h"
#include "box_iou_rotated/kernel.h"

namespace mmext::iou {
namespace {

constexpr const char* kOp = "box_iou_rotated";

void expect_boxes(const char* argument, const Tensor& boxes) {
  MMEXT_EXPECT(boxes.dim() == 2 && boxes.size(1) == 5, kOp, argument,
               "of shape [N, 5] (cx, cy, w, h, angle)", boxes.sizes());
  expect_floating(kOp, argument, boxes);
}

Tensor run(const Tensor& bboxes1, const Tensor& bboxes2, c10::string_view mode, bool aligned,
           bool clockwise) {
  expect_boxes("bboxes1", bboxes1);
  expect_boxes("bboxes2", bboxes2);
  MMEXT_EXPECT(mode == "iou" || mode == "iof", kOp, "mode", "'iou' or 'iof'", "'", mode, "'");
  const int64_t rows = bboxes1.size(0), columns = bboxes2.size(0);
  MMEXT_EXPECT(!aligned || rows == columns, kOp, "bboxes2",
               c10::str("as long as bboxes1 (", rows, ") when aligned"), columns);

  const auto type = compute_type(bboxes1, bboxes2);
  const auto options = bboxes1.options().dtype(type);
  Tensor result = aligned ? new_tensor({rows}, options) : new_tensor({rows, columns}, options);
  if (result.numel() == 0) return result;
  const Tensor first = dense(bboxes1, type), second = dense(bboxes2, type);
  with_compute_type(type, [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> problem = {first.const_data_ptr<T>(),
                                second.const_data_ptr<T>(),
                                rows,
                                columns,
                                T(clockwise ? 1 : -1),
                                mode == "iof",
                                aligned,
                                result.data_ptr<T>()};
    const auto on_gpu = [&](auto stream) {
      constexpr int64_t kFields = sizeof(Frame<T>) / sizeof(T);
      const Tensor frames = new_tensor({aligned ? 0 : rows + columns, kFields}, options);
      cuda(problem, static_cast<Frame<T>*>(frames.data_ptr()), stream);
    };
    if (!run_on_gpu(result.device(), on_gpu)) with_isa([&](auto isa) { cpu<isa.value>(problem); });
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(run), Gradient::kNone,
            "box_iou_rotated(Tensor bboxes1, Tensor bboxes2, str mode='iou', bool aligned=False, "
            "bool clockwise=True) -> Tensor");
}

}  // namespace mmext::iou
