// What the layers' kernels share. Their maps are dense and channels-last.
#pragma once

#include "common/cpu.h"

namespace mmext {

// A square window that slides over a map. `filters` are the result's channels.
struct Window {
  static constexpr const char* kLetters = "qqqqqqqqqq";
  int64_t images, height, width, channels, out_height, out_width, filters, side, stride, padding;
};

// The elements between neighbours along each axis of a weight.
struct WeightStrides {
  static constexpr const char* kLetters = "qqqq";
  int64_t filter, channel, y, x;
};

// A weight as it lies in memory. With negative strides, it serves an input's gradient uncopied.
struct Filters {
  static constexpr const char* kLetters = "QqqqqqQ";
  const void* data;
  int64_t first_tap;
  WeightStrides strides;
  const void* channel_scale;  // A factor for each input channel, or null.
};

enum class Activation : int64_t { kNone, kRelu, kSilu };

// A result is activation(sum * scale + shift + residual). Each of the three may be null.
struct Epilogue {
  static constexpr const char* kLetters = "QQQq";
  const void *scale, *shift, *residual;
  Activation activation;
};

// Winograd's takes a side of 3 with a stride and a padding of 1. A depthwise one has a filter for
// each channel.
enum class Method : int64_t { kWinograd, kDirect, kDepthwise };

template <typename T>
struct Convolution {
  void (*forward)(const Window&, const T* input, const Filters&, const Epilogue&, T* output);
  void (*weight_gradient)(const Window&, const T* input, const T* grad, T* result,
                          const WeightStrides&);
};

// The folder of each name defines its own.
template <Isa, typename T>
Convolution<T> cpu_winograd();
template <Isa, typename T>
Convolution<T> cpu_direct_conv();
template <Isa, typename T>
Convolution<T> cpu_depthwise();

template <Isa, typename T>
void cpu_max_pool(const Window& window, const T* input, T* output);

}  // namespace mmext
