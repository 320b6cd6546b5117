#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "roi_pool/math.h"

namespace mmext::roi::pool {

// `indices` is a pooled tensor: the cell that each element came from, or -1.
template <Isa, typename T>
void cpu_forward(const Forward<T>& problem, const Settings& settings, int32_t* indices);

template <Isa, typename T>
void cpu_backward(const Backward<T>& problem, const int32_t* indices);

template <typename T>
struct Cuda {
  static void forward(const Forward<T>& problem, const Settings& settings, int32_t* indices,
                      gpu::Stream stream);
  static void backward(const Backward<T>& problem, const int32_t* indices, gpu::Stream stream);
};

}  // namespace mmext::roi::pool
