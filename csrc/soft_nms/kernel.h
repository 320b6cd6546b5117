#pragma once

#include "common/cpu.h"

namespace mmext::soft_nms {

enum class Method { kNaive, kLinear, kGaussian };

struct Settings {
  double threshold, sigma, min_score, offset;
  Method method;
};

// The boxes at `rows` compete. Their scores are lowered in place, and `keep` is set for those that
// stay. All is float64, since each decision rests on all the products before it.
struct Problem {
  Settings settings;
  const double* boxes;
  const int64_t* rows;
  int64_t count;
  double* scores;
  bool* keep;
};

template <Isa>
void cpu(const Problem& problem);

}  // namespace mmext::soft_nms
