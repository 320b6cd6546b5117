#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::assign {

template <typename T>
struct Rule {
  T positive;                     // An anchor's best IoU from here up makes it positive.
  T negative_low, negative_high;  // One in [low, high) makes it background.
  T least_claim;    // An object whose best IoU is this or more claims its best anchors.
  bool claims_all;  // All that tie for that, and otherwise the first.
};

template <typename T>
struct Problem {
  int64_t images, count;  // `count` anchors in each image
  int columns;            // 4 for horizontal boxes, or 5 for rotated ones
  const T* anchors;       // [images, count, columns]
  const bool* usable;     // [images, count], or null if all are
  const T* objects;       // [starts[images], columns]
  const int64_t* starts;  // [images + 1], in the host's memory: each image's first object
  Rule<T> rule;
  int64_t* match;  // [images, count]
  T* best;         // [images, count]
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

// `records` has two zeros for each object.
template <typename T>
void cuda(const Problem<T>& problem, unsigned long long* records, gpu::Stream stream);

}  // namespace mmext::assign
