#include "common/op.h"

#include "batch_norm/kernel.h"

namespace mmext::batch_norm {
namespace {

template <typename Body>
void with_kernels(const Call& call, const Body& body) {
  with_isa_and_type(call,
                    [&](auto isa, auto zero) { body(cpu_kernels<isa.value, decltype(zero)>()); });
}

void forward(const Call& call, Shape shape, Norm norm, Data input, Data residual, Data output,
             Data statistics) {
  with_kernels(call, [&](auto k) { k.forward(shape, norm, input, residual, output, statistics); });
}

void backward(const Call& call, Shape shape, Norm norm, Data grad, Data input, Data output,
              Data statistics, Data grad_sum, Data grad_input, Data grad_affine) {
  with_kernels(call, [&](auto k) {
    k.backward(shape, norm, grad, input, output, statistics, grad_sum, grad_input, grad_affine);
  });
}

void relu_backward(const Call& call, Shape shape, Data grad, Data output, Data grad_sum,
                   Data grad_bias) {
  with_kernels(call, [&](auto k) { k.relu_backward(shape, grad, output, grad_sum, grad_bias); });
}

}  // namespace

MMEXT_ENTRY(batch_norm, forward)
MMEXT_ENTRY(batch_norm_backward, backward)
MMEXT_ENTRY(relu_backward, relu_backward)

}  // namespace mmext::batch_norm
