#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "common/op.h"
#include "nms/kernel.h"

namespace mmext::nms {
namespace {

// Rows by falling score, ties by index, NaN last. A radix sort: a comparison sort would take longer
// than the suppression itself.
template <typename T>
std::vector<int64_t> rank(const T* scores, int64_t count) {
  std::vector<Key<T>> keys(count);
  for (int64_t i = 0; i < count; ++i) keys[i] = rank_key(scores[i]);
  std::vector<int64_t> order(count), next(count);
  std::iota(order.begin(), order.end(), 0);
  for (size_t shift = 0; shift < 8 * sizeof(T); shift += 8) {
    std::array<int64_t, 257> start{};
    for (const Key<T> key : keys) ++start[(key >> shift & 255) + 1];
    std::partial_sum(start.begin(), start.end(), start.begin());
    for (const int64_t row : order) next[start[keys[row] >> shift & 255]++] = row;
    order.swap(next);
  }
  return order;
}

struct Call {
  const char *op, *boxes_name, *labels_name;
  const Tensor &boxes, &scores;
  const std::optional<Tensor>& labels;
  double threshold;
  int64_t offset;
  bool clockwise;
};

void check(const Call& c) {
  expect_floating(c.op, c.boxes_name, c.boxes);
  const int64_t count = c.boxes.size(0);
  const auto one_per_box = [&](const char* argument, const Tensor& tensor) {
    MMEXT_EXPECT(tensor.dim() == 1 && tensor.size(0) == count, c.op, argument,
                 c10::str("of shape [", count, "], one per box"), tensor.sizes());
  };
  one_per_box("scores", c.scores);
  expect_floating(c.op, "scores", c.scores);
  if (c.labels) {
    one_per_box(c.labels_name, *c.labels);
    MMEXT_EXPECT_TYPE(at::isIntegralType(c.labels->scalar_type(), /*includeBool=*/true), c.op,
                      c.labels_name, "of an integer type", *c.labels);
  }
  MMEXT_EXPECT(c.threshold >= 0, c.op, "iou_threshold", "0 or more", c.threshold);
  MMEXT_EXPECT(c.offset == 0 || c.offset == 1, c.op, "offset", "0 or 1", c.offset);
}

// The tensors are dense, in types that the kernels take. `label_tensor` may be undefined.
Tensor suppress_on_cpu(const Call& c, const Tensor& boxes, const Tensor& scores,
                       const Tensor& label_tensor) {
  const int64_t count = boxes.size(0);
  const std::vector<int64_t> order = scores.scalar_type() == at::kDouble
                                         ? rank(scores.const_data_ptr<double>(), count)
                                         : rank(scores.const_data_ptr<float>(), count);

  // Labels are run one by one. Shifting their boxes apart instead would cost precision.

  const int64_t* const labels = c.labels ? label_tensor.const_data_ptr<int64_t>() : nullptr;
  const auto by_label = [&](int64_t a, int64_t b) { return labels && labels[a] < labels[b]; };
  std::vector<int64_t> grouped = order;
  if (labels) std::stable_sort(grouped.begin(), grouped.end(), by_label);

  const auto keep = std::make_unique<bool[]>(count);

  for (auto begin = grouped.begin(); begin != grouped.end();) {
    const auto end = std::upper_bound(begin, grouped.end(), *begin, by_label);
    with_isa_and_type(boxes.scalar_type(), [&](auto isa, auto zero) {
      using T = decltype(zero);
      cpu<isa.value, T>({boxes.const_data_ptr<T>(), &*begin, end - begin, Kind(boxes.size(1)),
                         T(c.clockwise ? 1 : -1), T(c.offset), T(std::min(c.threshold, 1.0)),
                         keep.get()});
    });
    begin = end;
  }

  Tensor result = new_tensor({std::count(keep.get(), keep.get() + count, true)},
                             boxes.options().dtype(at::kLong));
  std::copy_if(order.begin(), order.end(), result.data_ptr<int64_t>(),
               [&](int64_t row) { return keep[row]; });
  return result;
}

template <typename Stream>
Tensor suppress_on_gpu(const Call& c, const Tensor& boxes, const Tensor& scores,
                       const Tensor& labels, Stream stream) {
  const int64_t count = boxes.size(0);
  const auto integers = boxes.options().dtype(at::kLong);
  Tensor order;
  with_compute_type(scores.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const Tensor keys = new_tensor({count}, integers.dtype(sizeof(T) == 4 ? at::kInt : at::kLong));
    cuda_rank_keys(scores.const_data_ptr<T>(), count, keys.data_ptr<SignedKey<T>>(), stream);
    order = keys.argsort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  });
  const Tensor kept = new_tensor({count}, integers), kept_count = new_tensor({}, integers);
  with_compute_type(boxes.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const Kind kind = Kind(boxes.size(1));
    const Tensor workspace =
        new_tensor({cuda_workspace_bytes<T>(count, kind)}, integers.dtype(at::kByte));
    cuda(DeviceProblem<T>{boxes.const_data_ptr<T>(), order.const_data_ptr<int64_t>(),
                          c.labels ? labels.const_data_ptr<int64_t>() : nullptr, count, kind,
                          T(c.clockwise ? 1 : -1), T(c.offset), T(std::min(c.threshold, 1.0)),
                          workspace.data_ptr(), kept.data_ptr<int64_t>(),
                          kept_count.data_ptr<int64_t>()},
         stream);
  });
  return kept.narrow(0, 0, kept_count.item<int64_t>());  // The one synchronise: for the size.
}

Tensor run(const Call& c) {
  check(c);
  if (c.boxes.size(0) == 0) return new_tensor({0}, c.boxes.options().dtype(at::kLong));
  const Tensor boxes = dense(c.boxes, compute_type(c.boxes));
  const Tensor scores = dense(c.scores, compute_type(c.scores));
  const Tensor labels = c.labels ? dense(*c.labels, at::kLong) : Tensor();
  Tensor kept;
  const auto on_gpu = [&](auto stream) {
    kept = suppress_on_gpu(c, boxes, scores, labels, stream);
  };
  return run_on_gpu(boxes.device(), on_gpu) ? kept : suppress_on_cpu(c, boxes, scores, labels);
}

bool has_columns(const Tensor& boxes, int64_t columns) {
  return boxes.dim() == 2 && boxes.size(1) == columns;
}

Tensor horizontal(const Tensor& boxes, const Tensor& scores, double threshold, int64_t offset) {
  MMEXT_EXPECT(has_columns(boxes, 4), "nms", "boxes", "of shape [N, 4] (x1, y1, x2, y2)",
               boxes.sizes());
  return run({"nms", "boxes", "", boxes, scores, std::nullopt, threshold, offset, true});
}

Tensor rotated(const Tensor& dets, const Tensor& scores, double threshold,
               const std::optional<Tensor>& labels, bool clockwise) {
  MMEXT_EXPECT(has_columns(dets, 5), "nms_rotated", "dets", "of shape [N, 5] (cx, cy, w, h, angle)",
               dets.sizes());
  return run({"nms_rotated", "dets", "labels", dets, scores, labels, threshold, 0, clockwise});
}

Tensor quadrilateral(const Tensor& dets, const Tensor& scores, double threshold,
                     const std::optional<Tensor>& labels) {
  MMEXT_EXPECT(has_columns(dets, 8), "nms_quadri", "dets", "of shape [N, 8] (x1, y1, ..., x4, y4)",
               dets.sizes());
  return run({"nms_quadri", "dets", "labels", dets, scores, labels, threshold, 0, true});
}

Tensor batched(const Tensor& boxes, const Tensor& scores, const Tensor& idxs, double threshold,
               int64_t offset) {
  MMEXT_EXPECT(has_columns(boxes, 4) || has_columns(boxes, 5), "batched_nms", "boxes",
               "of shape [N, 4] or, if rotated, [N, 5]", boxes.sizes());
  MMEXT_EXPECT(offset == 0 || boxes.size(1) == 4, "batched_nms", "offset", "0 for rotated boxes",
               offset);
  return run({"batched_nms", "boxes", "idxs", boxes, scores, idxs, threshold, offset, true});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(horizontal), Gradient::kNone,
            "nms(Tensor boxes, Tensor scores, float iou_threshold, int offset=0) -> Tensor");
  define_op(m, TORCH_FN(rotated), Gradient::kNone,
            "nms_rotated(Tensor dets, Tensor scores, float iou_threshold, Tensor? labels=None, "
            "bool clockwise=True) -> Tensor");
  define_op(m, TORCH_FN(quadrilateral), Gradient::kNone,
            "nms_quadri(Tensor dets, Tensor scores, float iou_threshold, Tensor? labels=None) "
            "-> Tensor");
  define_op(
      m, TORCH_FN(batched), Gradient::kNone,
      "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, int offset=0) "
      "-> Tensor");
}

}  // namespace mmext::nms
