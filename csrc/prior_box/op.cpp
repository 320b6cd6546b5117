#include <algorithm>
#include <cmath>
#include <vector>

#include "common/op.h"
#include "prior_box/kernel.h"

namespace mmext::prior {
namespace {

constexpr const char* kOp = "prior_box";
using Numbers = at::ArrayRef<double>;

void expect_positive(const char* argument, Numbers values) {
  for (const double value : values) {
    MMEXT_EXPECT(value > 0 && std::isfinite(value), kOp, argument, "positive and finite", value);
  }
}

std::vector<double> expand_ratios(Numbers given, bool flip) {
  std::vector<double> ratios = {1};
  for (const double ratio : given) {
    const auto same = [&](double known) { return std::abs(known - ratio) < 1e-6; };
    if (std::any_of(ratios.begin(), ratios.end(), same)) continue;
    ratios.push_back(ratio);
    if (flip) ratios.push_back(1 / ratio);
  }
  return ratios;
}

std::tuple<Tensor, Tensor> run(at::IntArrayRef featmap_size, at::IntArrayRef image_size,
                               Numbers min_sizes, Numbers max_sizes, Numbers aspect_ratios,
                               Numbers variance, bool flip, bool clip, std::optional<double> step_w,
                               std::optional<double> step_h, double offset, bool square_second,
                               std::optional<at::Device> device) {
  MMEXT_EXPECT(featmap_size.size() == 2 && featmap_size[0] >= 0 && featmap_size[1] >= 0, kOp,
               "featmap_size", "(height, width), neither negative", featmap_size);
  MMEXT_EXPECT(image_size.size() == 2 && image_size[0] > 0 && image_size[1] > 0, kOp, "image_size",
               "(height, width), both positive", image_size);
  MMEXT_EXPECT(!min_sizes.empty(), kOp, "min_sizes", "at least one size", min_sizes);
  MMEXT_EXPECT(!aspect_ratios.empty(), kOp, "aspect_ratios", "at least one ratio", aspect_ratios);
  MMEXT_EXPECT(variance.size() == 4, kOp, "variance", "four numbers", variance);
  MMEXT_EXPECT(max_sizes.empty() || max_sizes.size() == min_sizes.size(), kOp, "max_sizes",
               c10::str("empty or as long as min_sizes (", min_sizes.size(), ")"), max_sizes);
  MMEXT_EXPECT(std::isfinite(offset), kOp, "offset", "finite", offset);
  expect_positive("min_sizes", min_sizes);
  expect_positive("max_sizes", max_sizes);
  expect_positive("aspect_ratios", aspect_ratios);
  expect_positive("variance", variance);
  if (step_w) expect_positive("step_w", *step_w);
  if (step_h) expect_positive("step_h", *step_h);
  for (size_t i = 0; i < max_sizes.size(); ++i) {
    MMEXT_EXPECT(max_sizes[i] > min_sizes[i], kOp, "each of max_sizes",
                 c10::str("above its min size (", min_sizes[i], ")"), max_sizes[i]);
  }

  const double image_h = image_size[0], image_w = image_size[1];
  std::vector<double> reaches;
  const auto add = [&](double w, double h) {
    const double x = w / 2 / image_w, y = h / 2 / image_h;
    reaches.insert(reaches.end(), {-x, -y, x, y});
  };
  const std::vector<double> ratios = expand_ratios(aspect_ratios, flip);
  const size_t square_follows = square_second ? 0 : ratios.size() - 1;
  for (size_t i = 0; i < min_sizes.size(); ++i) {
    for (size_t r = 0; r < ratios.size(); ++r) {
      add(min_sizes[i] * std::sqrt(ratios[r]), min_sizes[i] / std::sqrt(ratios[r]));
      if (r == square_follows && !max_sizes.empty()) {
        const double side = std::sqrt(min_sizes[i]) * std::sqrt(max_sizes[i]);
        add(side, side);
      }
    }
  }

  const int64_t height = featmap_size[0], width = featmap_size[1], priors = reaches.size() / 4;
  MMEXT_EXPECT(double(height) * width * priors < 1e15, kOp, "featmap_size",
               "small enough for fewer than 1e15 boxes", featmap_size);
  const auto options = at::TensorOptions(at::kFloat).device(device.value_or(at::kCPU));
  Tensor boxes = new_tensor({height, width, priors, 4}, options);
  Tensor variances = new_tensor({height, width, priors, 4}, options);
  if (boxes.numel() == 0) return {boxes, variances};
  const Problem problem = {
      height,
      width,
      priors,
      reaches.data(),
      step_w ? *step_w / image_w : 1.0 / width,
      step_h ? *step_h / image_h : 1.0 / height,
      offset,
      clip,
      {float(variance[0]), float(variance[1]), float(variance[2]), float(variance[3])},
      boxes.data_ptr<float>(),
      variances.data_ptr<float>()};
  if (!run_on_gpu(boxes.device(), [&](auto stream) { cuda(problem, stream); })) {
    with_isa([&](auto isa) { cpu<isa.value>(problem); });
  }
  return {boxes, variances};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(run), Gradient::kNone,
            "prior_box(SymInt[] featmap_size, SymInt[] image_size, float[] min_sizes, "
            "float[] max_sizes, float[] aspect_ratios, float[] variance, bool flip, bool clip, "
            "float? step_w, float? step_h, float offset, bool min_max_aspect_ratios_order, "
            "Device? device) -> (Tensor, Tensor)");
}

}  // namespace mmext::prior
