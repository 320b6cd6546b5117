#include <array>

#include "deform_conv/checks.h"
#include "deform_conv/gpu_convolution.h"

namespace mmext::deform {
namespace {

// Calls body(isa, T{}, slabs), where T is the type that the CPU computes in.
template <typename Body>
void on_cpu(const Call& c, const Layout& l, const Maps& maps, const Body& body) {
  constexpr int64_t kSlabElements = 1 << 21;
  with_isa_and_type(compute_type(c.input), [&](auto isa, auto zero) {
    TensorSlabs<decltype(zero)> slabs(l, maps, kSlabElements);
    body(isa, zero, slabs);
  });
}

Tensor empty_map(const Tensor& input, at::IntArrayRef sizes) {
  return new_tensor(sizes, input.options(), is_channels_last(input) ? kChannelsLast : kPlanar);
}

Tensor forward(const Call& c, const Tensor& given_bias) {
  const Layout s = check(c);
  if (given_bias.defined()) {
    expect_shape(c, "bias", given_bias, {s.filters}, "one per filter");
    expect_type_of_input(c, "bias", given_bias);
  }
  const Tensor output = empty_map(c.input, {c.input.size(0), s.filters, s.out_height, s.out_width});
  const Maps maps = {c.input, c.offset, c.mask, output, {}, {}, {}, {}};
  const auto on_gpu = [&](auto stream) {
    with_floating_type(c.input.scalar_type(), [&](auto zero) {
      GpuConvolution<decltype(zero)>(s, maps, stream).forward(c.weight, given_bias);
    });
  };
  if (run_on_gpu(c.input.device(), on_gpu)) return output;
  const Tensor weight = dense(c.weight, compute_type(c.input));
  const Tensor bias = given_bias.defined() ? dense(given_bias, weight.scalar_type()) : Tensor();
  on_cpu(c, s, maps, [&](auto isa, auto zero, auto& slabs) {
    using T = decltype(zero);
    cpu_forward<isa.value, T>(s, slabs, reading<T>(weight), reading<T>(bias));
  });
  return output;
}

// The gradients of input, offset, mask, weight and bias. One that is not wanted has no elements.
std::array<Tensor, 5> backward(const Call& c, const Tensor& grad_output,
                               std::array<bool, 5> wanted) {
  const Layout s = check(c);
  expect_shape(c, "grad_output", grad_output,
               {c.input.size(0), s.filters, s.out_height, s.out_width}, "that of the output");
  const auto type = compute_type(c.input);
  const auto sums = c.input.options().dtype(type);
  std::array<Tensor, 5> grads;
  if (wanted[0]) grads[0] = empty_map(c.input, c.input.sizes());
  if (wanted[1]) grads[1] = new_tensor(c.offset.sizes(), c.offset.options());
  if (wanted[2]) grads[2] = new_tensor(c.mask.sizes(), c.mask.options());
  if (wanted[3]) grads[3] = new_tensor(c.weight.sizes(), sums);
  if (wanted[4]) grads[4] = new_tensor({s.filters}, sums);

  const Tensor weight = wanted[0] || wanted[1] || wanted[2] ? c.weight : Tensor();
  const Maps maps = {c.input, c.offset, c.mask, {}, grad_output, grads[0], grads[1], grads[2]};
  const auto on_gpu = [&](auto stream) {
    with_floating_type(c.input.scalar_type(), [&](auto zero) {
      GpuConvolution<decltype(zero)>(s, maps, stream).backward(weight, grads[3], grads[4]);
    });
  };
  if (!run_on_gpu(c.input.device(), on_gpu)) {
    const Tensor wide = weight.defined() ? dense(weight, type) : weight;
    on_cpu(c, s, maps, [&](auto isa, auto zero, auto& slabs) {
      using T = decltype(zero);
      cpu_backward<isa.value, T>(s, slabs, reading<T>(wide), writing<T>(grads[3]),
                                 writing<T>(grads[4]));
    });
  }
  for (const int i : {3, 4}) {
    if (wanted[i]) grads[i] = dense(grads[i], c.input.scalar_type());
  }
  for (Tensor& grad : grads) {
    if (!grad.defined()) grad = new_tensor({0}, c.input.options());
  }
  return grads;
}

using Pair = at::IntArrayRef;
constexpr const char* kPlain = "deform_conv2d";
constexpr const char* kModulated = "modulated_deform_conv2d";

Tensor plain(const Tensor& input, const Tensor& offset, const Tensor& weight, Pair stride,
             Pair padding, Pair dilation, int64_t groups, int64_t deform_groups) {
  return forward(
      {kPlain, input, offset, {}, weight, stride, padding, dilation, groups, deform_groups}, {});
}

std::tuple<Tensor, Tensor, Tensor> plain_backward(const Tensor& grad_output, const Tensor& input,
                                                  const Tensor& offset, const Tensor& weight,
                                                  Pair stride, Pair padding, Pair dilation,
                                                  int64_t groups, int64_t deform_groups,
                                                  std::array<bool, 3> wanted) {
  const auto grads = backward(
      {kPlain, input, offset, {}, weight, stride, padding, dilation, groups, deform_groups},
      grad_output, {wanted[0], wanted[1], false, wanted[2], false});
  return {grads[0], grads[1], grads[3]};
}

Tensor modulated(const Tensor& input, const Tensor& offset, const Tensor& mask,
                 const Tensor& weight, const std::optional<Tensor>& bias, Pair stride, Pair padding,
                 Pair dilation, int64_t groups, int64_t deform_groups) {
  return forward(
      {kModulated, input, offset, mask, weight, stride, padding, dilation, groups, deform_groups},
      bias.value_or(Tensor()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> modulated_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& offset, const Tensor& mask,
    const Tensor& weight, Pair stride, Pair padding, Pair dilation, int64_t groups,
    int64_t deform_groups, std::array<bool, 5> wanted) {
  return std::tuple_cat(backward(
      {kModulated, input, offset, mask, weight, stride, padding, dilation, groups, deform_groups},
      grad_output, wanted));
}

}  // namespace

#define MMEXT_SETTINGS \
  "int[2] stride, int[2] padding, int[2] dilation, int groups, int deform_groups"

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(plain), Gradient::kInPython,
            "deform_conv2d(Tensor input, Tensor offset, Tensor weight, " MMEXT_SETTINGS
            ") -> Tensor");
  define_op(m, TORCH_FN(plain_backward), Gradient::kRefused,
            "deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, "
            "Tensor weight, " MMEXT_SETTINGS ", bool[3] output_mask) -> (Tensor, Tensor, Tensor)");
  define_op(m, TORCH_FN(modulated), Gradient::kInPython,
            "modulated_deform_conv2d(Tensor input, Tensor offset, Tensor mask, Tensor weight, "
            "Tensor? bias, " MMEXT_SETTINGS ") -> Tensor");
  define_op(m, TORCH_FN(modulated_backward), Gradient::kRefused,
            "modulated_deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, "
            "Tensor mask, Tensor weight, " MMEXT_SETTINGS
            ", bool[5] output_mask) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

#undef MMEXT_SETTINGS

}  // namespace mmext::deform
