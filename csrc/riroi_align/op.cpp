// RiRoIAlign is rotated RoIAlign, and then a turn of the orientation channels.
#include "riroi_align/kernel.h"
#include "roi_align/call.h"

namespace mmext::roi::invariant {
namespace {

constexpr const char* kOp = "riroi_align_rotated";

align::Settings checked_settings(const Call& call, double scale, int64_t samples,
                                 int64_t orientations, bool clockwise) {
  const auto settings = align::settings_of(scale, samples, /*aligned=*/false, clockwise);
  align::check(kOp, call, settings, "num_samples");
  constexpr int64_t kMost = 1 << 16;
  const int64_t channels = call.shape().channels;
  MMEXT_EXPECT(orientations > 0 && orientations <= kMost && channels % orientations == 0, kOp,
               "num_orientations",
               c10::str("a divisor of the ", channels, " channels, up to ", kMost), orientations);
  return settings;
}

Tensor forward(const Tensor& input, const Tensor& rois, at::IntArrayRef output_size, double scale,
               int64_t samples, int64_t orientations, bool clockwise) {
  const Call call = Call::for_forward(kOp, 6, input, rois, output_size);
  const auto settings = checked_settings(call, scale, samples, orientations, clockwise);
  return call.forward(
      input,
      [&](auto isa, const auto& p) {
        using T = TypeOf<decltype(p)>;
        align::cpu_forward<isa.value, T>(p, settings, nullptr);
        cpu_turn<isa.value, T>({p.s, p.rois, int(orientations), false, p.output, p.output});
      },
      [&](const auto& p, auto stream) {
        using T = TypeOf<decltype(p)>;
        const Tensor regions = align::room_for_regions(call, input);
        const Tensor pooled = call.new_pooled(p.s.channels, input.scalar_type());
        align::Cuda<T>::forward({p.s, p.rois, p.input, writing<T>(pooled)}, settings, nullptr,
                                static_cast<align::Region*>(regions.data_ptr()), stream);
        cuda_turn<T>({p.s, p.rois, int(orientations), false, reading<T>(pooled), p.output}, stream);
      });
}

Tensor backward(const Tensor& grad_output, const Tensor& rois, at::IntArrayRef input_size,
                bool channels_last, double scale, int64_t samples, int64_t orientations,
                bool clockwise) {
  const Call call = Call::for_backward(kOp, 6, grad_output, rois, input_size, channels_last);
  const auto settings = checked_settings(call, scale, samples, orientations, clockwise);
  return call.backward(
      grad_output, /*of_maximum=*/false,
      [&](auto isa, auto p) {
        using T = TypeOf<decltype(p)>;
        const Tensor turned = call.new_pooled(p.s.channels, compute_type(grad_output));
        cpu_turn<isa.value, T>(
            {p.s, p.rois, int(orientations), true, p.grad_output, writing<T>(turned)});
        p.grad_output = reading<T>(turned);
        align::cpu_backward<isa.value, T>(p, settings, nullptr);
      },
      [&](auto p, auto stream) {
        using T = TypeOf<decltype(p)>;
        const Tensor regions = align::room_for_regions(call, grad_output);
        const Tensor turned = call.new_pooled(p.s.channels, grad_output.scalar_type());
        cuda_turn<T>({p.s, p.rois, int(orientations), true, p.grad_output, writing<T>(turned)},
                     stream);
        p.grad_output = reading<T>(turned);
        align::Cuda<T>::backward(p, settings, nullptr,
                                 static_cast<align::Region*>(regions.data_ptr()), stream);
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(
      m, TORCH_FN(forward), Gradient::kInPython,
      "riroi_align_rotated(Tensor input, Tensor rois, int[2] output_size, "
      "float spatial_scale, int num_samples, int num_orientations, bool clockwise) -> Tensor");
  define_op(m, TORCH_FN(backward), Gradient::kRefused,
            "riroi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, "
            "bool channels_last, float spatial_scale, int num_samples, int num_orientations, "
            "bool clockwise) -> Tensor");
}

}  // namespace mmext::roi::invariant
