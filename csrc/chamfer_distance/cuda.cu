// A thread takes a point and goes through the other set, whose points a warp reads together. The
// backward pass does too, so it needs no atomics and is deterministic.
#include "chamfer_distance/kernel.h"
#include "common/cuda.cuh"

namespace mmext::chamfer {
namespace {

constexpr const char* kName = "chamfer_distance";

template <typename T>
__global__ void forward_kernel(const Forward<T> p) {
  for (int64_t i = gpu::first_item(); i < p.sets * p.count; i += gpu::item_stride()) {
    const T* const others = p.others + 2 * (i / p.count) * p.other_count;
    const T x = p.points[2 * i], y = p.points[2 * i + 1];
    T least = T(INFINITY);
    int32_t nearest = p.other_count > 0 ? 0 : -1;
    for (int32_t j = 0; j < int32_t(p.other_count); ++j) {
      const T distance = squared_distance(x, y, others + 2 * int64_t(j));
      if (is_nearer(distance, least)) least = distance, nearest = j;
    }
    p.distances[i] = least;
    p.nearest[i] = nearest;
  }
}

template <typename T>
__global__ void backward_kernel(const Backward<T> p) {
  for (int64_t i = gpu::first_item(); i < p.sets * p.own.count; i += gpu::item_stride()) {
    const int64_t set = i / p.own.count, other = set * p.other.count, nearest = p.own.nearest[i];
    const int32_t index = int32_t(i - set * p.own.count);
    const T* const point = p.own.points + 2 * i;
    T sum[2] = {};
    if (nearest >= 0 && nearest < p.other.count) {
      add_pull(sum, p.own.grad_distances[i], point, p.other.points + 2 * (other + nearest));
    }
    for (int64_t j = other; j < other + p.other.count; ++j) {
      if (p.other.nearest[j] != index) continue;
      add_pull(sum, p.other.grad_distances[j], point, p.other.points + 2 * j);
    }
    p.grad_points[2 * i] = sum[0];
    p.grad_points[2 * i + 1] = sum[1];
  }
}

}  // namespace

template <typename T>
void cuda(const Forward<T>& p, gpu::Stream stream) {
  gpu::launch(kName, forward_kernel<T>, gpu::thread_per_item(p.sets * p.count), stream, p);
}

template <typename T>
void cuda(const Backward<T>& p, gpu::Stream stream) {
  gpu::launch(kName, backward_kernel<T>, gpu::thread_per_item(p.sets * p.own.count), stream, p);
}

template void cuda(const Forward<float>&, gpu::Stream);
template void cuda(const Forward<double>&, gpu::Stream);
template void cuda(const Backward<float>&, gpu::Stream);
template void cuda(const Backward<double>&, gpu::Stream);

}  // namespace mmext::chamfer
