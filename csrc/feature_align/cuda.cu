// Both passes gather, so neither needs atomics and both are deterministic.
#include "common/cuda.cuh"
#include "feature_align/kernel.h"

namespace mmext::feature_align {
namespace {

constexpr const char* kName = "rotated_feature_align";
// On a planar map a warp takes a patch of cells, since neighbours in x read neighbours in y.
constexpr int kTileWidth = 8, kTileHeight = gpu::kThreads / kTileWidth, kThreadPlanes = 8;

template <typename A>
struct ListJob {
  Grid g;
  Boxes boxes;
  Links<A> links;
};

template <typename A>
__global__ void list_kernel(const ListJob<A> job) {
  for (int64_t row = gpu::first_item(); row < job.g.rows; row += gpu::item_stride()) {
    link_row(job.g, job.boxes, row, job.links);
  }
}

template <typename A>
__global__ void reverse_kernel(const Reversal<A> job) {
  const int64_t total = job.rows * job.links_per_row;
  for (int64_t i = gpu::first_item(); i < total; i += gpu::item_stride()) {
    job.reversed.sources[i] = int32_t(job.order[i] / job.links_per_row);
    job.reversed.weights[i] = job.weights[job.order[i]];
    if (i > job.rows) continue;
    int64_t low = 0, high = total;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (job.sorted[middle] < i) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    job.reversed.starts[i] = int32_t(low);
  }
}

template <typename T, int kCount>
__global__ void channels_last_kernel(const Problem<T> p) {
  using Pack = gpu::Pack<T, kCount>;
  const Pack* const input = reinterpret_cast<const Pack*>(p.input);
  const int64_t packs = p.g.channels / kCount;
  for (int64_t item = gpu::first_item(); item < p.g.rows * packs; item += gpu::item_stride()) {
    const int64_t row = item / packs, pack = item - row * packs;
    Pack values = input[item];
    Sum<T> sums[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] = Sum<T>(values.at[k]);
    for (int i = p.links.starts[row], end = p.links.starts[row + 1]; i < end; ++i) {
      if (p.links.sources[i] == p.g.rows) continue;
      values = input[p.links.sources[i] * packs + pack];
      const Sum<T> weight = p.links.weights[i];
#pragma unroll
      for (int k = 0; k < kCount; ++k) sums[k] += weight * Sum<T>(values.at[k]);
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) values.at[k] = T(sums[k]);
    reinterpret_cast<Pack*>(p.output)[item] = values;
  }
}

MMEXT_INLINE int64_t planar_tiles(const Grid& g) {
  return g.images * ceil_div(g.channels, kThreadPlanes) * ceil_div(g.height, kTileHeight) *
         ceil_div(g.width, kTileWidth);
}

template <typename T>
__global__ void planar_kernel(const Problem<T> p) {
  const Grid& g = p.g;
  const int64_t across = ceil_div(g.width, kTileWidth), down = ceil_div(g.height, kTileHeight);
  const int64_t groups = ceil_div(g.channels, kThreadPlanes);
  for (int64_t tile = blockIdx.x; tile < planar_tiles(g); tile += gridDim.x) {
    const int64_t x = tile % across * kTileWidth + threadIdx.x % kTileWidth;
    const int64_t y = tile / across % down * kTileHeight + threadIdx.x / kTileWidth;
    if (x >= g.width || y >= g.height) continue;
    const int64_t group = tile / (across * down), image = group / groups;
    const int64_t first = group % groups * kThreadPlanes, count = g.channels - first;
    const int64_t row = image * g.cells + y * g.width + x;
    // A row's number added to this gives its place in the first of the planes.
    const int64_t base = (image * (g.channels - 1) + first) * g.cells;
    Sum<T> sums[kThreadPlanes] = {};
    const auto add = [&](int64_t source, Sum<T> weight) {
#pragma unroll
      for (int k = 0; k < kThreadPlanes; ++k) {
        if (k < count) sums[k] += weight * Sum<T>(p.input[base + k * g.cells + source]);
      }
    };
    add(row, 1);
    for (int i = p.links.starts[row], end = p.links.starts[row + 1]; i < end; ++i) {
      if (p.links.sources[i] != g.rows) add(p.links.sources[i], p.links.weights[i]);
    }
#pragma unroll
    for (int k = 0; k < kThreadPlanes; ++k) {
      if (k < count) p.output[base + k * g.cells + row] = T(sums[k]);
    }
  }
}

}  // namespace

template <typename A>
void CudaLinks<A>::list(const Grid& grid, const Boxes& boxes, const Links<A>& links,
                        gpu::Stream stream) {
  gpu::launch(kName, list_kernel<A>, gpu::thread_per_item(grid.rows), stream,
              ListJob<A>{grid, boxes, links});
}

template <typename A>
void CudaLinks<A>::reverse(const Reversal<A>& reversal, gpu::Stream stream) {
  gpu::launch(kName, reverse_kernel<A>,
              gpu::thread_per_item(reversal.rows * reversal.links_per_row), stream, reversal);
}

template <typename T>
void cuda(const Problem<T>& p, gpu::Stream stream) {
  if (p.g.planar) {
    return gpu::launch(kName, planar_kernel<T>, {planar_tiles(p.g), gpu::kThreads}, stream, p);
  }
  constexpr int kCount = gpu::Pack<T>::kSize;
  const bool packed =
      p.g.channels % kCount == 0 && gpu::is_pack_aligned(p.input) && gpu::is_pack_aligned(p.output);
  gpu::launch(kName, packed ? channels_last_kernel<T, kCount> : channels_last_kernel<T, 1>,
              gpu::thread_per_item(p.g.rows * p.g.channels / (packed ? kCount : 1)), stream, p);
}

template struct CudaLinks<float>;
template struct CudaLinks<double>;
template void cuda(const Problem<Half>&, gpu::Stream);
template void cuda(const Problem<BFloat16>&, gpu::Stream);
template void cuda(const Problem<float>&, gpu::Stream);
template void cuda(const Problem<double>&, gpu::Stream);

}  // namespace mmext::feature_align
