// A block takes a run of one RoI's elements, so that they share one computation of its orientation
// shift.
#include "common/cuda.cuh"
#include "riroi_align/kernel.h"

namespace mmext::roi::invariant {
namespace {

constexpr int kTileElements = 16 * gpu::kThreads;

// The orientation that lies `shift` after o. Both are below `count`.
MMEXT_DEVICE int shifted(int o, int shift, int count) {
  return o + shift < count ? o + shift : o + shift - count;
}

template <typename T>
__global__ void turn_kernel(const Turning<T> p) {
  using A = Sum<T>;
  const int64_t size = p.s.bins * p.s.channels, per_roi = ceil_div(size, kTileElements);
  const int64_t step = p.s.planar ? p.s.bins : 1;  // from one orientation to the next
  const int count = p.orientations;
  for (int64_t tile = blockIdx.x; tile < p.s.rois * per_roi; tile += gridDim.x) {
    const int64_t roi = tile / per_roi, first = tile % per_roi * kTileElements;
    const Turn<A> turn = turn_of<A>(p.rois[roi * p.s.columns + 5], count, p.backward);
    for (int64_t i = first + threadIdx.x; i < lesser(first + kTileElements, size);
         i += gpu::kThreads) {
      const int o = int((p.s.planar ? i / step : i) % count);
      const T* const group = p.from + (roi * size + i - o * step);
      p.to[roi * size + i] =
          T(turn.first_weight * A(group[shifted(o, turn.first, count) * step]) +
            turn.second_weight * A(group[shifted(o, turn.second, count) * step]));
    }
  }
}

}  // namespace

template <typename T>
void cuda_turn(const Turning<T>& p, gpu::Stream stream) {
  gpu::launch("riroi_align_rotated", turn_kernel<T>,
              {p.s.rois * ceil_div(p.s.bins * p.s.channels, kTileElements), gpu::kThreads}, stream,
              p);
}

template void cuda_turn(const Turning<Half>&, gpu::Stream);
template void cuda_turn(const Turning<BFloat16>&, gpu::Stream);
template void cuda_turn(const Turning<float>&, gpu::Stream);
template void cuda_turn(const Turning<double>&, gpu::Stream);

}  // namespace mmext::roi::invariant
