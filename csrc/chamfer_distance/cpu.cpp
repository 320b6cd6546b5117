// A SIMD vector of points is compared with each point of the other set.
#include "chamfer_distance/kernel.h"
#include "common/vec.h"

namespace mmext::chamfer {
namespace {

constexpr int64_t kPairsPerThread = 1 << 15;

template <typename T>
void search(const Forward<T>& p, int64_t set, int64_t first) {
  const int64_t count = lesser<int64_t>(kLanes<T>, p.count - first), at = set * p.count + first;
  Vec<T> x = {}, y = {}, least = splat(T(INFINITY));
  for (int64_t i = 0; i < count; ++i)
    x[i] = p.points[2 * (at + i)], y[i] = p.points[2 * (at + i) + 1];
  // Starting from the first point's index makes it win if every distance is infinite.
  decltype(x < y) index = {}, nearest = p.other_count > 0 ? index : index - 1;
  const T* const others = p.others + 2 * set * p.other_count;
  for (int64_t j = 0; j < p.other_count; ++j, index += 1) {
    const Vec<T> distance = squared_distance(x, y, others + 2 * j);
    const auto wins = is_nearer(distance, least);
    least = wins ? distance : least;
    nearest = wins ? index : nearest;
  }
  for (int64_t i = 0; i < count; ++i) {
    p.distances[at + i] = least[i];
    p.nearest[at + i] = int32_t(nearest[i]);
  }
}

template <typename T>
void add_pulls(const Backward<T>& p, int64_t set) {
  const int64_t own = set * p.own.count, other = set * p.other.count;
  for (int64_t i = own; i < own + p.own.count; ++i) {
    T* const sum = p.grad_points + 2 * i;
    sum[0] = sum[1] = 0;
    const int64_t j = p.own.nearest[i];
    if (j < 0 || j >= p.other.count) continue;
    add_pull(sum, p.own.grad_distances[i], p.own.points + 2 * i, p.other.points + 2 * (other + j));
  }
  for (int64_t j = other; j < other + p.other.count; ++j) {
    const int64_t i = p.other.nearest[j];
    if (i < 0 || i >= p.own.count) continue;
    add_pull(p.grad_points + 2 * (own + i), p.other.grad_distances[j], p.own.points + 2 * (own + i),
             p.other.points + 2 * j);
  }
}

}  // namespace

template <Isa, typename T>
void cpu(const Forward<T>& p) {
  const int64_t vectors = ceil_div(p.count, kLanes<T>);
  const int64_t grain = kPairsPerThread / (kLanes<T> * (p.other_count + 1));
  parallel_for(p.sets * vectors, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) search(p, i / vectors, i % vectors * kLanes<T>);
  });
}

template <Isa, typename T>
void cpu(const Backward<T>& p) {
  const int64_t grain = kPairsPerThread / (p.own.count + p.other.count + 1);
  parallel_for(p.sets, grain, [&](int64_t begin, int64_t end) {
    for (int64_t set = begin; set < end; ++set) add_pulls(p, set);
  });
}

template void cpu<kIsa>(const Forward<float>&);
template void cpu<kIsa>(const Forward<double>&);
template void cpu<kIsa>(const Backward<float>&);
template void cpu<kIsa>(const Backward<double>&);

}  // namespace mmext::chamfer
