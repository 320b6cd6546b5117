#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "nms/math.h"

namespace mmext::nms {

// Each kind's value is its number of columns.
enum class Kind { kHorizontal = 4, kRotated = 5, kQuadrilateral = 8 };

// Boxes that all compete with each other.
template <typename T>
struct Problem {
  const T* boxes;        // [N, columns of their kind]
  const int64_t* order;  // the rows of `boxes` to visit, best first
  int64_t count;         // the length of `order`
  Kind kind;
  T turn;    // rotated: 1 for clockwise angles, else -1
  T offset;  // horizontal: added to each side's length
  T threshold;
  bool* keep;  // [N]; written at the rows in `order`
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

// All the boxes of a call. The fields that Problem has too mean the same.
template <typename T>
struct DeviceProblem {
  const T* boxes;
  const int64_t* order;
  const int64_t* labels;  // [count], or null
  int64_t count;
  Kind kind;
  T turn, offset, threshold;
  void* workspace;
  int64_t* kept;  // [count]; its first *kept_count are written with the kept rows, best first
  int64_t* kept_count;
};

// Writes sort keys: their stable, ascending sort gives the order.
template <typename T>
void cuda_rank_keys(const T* scores, int64_t count, SignedKey<T>* keys, gpu::Stream stream);

template <typename T>
int64_t cuda_workspace_bytes(int64_t count, Kind kind);

template <typename T>
void cuda(const DeviceProblem<T>& problem, gpu::Stream stream);

}  // namespace mmext::nms
