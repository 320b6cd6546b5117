#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::gaussian {

// Both are in the order of mmext/ops/kernels/gaussian_box_loss.py.
enum class Distance { kProbIou, kBhattacharyya, kGwd, kKld, kJd, kKldSymmax, kKldSymmin };
enum class Fun { kNone, kLog1p, kSqrt };

struct Rule {
  Distance distance;
  Fun fun;
  double tau, alpha;
  bool sqrt, normalize;
  double angle_weight;
};

// The forward pass writes `loss`. The backward pass has `grad_loss`, and writes the gradients.
template <typename T>
struct Problem {
  int64_t count;
  const T *pred, *target;  // [count, 5]
  const T* weight;         // [count], or null for ones
  Rule rule;
  T* loss;                     // [count]
  const T* grad_loss;          // [count]
  T *grad_pred, *grad_target;  // [count, 5]. The second may be null.
};

template <Isa, typename T>
void cpu(const Problem<T>& problem);

template <typename T>
void cuda(const Problem<T>& problem, gpu::Stream stream);

}  // namespace mmext::gaussian
