#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "riroi_align/math.h"

namespace mmext::roi::invariant {

// Cyclically shifts the orientation channels of a pooled tensor. On a CPU `from` may be `to`.
template <typename T>
struct Turning {
  Shape s;
  const double* rois;
  int orientations;
  bool backward;
  const T* from;
  T* to;
};

template <Isa, typename T>
void cpu_turn(const Turning<T>& problem);

template <typename T>
void cuda_turn(const Turning<T>& problem, gpu::Stream stream);

}  // namespace mmext::roi::invariant
