// The entries of all the layers' convolutions.
#include "common/op.h"

#include "common/conv.h"

namespace mmext::direct_conv {
namespace {

template <Isa kIsa, typename T>
Convolution<T> kernels_of(int64_t method) {
  if (Method(method) == Method::kWinograd) return cpu_winograd<kIsa, T>();
  return Method(method) == Method::kDirect ? cpu_direct_conv<kIsa, T>() : cpu_depthwise<kIsa, T>();
}

void convolve(const Call& call, int64_t method, Window window, Data input, Filters weight,
              Epilogue epilogue, Data output) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    kernels_of<isa.value, decltype(zero)>(method).forward(window, input, weight, epilogue, output);
  });
}

void weight_gradient(const Call& call, int64_t method, Window window, Data input, Data grad,
                     Data result, WeightStrides strides) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    const auto kernels = kernels_of<isa.value, decltype(zero)>(method);
    kernels.weight_gradient(window, input, grad, result, strides);
  });
}

}  // namespace

MMEXT_ENTRY(convolution, convolve)
MMEXT_ENTRY(convolution_weight_gradient, weight_gradient)

}  // namespace mmext::direct_conv
