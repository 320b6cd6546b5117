// Each round waits for the one before, so a GPU's boxes are copied to the CPU, as in MMCV.
#include <algorithm>
#include <vector>

#include "common/op.h"
#include "nms/math.h"
#include "soft_nms/kernel.h"

namespace mmext::soft_nms {
namespace {

constexpr const char* kOp = "soft_nms";

void check_tensors(const Tensor& boxes, const Tensor& scores, const std::optional<Tensor>& idxs) {
  MMEXT_EXPECT(boxes.dim() == 2 && boxes.size(1) == 4, kOp, "boxes",
               "of shape [N, 4] (x1, y1, x2, y2)", boxes.sizes());
  expect_floating(kOp, "boxes", boxes);
  const auto one_per_box = [&](const char* argument, const Tensor& tensor) {
    MMEXT_EXPECT(tensor.sizes() == boxes.sizes().slice(0, 1), kOp, argument,
                 c10::str("of shape [", boxes.size(0), "], one per box"), tensor.sizes());
  };
  one_per_box("scores", scores);
  expect_floating(kOp, "scores", scores);
  if (!idxs) return;
  one_per_box("idxs", *idxs);
  MMEXT_EXPECT_TYPE(at::isIntegralType(idxs->scalar_type(), /*includeBool=*/true), kOp, "idxs",
                    "of an integer type", *idxs);
}

Settings checked_settings(double threshold, double sigma, double min_score, c10::string_view method,
                          int64_t offset) {
  MMEXT_EXPECT(method == "naive" || method == "linear" || method == "gaussian", kOp, "method",
               "'naive', 'linear' or 'gaussian'", "'", method, "'");
  MMEXT_EXPECT(threshold >= 0, kOp, "iou_threshold", "0 or more", threshold);
  MMEXT_EXPECT(sigma > 0 || method != "gaussian", kOp, "sigma", "positive", sigma);
  MMEXT_EXPECT(min_score == min_score, kOp, "min_score", "a number", min_score);
  MMEXT_EXPECT(offset == 0 || offset == 1, kOp, "offset", "0 or 1", offset);
  return {threshold, sigma, min_score, double(offset),
          method == "naive"    ? Method::kNaive
          : method == "linear" ? Method::kLinear
                               : Method::kGaussian};
}

Tensor on_cpu(const Tensor& tensor, at::ScalarType type) {
  return new_tensor(tensor.sizes(), at::TensorOptions(at::kCPU).dtype(type)).copy_(tensor);
}

// The kept rows by falling score. `scores` is lowered in place, and `labels` may be null.
std::vector<int64_t> suppress(const Settings& settings, const double* boxes, double* scores,
                              const int64_t* labels, int64_t count) {
  // Sorting these orders rows by a key, and ties by row.
  std::vector<std::pair<uint64_t, int64_t>> keyed;
  const auto sorted_rows = [&] {
    std::sort(keyed.begin(), keyed.end());
    std::vector<int64_t> rows(keyed.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = keyed[i].second;
    keyed.clear();
    return rows;
  };

  // As in MMCV, the best box stays however low its score.
  int64_t best = 0;
  for (int64_t row = 1; row < count; ++row) {
    if (nms::rank_key(scores[row]) < nms::rank_key(scores[best])) best = row;
  }
  for (int64_t row = 0; row < count; ++row) {
    if (row != best && scores[row] < settings.min_score) continue;
    keyed.emplace_back(labels ? labels[row] : 0, row);
  }
  const std::vector<int64_t> rows = sorted_rows();

  const auto keep = std::make_unique<bool[]>(count);
  for (size_t begin = 0, end = 0; begin < rows.size(); begin = end) {
    while (end < rows.size() && (!labels || labels[rows[end]] == labels[rows[begin]])) ++end;
    with_isa([&](auto isa) {
      cpu<isa.value>({settings, boxes, &rows[begin], int64_t(end - begin), scores, keep.get()});
    });
  }
  for (const int64_t row : rows) {
    if (keep[row]) keyed.emplace_back(nms::rank_key(scores[row]), row);
  }
  return sorted_rows();
}

std::tuple<Tensor, Tensor> run(const Tensor& boxes, const Tensor& scores, double threshold,
                               double sigma, double min_score, c10::string_view method,
                               int64_t offset, const std::optional<Tensor>& idxs) {
  check_tensors(boxes, scores, idxs);
  const Settings settings = checked_settings(threshold, sigma, min_score, method, offset);
  const Tensor corners = on_cpu(boxes, at::kDouble), lowered = on_cpu(scores, at::kDouble);
  const Tensor labels = idxs ? on_cpu(*idxs, at::kLong) : Tensor();
  const std::vector<int64_t> rows =
      suppress(settings, reading<double>(corners), writing<double>(lowered),
               reading<int64_t>(labels), boxes.size(0));
  const Tensor kept = new_tensor({int64_t(rows.size())}, corners.options().dtype(at::kLong));
  std::copy(rows.begin(), rows.end(), writing<int64_t>(kept));
  return {kept.to(boxes.device(), at::kLong),
          lowered.index_select(0, kept).to(boxes.device(), compute_type(scores))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(run), Gradient::kNone,
            "soft_nms(Tensor boxes, Tensor scores, float iou_threshold, float sigma, "
            "float min_score, str method, int offset, Tensor? idxs) -> (Tensor, Tensor)");
}

}  // namespace mmext::soft_nms
