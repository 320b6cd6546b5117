#pragma once

#include "common/cpu.h"

namespace mmext::nms {

// Boxes that all compete with each other.
template <typename T>
struct Problem {
  const T* boxes;        // [N, 5] if rotated, else [N, 4]
  const int64_t* order;  // the rows of `boxes` to visit, best first
  int64_t count;         // the length of `order`
  bool rotated;
  T turn;    // rotated: 1 for clockwise angles, else -1
  T offset;  // horizontal: added to each side's length
  T threshold;
  bool* keep;  // [N]; written at the rows in `order`
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

}  // namespace mmext::nms
