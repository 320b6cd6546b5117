#pragma once

#include "common/cpu.h"

namespace mmext::arf {

// Filters are [outputs, inputs, entries]; their rotated copies [outputs, rotations, inputs,
// entries].
template <typename T>
struct Problem {
  const T* from;
  T* to;
  int64_t outputs, inputs, entries, rotations;
  // [rotations, entries]: the entry of `from` that each entry of `to` reads.
  const int32_t* sources;
};

// T is an unsigned integer of the elements' size: they are only moved.
template <Isa, typename T>
void cpu_forward(const Problem<T>& problem);

template <Isa, typename T>
void cpu_backward(const Problem<T>& problem);

}  // namespace mmext::arf
