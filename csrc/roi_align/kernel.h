#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "roi_align/math.h"

namespace mmext::roi::align {

// `points` is null for the mean. For the maximum it is a pooled tensor with twice the channels:
// where each element was sampled, or -1.
template <Isa, typename T>
void cpu_forward(const Forward<T>& problem, const Settings& settings, T* points);

template <Isa, typename T>
void cpu_backward(const Backward<T>& problem, const Settings& settings, const T* points);

// What a GPU computes once for each RoI. Its samples touch no cell outside the bounds.
struct Placed {
  Region region;
  int32_t level, top, bottom, left, right;
};

// `room` is a workspace with one Placed per RoI.
template <typename T>
struct Cuda {
  static void forward(const Forward<T>& problem, const Settings& settings, Sum<T>* points,
                      void* room, gpu::Stream stream);
  static void backward(const Backward<T>& problem, const Settings& settings, const Sum<T>* points,
                       void* room, gpu::Stream stream);
};

}  // namespace mmext::roi::align
