#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "common/geometry.h"

namespace mmext::iou {

template <typename T>
struct Problem {
  const T* first;   // [rows, 5]
  const T* second;  // [columns, 5]
  int64_t rows, columns;
  T turn;  // 1 for clockwise angles, else -1
  bool over_first, aligned;
  T* result;  // [rows, columns], or [rows] when aligned
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

// `frames` is a workspace with one per row and column, unless the problem is aligned.
template <typename T>
void cuda(const Problem<T>& problem, Frame<T>* frames, gpu::Stream stream);

}  // namespace mmext::iou
