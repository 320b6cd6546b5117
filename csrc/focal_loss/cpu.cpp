// Logits are copied to padded scratch, so that whole vectors cover them however few the classes.
#include "common/series.h"
#include "focal_loss/kernel.h"

namespace mmext::focal {
namespace {

constexpr int64_t kChunk = 1024, kElementsPerThread = 1 << 13;

template <typename T>
void sigmoid_chunk(const Problem<T>& p, int64_t first) {
  const int64_t count = lesser(kChunk, p.rows * p.classes - first);
  T values[kChunk], factors[kChunk];
  __builtin_memcpy(values, p.input + first, count * sizeof(T));
  for (int64_t i = count; i % kLanes<T> != 0; ++i) values[i] = 0;
  // Most rows weigh 1. Filling them all at once takes whole vectors, where a row is too short.
  const T usual = factor_of(p, T(1), false);
  for (int64_t i = 0; i < count; i += kLanes<T>) store(factors + i, splat(usual));
  for (int64_t row = first / p.classes; row * p.classes < first + count; ++row) {
    const int64_t label = p.target[row], start = row * p.classes - first;
    const T weight = weight_of(p, label), factor = factor_of(p, weight, false);
    const int64_t begin = greater<int64_t>(start, 0), end = lesser(start + p.classes, count);
    if (weight != 1) {
      for (int64_t i = begin; i < end; ++i) factors[i] = factor;
    }
    if (label < begin - start || label >= end - start) continue;
    values[start + label] = -values[start + label];
    factors[start + label] = factor_of(p, weight, true);
  }

  const T gamma = p.gamma;
  const bool slope = !p.loss;
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    store(values + i, term<Series<T>>(load<Vec<T>>(values + i), gamma, slope));
  }
  T* const to = (slope ? p.grad_input : p.loss) + first;
  if (slope && p.grad_step) {
    for (int64_t i = 0; i < count; ++i) to[i] = values[i] * factors[i] * p.grad_loss[first + i];
  } else {
    const T grad = slope ? p.grad_loss[0] : 1;
    for (int64_t i = 0; i < count; ++i) to[i] = values[i] * factors[i] * grad;
  }
}

// `others` has room for the classes in whole vectors.
template <typename T>
void softmax_row(const Problem<T>& p, int64_t row, T* others) {
  const int64_t label = p.target[row], classes = p.classes;
  for (int64_t c = 0; c < classes; ++c) others[c] = p.input[row * classes + c];
  for (int64_t c = classes; c % kLanes<T> != 0; ++c) others[c] = -T(INFINITY);
  if (label >= 0) others[label] = -T(INFINITY);

  T largest = lowest<T>();
  Vec<T> lanes = splat(largest), sums = {};
  for (int64_t c = 0; c < classes; c += kLanes<T>) lanes = greater(load<Vec<T>>(others + c), lanes);
  for (int i = 0; i < kLanes<T>; ++i) largest = greater<T>(lanes[i], largest);
  for (int64_t c = 0; c < classes; c += kLanes<T>) {
    const Vec<T> e = Series<T>::exp(load<Vec<T>>(others + c) - largest);
    store(others + c, e);
    sums += e;
  }

  const T sum = sum_lanes<T>(sums), value = softmax_term(p, row, largest, sum);
  if (p.loss) return void(p.loss[row] = value);
  T* const grads = p.grad_input + row * classes;
  const T share = share_of(value, sum);
  for (int64_t c = 0; c < classes; ++c) grads[c] = label < 0 ? 0 : others[c] * share;
  if (label >= 0) grads[label] = -value;
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  if (p.softmax) {
    return parallel_for(p.rows, kElementsPerThread / p.classes, [&](int64_t begin, int64_t end) {
      const Buffer<T> others(p.classes + kLanes<T>);
      for (int64_t row = begin; row < end; ++row) softmax_row<T>(p, row, others);
    });
  }
  parallel_for(ceil_div(p.rows * p.classes, kChunk), kElementsPerThread / kChunk,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) sigmoid_chunk(p, i * kChunk);
               });
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::focal
