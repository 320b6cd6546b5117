// A faster way through torch's own 3x3 convolution on a CPU, for mmext/models/layers/winograd.py.
// It is no operator of mmext.ops, and the hooks count it among torch's convolutions.
#include "common/op.h"
#include "winograd/kernel.h"

namespace mmext::winograd {
namespace {

constexpr const char* kOp = "winograd_convolution";

void check_map(const char* argument, const Tensor& map, const Tensor& input) {
  MMEXT_EXPECT(map.dim() == 4 && map.numel() > 0, kOp, argument, "4-dimensional and not empty",
               map.sizes());
  MMEXT_EXPECT_TYPE(map.scalar_type() == compute_type(input), kOp, argument,
                    "float32 or float64, as all the other tensors", map);
}

Tensor empty_map(at::IntArrayRef sizes, const Tensor& like) {
  return new_tensor(sizes, like.options().memory_format(kChannelsLast));
}

Tensor channels_last(const Tensor& map) {
  return map.is_contiguous(kChannelsLast) ? map : copy_map(empty_map(map.sizes(), map), map);
}

Shape shape_of(const Tensor& input, int64_t filters) {
  return {input.size(0), input.size(2), input.size(3), input.size(1), filters};
}

Tensor convolve(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias) {
  check_map("input", input, input);
  check_map("weight", weight, input);
  const Shape s = shape_of(input, weight.size(0));
  MMEXT_EXPECT(weight.sizes().equals({s.filters, s.channels, 3, 3}), kOp, "weight",
               c10::str("of shape [filters, ", s.channels, ", 3, 3]"), weight.sizes());
  MMEXT_EXPECT(!bias || bias->sizes().equals({s.filters}), kOp, "bias",
               c10::str("of shape [", s.filters, "]"), bias->sizes());
  const Tensor pixels = channels_last(input);
  const Tensor added = bias ? dense(*bias, input.scalar_type()) : Tensor();
  const Tensor output = empty_map({s.images, s.filters, s.height, s.width}, input);
  with_isa_and_type(input.scalar_type(), [&](auto isa, auto zero) {
    using T = decltype(zero);
    Tensor taps = weight;
    if (weight.stride(0) != 1) {
      const Tensor rows = weight.is_contiguous(kChannelsLast) ? weight : weight.contiguous();
      const Tensor turned = new_tensor({weight.numel()}, weight.options());
      cpu_transpose<isa.value>(reading<T>(rows), 1, s.filters, 9 * s.channels, writing<T>(turned));
      const auto step = [&](int axis) { return rows.stride(axis) * s.filters; };
      taps = turned.as_strided(weight.sizes(), {1, step(1), step(2), step(3)});
    }
    cpu_convolve<isa.value>(s, reading<T>(pixels),
                            {reading<T>(taps), taps.stride(1), taps.stride(2), taps.stride(3)},
                            reading<T>(added), writing<T>(output));
  });
  return output;
}

Tensor weight_gradient(const Tensor& grad, const Tensor& input) {
  check_map("input", input, input);
  check_map("grad", grad, input);
  const Shape s = shape_of(input, grad.size(1));
  MMEXT_EXPECT(grad.sizes().equals({s.images, s.filters, s.height, s.width}), kOp, "grad",
               c10::str("of shape [", s.images, ", filters, ", s.height, ", ", s.width, "]"),
               grad.sizes());
  const Tensor pixels = channels_last(input), grads = channels_last(grad);
  const Tensor result = empty_map({s.filters, s.channels, 3, 3}, input);
  with_isa_and_type(input.scalar_type(), [&](auto isa, auto zero) {
    using T = decltype(zero);
    cpu_weight_gradient<isa.value>(s, reading<T>(pixels), reading<T>(grads), writing<T>(result));
  });
  return result;
}

}  // namespace

TORCH_LIBRARY(mmext_layers, m) {
  m.def("winograd_convolution(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
        torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(convolve)));
  m.def("winograd_convolution_backward_weight(Tensor grad, Tensor input) -> Tensor",
        torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(weight_gradient)));
}

}  // namespace mmext::winograd
