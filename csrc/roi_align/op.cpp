#include "roi_align/call.h"

namespace mmext::roi::align {
namespace {

constexpr const char* kHorizontal = "roi_align";
constexpr const char* kRotated = "roi_align_rotated";

// `points` is undefined for the mean.
Tensor forward(const Call& call, const Settings& settings, const Tensor& input,
               const Tensor& points) {
  return call.forward(
      input,
      [&](auto isa, const auto& p) {
        cpu_forward<isa.value>(p, settings, writing<TypeOf<decltype(p)>>(points));
      },
      [&](const auto& p, auto stream) {
        using T = TypeOf<decltype(p)>;
        const Tensor regions = room_for_regions(call, input);
        Cuda<T>::forward(p, settings, writing<Sum<T>>(points),
                         static_cast<Region*>(regions.data_ptr()), stream);
      });
}

Tensor backward(const Call& call, const Settings& settings, const Tensor& grad_output,
                const Tensor& points) {
  return call.backward(
      grad_output, /*of_maximum=*/points.defined(),
      [&](auto isa, const auto& p) {
        cpu_backward<isa.value>(p, settings, reading<TypeOf<decltype(p)>>(points));
      },
      [&](const auto& p, auto stream) {
        using T = TypeOf<decltype(p)>;
        const Tensor regions = room_for_regions(call, grad_output);
        Cuda<T>::backward(p, settings, reading<Sum<T>>(points),
                          static_cast<Region*>(regions.data_ptr()), stream);
      });
}

std::tuple<Tensor, Tensor> horizontal(const Tensor& input, const Tensor& rois,
                                      at::IntArrayRef output_size, double scale, int64_t ratio,
                                      c10::string_view pool_mode, bool aligned) {
  const Call call = Call::for_forward(kHorizontal, 5, input, rois, output_size);
  const Settings settings = settings_of(scale, ratio, aligned, false);
  check(kHorizontal, call, settings);
  MMEXT_EXPECT(pool_mode == "avg" || pool_mode == "max", kHorizontal, "pool_mode", "'avg' or 'max'",
               "'", pool_mode, "'");
  const auto type = compute_type(input);
  if (pool_mode == "avg") {
    return {forward(call, settings, input, {}), new_tensor({0}, input.options().dtype(type))};
  }
  const Tensor points = call.new_pooled(2 * input.size(1), type);
  const Tensor output = forward(call, settings, input, points);
  return {output, call.result(points, type)};
}

Tensor horizontal_backward(const Tensor& grad_output, const Tensor& rois,
                           const std::optional<Tensor>& points, at::IntArrayRef input_size,
                           bool channels_last, double scale, int64_t ratio, bool aligned) {
  const Call call =
      Call::for_backward(kHorizontal, 5, grad_output, rois, input_size, channels_last);
  const Settings settings = settings_of(scale, ratio, aligned, false);
  check(kHorizontal, call, settings);
  if (!points) return backward(call, settings, grad_output, {});
  call.expect_pooled("points", *points, 2 * grad_output.size(1));
  expect_floating(kHorizontal, "points", *points);
  return backward(call, settings, grad_output, call.staged(*points, compute_type(grad_output)));
}

Tensor rotated(const Tensor& input, const Tensor& rois, at::IntArrayRef output_size, double scale,
               int64_t ratio, bool aligned, bool clockwise) {
  const Call call = Call::for_forward(kRotated, 6, input, rois, output_size);
  const Settings settings = settings_of(scale, ratio, aligned, clockwise);
  check(kRotated, call, settings);
  return forward(call, settings, input, {});
}

Tensor rotated_backward(const Tensor& grad_output, const Tensor& rois, at::IntArrayRef input_size,
                        bool channels_last, double scale, int64_t ratio, bool aligned,
                        bool clockwise) {
  const Call call = Call::for_backward(kRotated, 6, grad_output, rois, input_size, channels_last);
  const Settings settings = settings_of(scale, ratio, aligned, clockwise);
  check(kRotated, call, settings);
  return backward(call, settings, grad_output, {});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(horizontal), Gradient::kInPython,
            "roi_align(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, "
            "int sampling_ratio, str pool_mode, bool aligned) -> (Tensor, Tensor)");
  define_op(m, TORCH_FN(horizontal_backward), Gradient::kRefused,
            "roi_align_backward(Tensor grad_output, Tensor rois, Tensor? points, "
            "SymInt[] input_size, bool channels_last, float spatial_scale, int sampling_ratio, "
            "bool aligned) -> Tensor");
  define_op(m, TORCH_FN(rotated), Gradient::kInPython,
            "roi_align_rotated(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, "
            "int sampling_ratio, bool aligned, bool clockwise) -> Tensor");
  define_op(m, TORCH_FN(rotated_backward), Gradient::kRefused,
            "roi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, "
            "bool channels_last, float spatial_scale, int sampling_ratio, bool aligned, "
            "bool clockwise) -> Tensor");
}

}  // namespace mmext::roi::align
