// For the sigmoid a block takes a run of logits, whatever their rows. For the softmax a warp takes
// a row.
#include "common/cuda.cuh"
#include "focal_loss/kernel.h"

namespace mmext::focal {
namespace {

using gpu::kWarp;

constexpr int kThreadElements = 4, kTileElements = kThreadElements * gpu::kThreads;

template <typename T>
__global__ void sigmoid_kernel(const Problem<T> p) {
  using A = Sum<T>;
  const int64_t total = p.rows * p.classes;
  const unsigned classes = unsigned(p.classes);
  for (int64_t first = int64_t(blockIdx.x) * kTileElements; first < total;
       first += int64_t(gridDim.x) * kTileElements) {
    const int64_t first_row = first / p.classes;
    const unsigned first_class = unsigned(first - first_row * p.classes);
    // All the reads come first, so that they are in flight together.
    A us[kThreadElements] = {}, factors[kThreadElements] = {};
#pragma unroll
    for (int k = 0; k < kThreadElements; ++k) {
      const unsigned offset = k * gpu::kThreads + threadIdx.x, place = first_class + offset;
      if (first + offset >= total) continue;
      const int64_t label = p.target[first_row + place / classes];
      const bool own = label == int64_t(place % classes);
      const A logit = A(p.input[first + offset]);
      us[k] = own ? -logit : logit;
      factors[k] = factor_of(p, weight_of(p, label), own);
      if (!p.loss) factors[k] *= p.grad_loss[(first + offset) * p.grad_step];
    }
#pragma unroll
    for (int k = 0; k < kThreadElements; ++k) {
      const int64_t i = first + k * gpu::kThreads + threadIdx.x;
      if (i >= total) continue;
      const A value = factors[k] * term<Libm>(us[k], p.gamma, !p.loss);
      if (p.loss) {
        p.loss[i] = value;
      } else {
        p.grad_input[i] = T(value);
      }
    }
  }
}

template <typename T>
__global__ void softmax_kernel(const Problem<T> p) {
  using A = Sum<T>;
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = gpu::first_item() / kWarp; row < p.rows; row += gpu::item_stride() / kWarp) {
    const T* const logits = p.input + row * p.classes;
    const int64_t label = p.target[row];
    A largest = lowest<A>(), others = 0;
    for (int64_t c = lane; c < p.classes; c += kWarp) {
      if (c != label) largest = greater(A(logits[c]), largest);
    }
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      largest = greater(__shfl_xor_sync(gpu::kWholeWarp, largest, step), largest);
    }
    for (int64_t c = lane; c < p.classes; c += kWarp) {
      if (c != label) others += Libm::exp(A(logits[c]) - largest);
    }
    others = gpu::warp_sum(others);

    const A value = softmax_term(p, row, largest, others);
    if (p.loss) {
      if (lane == 0) p.loss[row] = value;
      continue;
    }
    const A share = share_of(value, others);
    for (int64_t c = lane; c < p.classes; c += kWarp) {
      const A grad = c == label ? -value : Libm::exp(A(logits[c]) - largest) * share;
      p.grad_input[row * p.classes + c] = T(label < 0 ? A(0) : grad);
    }
  }
}

}  // namespace

template <typename T>
void cuda(const Problem<T>& p, gpu::Stream stream) {
  if (p.softmax) {
    return gpu::launch("softmax_focal_loss", softmax_kernel<T>,
                       gpu::thread_per_item(p.rows * kWarp), stream, p);
  }
  gpu::launch("sigmoid_focal_loss", sigmoid_kernel<T>,
              {ceil_div(p.rows * p.classes, kTileElements), gpu::kThreads}, stream, p);
}

template void cuda(const Problem<Half>&, gpu::Stream);
template void cuda(const Problem<BFloat16>&, gpu::Stream);
template void cuda(const Problem<float>&, gpu::Stream);
template void cuda(const Problem<double>&, gpu::Stream);

}  // namespace mmext::focal
