#pragma once

#include "common/cpu.h"

namespace mmext::winograd {

// A 3x3 convolution with a stride and a padding of 1, between dense channels-last maps.
struct Shape {
  int64_t images, height, width, channels, filters;
};

// Filters lie side by side, so that a vector holds one tap of several.
template <typename T>
struct Taps {
  const T* data;
  int64_t channel_stride, y_stride, x_stride;
};

// `bias` may be null.
template <Isa, typename T>
void cpu_convolve(const Shape& shape, const T* input, Taps<T> taps, const T* bias, T* output);

// `grad_weight` is [filters, 3, 3, channels].
template <Isa, typename T>
void cpu_weight_gradient(const Shape& shape, const T* input, const T* grad, T* grad_weight);

}  // namespace mmext::winograd
