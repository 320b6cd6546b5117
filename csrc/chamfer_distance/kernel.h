#pragma once

#include "chamfer_distance/math.h"
#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::chamfer {

// One direction: for each of `count` points in a set, the nearest of `other_count` others.
template <typename T>
struct Forward {
  int64_t sets, count, other_count;
  const T *points, *others;
  T* distances;
  int32_t* nearest;
};

template <typename T>
struct Side {
  int64_t count;
  const T *points, *grad_distances;
  const int32_t* nearest;  // An index that is out of range stands for no point.
};

// The gradient of one side's points, from the distances of both.
template <typename T>
struct Backward {
  int64_t sets;
  Side<T> own, other;
  T* grad_points;
};

template <Isa, typename T>
void cpu(const Forward<T>& problem);
template <Isa, typename T>
void cpu(const Backward<T>& problem);

template <typename T>
void cuda(const Forward<T>& problem, gpu::Stream stream);
template <typename T>
void cuda(const Backward<T>& problem, gpu::Stream stream);

}  // namespace mmext::chamfer
