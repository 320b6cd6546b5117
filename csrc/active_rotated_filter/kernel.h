#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::arf {

// Filters are [outputs, inputs, entries]; their rotated copies [outputs, rotations, inputs,
// entries].
template <typename T>
struct Problem {
  const T* from;
  T* to;
  int64_t outputs, inputs, entries, rotations;
  // On a CPU, [rotations, entries]: the entry of `from` that each entry of `to` reads.
  // On a GPU, the operator's `indices` as they came: the host never reads them for a call.
  const int32_t* table;
};

// T is an unsigned integer of the elements' size: they are only copied.
template <Isa, typename T>
void cpu_forward(const Problem<T>& problem);

template <Isa, typename T>
void cpu_backward(const Problem<T>& problem);

template <typename T>
void cuda_forward(const Problem<T>& problem, gpu::Stream stream);

template <typename T>
void cuda_backward(const Problem<T>& problem, gpu::Stream stream);

}  // namespace mmext::arf
