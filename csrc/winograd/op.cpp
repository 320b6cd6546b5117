#include "common/op.h"

#include "winograd/kernel.h"

namespace mmext::winograd {
namespace {

Shape shape_of(const Sizes<5>& s) { return {s[0], s[1], s[2], s[3], s[4]}; }

void convolve(const Call& call, Sizes<5> shape, Data input, Data taps, Sizes<3> strides, Data bias,
              Data output) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    cpu_convolve<isa.value, decltype(zero)>(
        shape_of(shape), input, {taps, strides[0], strides[1], strides[2]}, bias, output);
  });
}

void weight_gradient(const Call& call, Sizes<5> shape, Data input, Data grad, Data result) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    cpu_weight_gradient<isa.value, decltype(zero)>(shape_of(shape), input, grad, result);
  });
}

}  // namespace

MMEXT_ENTRY(winograd_convolution, convolve)
MMEXT_ENTRY(winograd_weight_gradient, weight_gradient)

}  // namespace mmext::winograd
