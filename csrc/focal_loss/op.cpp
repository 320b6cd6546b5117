#include "common/op.h"
#include "focal_loss/kernel.h"

namespace mmext::focal {
namespace {

struct Call {
  bool softmax;
  const Tensor &input, &target;
  double gamma, alpha;
  const std::optional<Tensor>& weight;
  const char* op = softmax ? "softmax_focal_loss" : "sigmoid_focal_loss";

  at::IntArrayRef loss_sizes() const { return input.sizes().slice(0, softmax ? 1 : 2); }
};

void check(const Call& c) {
  MMEXT_EXPECT(c.input.dim() == 2 && c.input.size(1) > 0 && c.input.size(1) <= INT32_MAX, c.op,
               "input", "of shape [N, C], with 1 to 2^31 - 1 classes", c.input.sizes());
  expect_floating(c.op, "input", c.input);
  MMEXT_EXPECT(c.target.sizes() == c.input.sizes().slice(0, 1), c.op, "target",
               c10::str("of shape [", c.input.size(0), "], a label for each row"),
               c.target.sizes());
  MMEXT_EXPECT_TYPE(at::isIntegralType(c.target.scalar_type(), /*includeBool=*/false), c.op,
                    "target", "of an integer type", c.target);
  if (c.weight) {
    MMEXT_EXPECT(c.weight->sizes() == c.input.sizes().slice(1), c.op, "weight",
                 c10::str("of shape [", c.input.size(1), "], one for each class"),
                 c.weight->sizes());
    expect_floating(c.op, "weight", *c.weight);
  }
  MMEXT_EXPECT(c.gamma >= 0 && is_finite(c.gamma), c.op, "gamma", "finite, and 0 or more", c.gamma);
  MMEXT_EXPECT(is_finite(c.alpha), c.op, "alpha", "finite", c.alpha);
}

// A GPU would need a synchronise to look. There such a label gives NaN.
void check_labels(const Call& c, const Tensor& target) {
  const int64_t* const labels = reading<int64_t>(target);
  const int64_t rows = target.size(0), classes = c.input.size(1), last = classes - c.softmax;
  for (int64_t row = 0; row < rows; ++row) {
    MMEXT_EXPECT(labels[row] <= last, c.op, "each label in target",
                 c10::str(c.softmax ? "below" : "at most", " the number of classes, ", classes),
                 labels[row], " in row ", row);
  }
}

// The loss, or with `grad_output` the gradient of the input.
Tensor run(const Call& c, const Tensor& grad_output) {
  const auto sum_type = compute_type(c.input);
  const bool is_gpu = kHasCuda && c.input.device().type() == kGpu;
  const Tensor input = dense(c.input, is_gpu ? c.input.scalar_type() : sum_type);
  const Tensor target = dense(c.target, at::kLong);
  const Tensor weight = c.weight ? dense(*c.weight, sum_type) : Tensor();
  if (!is_gpu) check_labels(c, target);

  Tensor loss, grad, grad_input;
  if (grad_output.defined()) {
    // The gradient of a sum is one number, expanded.
    const bool uniform =
        input.size(0) > 0 && grad_output.stride(0) == 0 && grad_output.stride(-1) == 0;
    grad = dense(uniform ? grad_output.as_strided({1}, {1}) : grad_output, sum_type);
    grad_input = new_tensor(input.sizes(), input.options());
  } else {
    loss = new_tensor(c.loss_sizes(), input.options().dtype(sum_type));
  }

  const auto problem = [&](auto zero) {
    using T = decltype(zero);
    using A = Sum<T>;
    return Problem<T>{c.softmax,
                      input.size(0),
                      input.size(1),
                      reading<T>(input),
                      reading<int64_t>(target),
                      reading<A>(weight),
                      A(c.gamma),
                      A(c.alpha),
                      writing<A>(loss),
                      reading<A>(grad),
                      grad.defined() && grad.numel() > 1,
                      writing<T>(grad_input)};
  };
  const auto on_gpu = [&](auto stream) {
    with_floating_type(input.scalar_type(), [&](auto zero) { cuda(problem(zero), stream); });
  };
  if (!run_on_gpu(input.device(), on_gpu)) {
    with_isa_and_type(sum_type, [&](auto isa, auto zero) { cpu<isa.value>(problem(zero)); });
  }
  return loss.defined() ? loss : dense(grad_input, c.input.scalar_type());
}

template <bool kSoftmax>
Tensor forward(const Tensor& input, const Tensor& target, double gamma, double alpha,
               const std::optional<Tensor>& weight) {
  const Call call = {kSoftmax, input, target, gamma, alpha, weight};
  check(call);
  return run(call, {});
}

template <bool kSoftmax>
Tensor backward(const Tensor& grad_output, const Tensor& input, const Tensor& target, double gamma,
                double alpha, const std::optional<Tensor>& weight) {
  const Call call = {kSoftmax, input, target, gamma, alpha, weight};
  check(call);
  MMEXT_EXPECT(grad_output.sizes() == call.loss_sizes(), call.op, "grad_output",
               c10::str("of shape ", call.loss_sizes()), grad_output.sizes());
  expect_floating(call.op, "grad_output", grad_output);
  return run(call, grad_output);
}

template <bool kSoftmax>
void define_loss(torch::Library& m, const std::string& name) {
  const std::string rest =
      "Tensor input, Tensor target, float gamma, float alpha, Tensor? weight) -> Tensor";
  define_op(m, TORCH_FN(forward<kSoftmax>), Gradient::kInPython, (name + "(" + rest).c_str());
  define_op(m, TORCH_FN(backward<kSoftmax>), Gradient::kRefused,
            (name + "_backward(Tensor grad_output, " + rest).c_str());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_loss<false>(m, "sigmoid_focal_loss");
  define_loss<true>(m, "softmax_focal_loss");
}

}  // namespace mmext::focal
