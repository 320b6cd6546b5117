#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::aligned {

struct Rule {
  int topk;
  double alpha, beta, min_size;
};

// An anchor that an object wants. Both numbers are computed in float64 and then rounded, so that
// anchors which tie on paper tie on every device.
struct Pick {
  float fit;  // The logarithm of score^alpha * overlap^beta.
  float overlap;
  int64_t anchor;  // -1 for none
};

// The working memory. The bids start as zeros.
struct Ledger {
  Pick* picks;               // [objects, topk], the best first
  int64_t* kept;             // [objects]: how many of its picks each has won
  unsigned long long* bids;  // [images, count]: the highest bid_of() for each anchor
};

template <typename T>
struct Problem {
  int64_t images, count, classes;  // `count` anchors in each image
  const T* points;                 // [images, count, 2]
  const T* logits;                 // [images, count, classes]
  const T* boxes;                  // [images, count, 5]
  const bool* usable;              // [images, count], or null if all are
  const T* objects;                // [starts[images], 5]
  const int64_t* labels;           // [starts[images]]
  const int64_t* starts;           // [images + 1], in the host's memory: each image's first object
  Rule rule;
  Ledger ledger;
  // [images, count]. Only the positives are written.
  int64_t* match;
  T* quality;
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

template <typename T>
void cuda(const Problem<T>& problem, gpu::Stream stream);

}  // namespace mmext::aligned
