#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "roi_pool/math.h"

namespace mmext::roi::pool {

// `indices` is a pooled tensor: the cell that each element came from, or -1.
template <Isa, typename T>
void cpu_forward(const Forward<T>& problem, bool rounded, int32_t* indices);

template <Isa, typename T>
void cpu_backward(const Backward<T>& problem, const int32_t* indices);

// `room` is a workspace, as in RoIAlign.
template <typename T>
struct Cuda {
  static void forward(const Forward<T>& problem, bool rounded, int32_t* indices,
                      gpu::Stream stream);
  static void backward(const Backward<T>& problem, const int32_t* indices, void* room,
                       gpu::Stream stream);
};

}  // namespace mmext::roi::pool
