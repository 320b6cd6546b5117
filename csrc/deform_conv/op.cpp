#include <array>

#include "deform_conv/checks.h"

namespace mmext::deform {
namespace {

constexpr auto kPlanar = at::MemoryFormat::Contiguous;
constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
// A slab has as many images as fit in this many elements, and at least one.
constexpr int64_t kSlabElements = 1 << 21;

// An undefined tensor gives a null pointer.
template <typename T>
const T* reading(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}
template <typename T>
T* writing(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

struct Results {
  Tensor output, grad_input, grad_offset, grad_mask;
};

// Gives kernels the tensors' own memory where its type and layout suit them, and else a copy.
template <typename T>
class TensorSlabs final : public Slabs<T> {
 public:
  TensorSlabs(const Call& call, const Shape& s, Tensor grad_output, Results results)
      : call_(call), grad_output_(std::move(grad_output)), results_(std::move(results)) {
    const int64_t per_image =
        std::max(s.channels * s.height * s.width,
                 std::max(s.filters, call.offset.size(1)) * s.out_height * s.out_width);
    step_ = std::max<int64_t>(1, kSlabElements / per_image);
  }

  bool next(Slab<T>& slab) override {
    for (auto& [part, copy] : pending_) part.copy_(copy);
    pending_.clear();
    copies_.clear();
    first_ += images_;
    images_ = std::min(step_, call_.input.size(0) - first_);
    if (images_ == 0) return false;
    slab = {images_,
            stage(call_.input, kChannelsLast, false),
            stage(call_.offset, kPlanar, false),
            stage(call_.mask, kPlanar, false),
            stage(results_.output, kChannelsLast, true),
            stage(grad_output_, kChannelsLast, false),
            stage(results_.grad_input, kChannelsLast, true),
            stage(results_.grad_offset, kPlanar, true),
            stage(results_.grad_mask, kPlanar, true)};
    return true;
  }

 private:
  T* stage(const Tensor& whole, at::MemoryFormat format, bool is_result) {
    constexpr auto kType = c10::CppTypeToScalarType<T>::value;
    if (!whole.defined()) return nullptr;
    const Tensor part = whole.narrow(0, first_, images_);
    if (part.scalar_type() == kType && part.is_contiguous(format)) {
      return is_result ? writing<T>(part) : const_cast<T*>(reading<T>(part));
    }
    const Tensor copy = at::empty(part.sizes(), part.options().dtype(kType), format);
    if (is_result) {
      pending_.emplace_back(part, copy);
    } else {
      copies_.push_back(copy.copy_(part));
    }
    return writing<T>(copy);
  }

  const Call& call_;
  const Tensor grad_output_;
  const Results results_;
  int64_t step_, first_ = 0, images_ = 0;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Tensor, Tensor>> pending_;
};

// A result is channels-last if the input is that and not also planar.
Tensor empty_map(const Tensor& input, at::IntArrayRef sizes) {
  const bool channels_last = input.is_contiguous(kChannelsLast) && !input.is_contiguous();
  return at::empty(sizes, input.options(), channels_last ? kChannelsLast : kPlanar);
}

Tensor forward(const Call& c, const Tensor& given_bias) {
  const Shape s = check(c);
  if (given_bias.defined()) {
    expect_shape(c, "bias", given_bias, {s.filters}, "one per filter");
    expect_type_of_input(c, "bias", given_bias);
  }
  const Tensor output = empty_map(c.input, {c.input.size(0), s.filters, s.out_height, s.out_width});
  const auto type = compute_type(c.input);
  const Tensor weight = dense(c.weight, type);
  const Tensor bias = given_bias.defined() ? dense(given_bias, type) : Tensor();
  with_isa_and_type(type, [&](auto isa, auto zero) {
    using T = decltype(zero);
    TensorSlabs<T> slabs(c, s, {}, {output, {}, {}, {}});
    cpu_forward<isa.value, T>(s, slabs, reading<T>(weight), reading<T>(bias));
  });
  return output;
}

// The gradients of input, offset, mask, weight and bias. One that is not wanted has no elements.
std::array<Tensor, 5> backward(const Call& c, const Tensor& grad_output,
                               std::array<bool, 5> wanted) {
  const Shape s = check(c);
  expect_shape(c, "grad_output", grad_output,
               {c.input.size(0), s.filters, s.out_height, s.out_width}, "that of the output");
  const auto type = compute_type(c.input);
  const auto sums = c.input.options().dtype(type);
  std::array<Tensor, 5> grads;
  if (wanted[0]) grads[0] = empty_map(c.input, c.input.sizes());
  if (wanted[1]) grads[1] = at::empty(c.offset.sizes(), c.offset.options());
  if (wanted[2]) grads[2] = at::empty(c.mask.sizes(), c.mask.options());
  if (wanted[3]) grads[3] = at::empty(c.weight.sizes(), sums);
  if (wanted[4]) grads[4] = at::empty({s.filters}, sums);

  const Tensor weight = wanted[0] || wanted[1] || wanted[2] ? dense(c.weight, type) : Tensor();
  with_isa_and_type(type, [&](auto isa, auto zero) {
    using T = decltype(zero);
    TensorSlabs<T> slabs(c, s, grad_output, {{}, grads[0], grads[1], grads[2]});
    cpu_backward<isa.value, T>(s, slabs, reading<T>(weight), writing<T>(grads[3]),
                               writing<T>(grads[4]));
  });
  for (const int i : {3, 4}) {
    if (wanted[i]) grads[i] = dense(grads[i], c.input.scalar_type());
  }
  for (Tensor& grad : grads) {
    if (!grad.defined()) grad = at::empty({0}, c.input.options());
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
  MMEXT_EXPECT(mask.defined(), kModulated, "mask", "a tensor", "None");
  return forward(
      {kModulated, input, offset, mask, weight, stride, padding, dilation, groups, deform_groups},
      bias.value_or(Tensor()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> modulated_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& offset, const Tensor& mask,
    const Tensor& weight, Pair stride, Pair padding, Pair dilation, int64_t groups,
    int64_t deform_groups, std::array<bool, 5> wanted) {
  MMEXT_EXPECT(mask.defined(), kModulated, "mask", "a tensor", "None");
  return std::tuple_cat(backward(
      {kModulated, input, offset, mask, weight, stride, padding, dilation, groups, deform_groups},
      grad_output, wanted));
}

}  // namespace

#define MMEXT_SETTINGS \
  "int[2] stride, int[2] padding, int[2] dilation, int groups, int deform_groups"

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, Gradient::kInPython,
            "deform_conv2d(Tensor input, Tensor offset, Tensor weight, " MMEXT_SETTINGS
            ") -> Tensor");
  define_op(m, Gradient::kRefused,
            "deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, "
            "Tensor weight, " MMEXT_SETTINGS ", bool[3] output_mask) -> (Tensor, Tensor, Tensor)");
  define_op(m, Gradient::kInPython,
            "modulated_deform_conv2d(Tensor input, Tensor offset, Tensor mask, Tensor weight, "
            "Tensor? bias, " MMEXT_SETTINGS ") -> Tensor");
  define_op(m, Gradient::kRefused,
            "modulated_deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, "
            "Tensor mask, Tensor weight, " MMEXT_SETTINGS
            ", bool[5] output_mask) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

#undef MMEXT_SETTINGS

TORCH_LIBRARY_IMPL(mmext, CPU, m) {
  m.impl("deform_conv2d", TORCH_FN(plain));
  m.impl("deform_conv2d_backward", TORCH_FN(plain_backward));
  m.impl("modulated_deform_conv2d", TORCH_FN(modulated));
  m.impl("modulated_deform_conv2d_backward", TORCH_FN(modulated_backward));
}

}  // namespace mmext::deform
