// Batch normalisation by a batch's own statistics, with the activation that follows it.
#pragma once

#include "common/conv.h"

namespace mmext::batch_norm {

// A channels-last map, as a matrix.
struct Shape {
  static constexpr const char* kLetters = "qq";
  int64_t pixels, channels;
};

// The output is activation((input - mean) * weight / sqrt(variance + eps) + bias + residual).
struct Norm {
  static constexpr const char* kLetters = "QQdq";
  const void *weight, *bias;
  double eps;
  Activation activation;
};

template <typename T>
struct Kernels {
  // `statistics` gets the means, and then the variances. `residual` may be null.
  void (*forward)(const Shape&, const Norm&, const T* input, const T* residual, T* output,
                  T* statistics);
  // `grad_sum` gets the gradient before the activation, and may be `grad_input` if that is not
  // wanted. `grad_affine` gets the bias's, and then the weight's. SiLU takes no residual.
  void (*backward)(const Shape&, const Norm&, const T* grad, const T* input, const T* output,
                   const T* statistics, T* grad_sum, T* grad_input, T* grad_affine);
  // The gradient before a ReLU, and its sum for each channel. Without an `output`, only the sum.
  void (*relu_backward)(const Shape&, const T* grad, const T* output, T* grad_sum, T* grad_bias);
};

template <Isa, typename T>
Kernels<T> cpu_kernels();

}  // namespace mmext::batch_norm
