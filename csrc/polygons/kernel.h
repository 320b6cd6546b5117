#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::poly {

constexpr int kSetPoints = 9;

// Every row against every quadrilateral. A row of one point is tested for lying inside. One of four
// is a quadrilateral and one of kSetPoints a convex hull, and those give their overlap.
template <typename T>
struct Pairs {
  const T* first;   // [rows, 2 * row_points]
  const T* second;  // [columns, 8]
  int64_t rows, columns;
  int row_points;
  bool over_first;
  T* result;  // [rows, columns]
};

template <Isa, typename T>
void cpu(const Pairs<T>& pairs);

template <typename T>
int64_t cuda_workspace_bytes(const Pairs<T>& pairs);

template <typename T>
void cuda(const Pairs<T>& pairs, void* workspace, gpu::Stream stream);

// The tasks below treat each of `count` rows by itself, with compute() of math.h.

template <typename T>
struct AlignedOverlaps {
  int64_t count;
  const T *first, *second;  // [count, 8]
  bool over_first;
  T* result;  // [count]
};

template <typename T>
struct Rectangles {
  int64_t count;
  const T* sets;  // [count, 2 * kSetPoints]
  T* corners;     // [count, 8]
};

template <typename T>
struct GeneralizedIous {
  int64_t count;
  const T* sets;   // [count, 2 * kSetPoints]
  const T* quads;  // [count, 8]
  T* values;       // [count]
  T* gradients;    // as `sets`
};

template <typename T>
struct BoxIous {
  int64_t count;
  const T *first, *second;  // [count, 5]
  T* result;                // [count]
};

template <typename T>
struct BoxIouGradients {
  int64_t count;
  const T* grad_result;
  const T *first, *second;
  T *grad_first, *grad_second;
};

template <typename Task>
void cuda_each(const char* op, const Task& task, gpu::Stream stream);

}  // namespace mmext::poly
