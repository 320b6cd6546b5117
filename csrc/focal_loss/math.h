// Both focal losses are one function of u, the log-odds of the wrong answer:
// sigmoid(u)^gamma * softplus(u). No probability is subtracted from 1, so no logit is too large.
#pragma once

#include <float.h>

#include "common/libm.h"

namespace mmext::focal {

// The forward pass writes `loss`. The backward pass has none, and writes `grad_input`.
template <typename T>
struct Problem {
  bool softmax;
  int64_t rows, classes;
  const T* input;
  const int64_t* target;
  const Sum<T>* weight;  // One for each class, or null.
  Sum<T> gamma, alpha;
  Sum<T>* loss;
  const Sum<T>* grad_loss;
  int64_t grad_step;  // 1, or 0 if one number serves all
  T* grad_input;
};

// That function, or its slope. V is a number or a vector. Math::exp gets no positive number, and
// Math::log1p only those from 0 to 1.
template <typename Math, typename V, typename A>
MMEXT_INLINE V term(V u, A gamma, bool slope) {
  // Its exponential is already zero. Clamping there avoids 0 * inf.
  constexpr A kFar = 1e4;
  const V zero = {}, far = lesser(zero + kFar, magnitude(u));
  const V e = Math::exp(-far), tail = Math::log1p(e), large = 1 / (1 + e), small = e * large;
  const auto mistaken = u > 0;
  const V wrong = mistaken ? large : small, right = mistaken ? small : large;
  const V focus = gamma == 2 ? wrong * wrong : Math::exp(-gamma * ((mistaken ? zero : far) + tail));
  if (!slope) return focus * ((mistaken ? u : zero) + tail);
  return focus * (wrong + gamma * right * ((mistaken ? far : zero) + tail));
}

// The weight of a row with this label. NaN marks one that is too large, which a CPU refuses.
template <typename T>
MMEXT_INLINE Sum<T> weight_of(const Problem<T>& p, int64_t label) {
  if (label > p.classes - p.softmax) return Sum<T>(NAN);
  return p.weight && label >= 0 && label < p.classes ? p.weight[label] : Sum<T>(1);
}

// For the sigmoid: what multiplies a logit's term. The label's own logit is -u, and another's is u.
template <typename T>
MMEXT_INLINE Sum<T> factor_of(const Problem<T>& p, Sum<T> weight, bool own) {
  return weight * (!own ? 1 - p.alpha : p.loss ? p.alpha : -p.alpha);
}

// For the softmax: where the search for the largest of the other logits starts. It is finite, so
// that logits of minus infinity contribute zero.
template <typename A>
MMEXT_INLINE A lowest() {
  return A(sizeof(A) == sizeof(float) ? -FLT_MAX : -DBL_MAX);
}

// For the softmax: a row's loss, or its slope in u. `others` sums exp(logit - largest) over the
// classes that are not the label.
template <typename T>
MMEXT_INLINE Sum<T> softmax_term(const Problem<T>& p, int64_t row, Sum<T> largest, Sum<T> others) {
  const int64_t label = p.target[row];
  if (label < 0) return 0;
  const Sum<T> own = label < p.classes ? Sum<T>(p.input[row * p.classes + label]) : 0;
  const Sum<T> value = p.alpha * weight_of(p, label) *
                       term<Libm>((largest - own) + Libm::log(others), p.gamma, !p.loss);
  return p.loss ? value : value * p.grad_loss[row * p.grad_step];
}

// What turns another class's exponential into its gradient. Unless they are all zero, they sum to 1
// or more.
template <typename A>
MMEXT_INLINE A share_of(A slope, A others) {
  return slope / greater(others, A(1));
}

}  // namespace mmext::focal
