#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "feature_align/math.h"

namespace mmext::feature_align {

// output[row] = input[row] + the sum, over the row's links, of weight * input[source].
template <typename T>
struct Problem {
  Grid g;
  Links<Sum<T>> links;
  const T* input;
  T* output;
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

// The links of the backward pass. `order` sorts the forward pass's by source, and gives `sorted`.
template <typename A>
struct Reversal {
  int64_t rows, links_per_row;
  const int32_t* sorted;
  const int64_t* order;
  const A* weights;
  Links<A> reversed;
};

template <typename A>
struct CudaLinks {
  static void list(const Grid& grid, const Boxes& boxes, const Links<A>& links, gpu::Stream stream);
  static void reverse(const Reversal<A>& reversal, gpu::Stream stream);
};

template <typename T>
void cuda(const Problem<T>& problem, gpu::Stream stream);

}  // namespace mmext::feature_align
