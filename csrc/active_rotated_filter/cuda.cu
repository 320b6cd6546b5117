// A block takes a run of neighbouring filters. Global memory is read and written in order, 16 bytes
// a thread, and the permutation happens in shared memory. Each result has one thread: no atomics.
#include "active_rotated_filter/kernel.h"
#include "common/cuda.cuh"

namespace mmext::arf {
namespace {

using gpu::Pack;

constexpr int kMostRotations = 8;
// 288 packs are a whole number of 3x3 filters, for the orientation counts that networks use.
constexpr int kTilePacks = 288;
// A tile is at least one filter, and the largest takes twice as many packs in float64.
template <typename T>
constexpr int kMostThreads = sizeof(T) == 8 ? 2 * kTilePacks : kTilePacks;
// A table that was corrupted after its validation has this source, which reads as NaN.
constexpr uint16_t kNoSource = 0xffff;

// For one entry of a filter, where it reads at each rotation.
using Sources = Pack<uint16_t, kMostRotations>;

template <typename T>
struct Job {
  const T* from;
  T* to;
  const int32_t* indices;
  int64_t row, tiles_per_row, tiles;  // A row is the inputs * entries elements of one output.
  int entries, rotations, tile_size;
  bool aligned;
};

// A gap after each 128 bytes avoids shared-memory bank conflicts between threads, which are a pack
// apart.
template <typename T>
MMEXT_INLINE int skewed(int i) {
  constexpr int kLine = 128 / sizeof(T), kGap = sizeof(T) == 2 ? 2 : 1;
  return i + i / kLine * kGap;
}

// This thread's pack of a tile: its output, where it starts in the row, and its real elements.
struct Place {
  int64_t output, start;
  int count;
};

template <typename T>
MMEXT_DEVICE Place place_in(const Job<T>& job, int64_t tile) {
  const int within = threadIdx.x * Pack<T>::kSize;
  const int64_t start = tile % job.tiles_per_row * job.tile_size + within;
  const int64_t left = lesser<int64_t>(job.tile_size - within, job.row - start);
  return {tile / job.tiles_per_row, start,
          tile < job.tiles ? int(clamp<int64_t>(left, 0, Pack<T>::kSize)) : 0};
}

template <typename T>
MMEXT_DEVICE Pack<T> read(const Job<T>& job, int64_t row, const Place& place) {
  Pack<T> pack = {};
  if (place.count == 0) return pack;
  const T* const from = job.from + row * job.row + place.start;
  if (job.aligned) return *reinterpret_cast<const Pack<T>*>(from);
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    if (i < place.count) pack.at[i] = from[i];
  }
  return pack;
}

template <typename T>
MMEXT_DEVICE void write(const Job<T>& job, int64_t row, const Place& place, const Pack<T>& pack) {
  if (place.count == 0) return;
  T* const to = job.to + row * job.row + place.start;
  if (job.aligned) {
    *reinterpret_cast<Pack<T>*>(to) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    if (i < place.count) to[i] = pack.at[i];
  }
}

template <typename T>
MMEXT_DEVICE void stage(T* tile, const Place& place, const Pack<T>& pack) {
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    if (i < place.count) tile[skewed<T>(threadIdx.x * Pack<T>::kSize + i)] = pack.at[i];
  }
}

// Where each element of this thread's pack reads a staged tile.
template <typename T>
struct Reader {
  Sources sources[Pack<T>::kSize];
  int filters[Pack<T>::kSize];  // where the element's filter starts

  __device__ __forceinline__ T get(const T* tile, int i, int rotation, T nan) const {
    const int source = sources[i].at[rotation];
    return source == kNoSource ? nan : tile[skewed<T>(filters[i] + source)];
  }
};

// The forward pass gathers through the inverse of the table, and the backward pass through the
// table itself.
template <bool kInverse, typename T>
MMEXT_DEVICE void build_table(const Job<T>& job) {
  Sources* const table = gpu::shared<Sources>();
  for (int i = threadIdx.x; i < job.entries * kMostRotations; i += blockDim.x) {
    table[i / kMostRotations].at[i % kMostRotations] = kNoSource;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < job.entries * job.rotations; i += blockDim.x) {
    const int entry = i / job.rotations, rotation = i % job.rotations, given = job.indices[i];
    if (given < 1 || given > job.entries) continue;
    table[kInverse ? given - 1 : entry].at[rotation] = uint16_t(kInverse ? entry : given - 1);
  }
  __syncthreads();
}

// Kernels call this for each tile. Kept across tiles, it would be expanded into an address for each
// element and rotation, and those would take more registers than there are.
template <typename T>
MMEXT_DEVICE Reader<T> make_reader(const Job<T>& job) {
  const Sources* const table = gpu::shared<Sources>();
  Reader<T> reader;
  const int first = threadIdx.x * Pack<T>::kSize;
  int entry = first % job.entries;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    reader.sources[i] = table[entry];
    reader.filters[i] = first + i - entry;
    if (++entry == job.entries) entry = 0;
  }
  return reader;
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads<T>, 1) forward_kernel(const Job<T> job) {
  T* const filters = gpu::shared<T>(job.entries * sizeof(Sources));
  // The first read is under way while the table is built, and each next one while copies go out.
  Place next = place_in(job, blockIdx.x);
  Pack<T> pack = read(job, next.output, next);
  build_table<true>(job);
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Place place = next;
    stage(filters, place, pack);
    next = place_in(job, tile + gridDim.x);
    pack = read(job, next.output, next);
    __syncthreads();  // The filters are staged.
    const Reader<T> reader = make_reader(job);
#pragma unroll
    for (int r = 0; r < kMostRotations; ++r) {
      if (r >= job.rotations) break;
      Pack<T> copy = {};
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) {
        if (i < place.count) copy.at[i] = reader.get(filters, i, r, T(~T(0)));
      }
      write(job, place.output * job.rotations + r, place, copy);
    }
    __syncthreads();
  }
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads<T>, 1) backward_kernel(const Job<T> job) {
  T* const buffers = gpu::shared<T>(job.entries * sizeof(Sources));
  build_table<false>(job);
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Place place = place_in(job, tile);
    // All reads start together. The copies are then double-buffered.
    Pack<T> copies[kMostRotations];
#pragma unroll
    for (int r = 0; r < kMostRotations; ++r) {
      if (r < job.rotations) copies[r] = read(job, place.output * job.rotations + r, place);
    }
    const Reader<T> reader = make_reader(job);
    Sum<T> sums[Pack<T>::kSize] = {};
#pragma unroll
    for (int r = 0; r < kMostRotations; ++r) {
      if (r >= job.rotations) break;
      T* const buffer = buffers + r % 2 * skewed<T>(job.tile_size);
      stage(buffer, place, copies[r]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) {
        if (i < place.count) sums[i] += Sum<T>(reader.get(buffer, i, r, T(NAN)));
      }
    }
    Pack<T> result;
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) result.at[i] = T(sums[i]);
    write(job, place.output, place, result);
    __syncthreads();
  }
}

template <typename T>
void run(void (*kernel)(Job<T>), int buffers, const Problem<T>& p, gpu::Stream stream) {
  constexpr int kSize = Pack<T>::kSize;
  const int64_t row = p.inputs * p.entries;
  const int tile_size =
      int(clamp<int64_t>(kTilePacks * kSize / p.entries, 1, p.inputs) * p.entries);
  const int64_t tiles_per_row = ceil_div(row, tile_size), tiles = p.outputs * tiles_per_row;
  const bool aligned = row % kSize == 0 && tile_size % kSize == 0 && gpu::is_pack_aligned(p.from) &&
                       gpu::is_pack_aligned(p.to);
  const size_t bytes = p.entries * sizeof(Sources) + buffers * skewed<T>(tile_size) * sizeof(T);
  gpu::launch("active_rotated_filter", kernel,
              {tiles, gpu::whole_warps(ceil_div(tile_size, kSize)), bytes}, stream,
              Job<T>{p.from, p.to, p.table, row, tiles_per_row, tiles, int(p.entries),
                     int(p.rotations), tile_size, aligned});
}

}  // namespace

template <typename T>
void cuda_forward(const Problem<T>& problem, gpu::Stream stream) {
  run<T>(forward_kernel<T>, 1, problem, stream);
}

template <typename T>
void cuda_backward(const Problem<T>& problem, gpu::Stream stream) {
  run<T>(backward_kernel<T>, 2, problem, stream);
}

template void cuda_forward(const Problem<uint16_t>&, gpu::Stream);
template void cuda_forward(const Problem<uint32_t>&, gpu::Stream);
template void cuda_forward(const Problem<uint64_t>&, gpu::Stream);
template void cuda_backward(const Problem<Half>&, gpu::Stream);
template void cuda_backward(const Problem<BFloat16>&, gpu::Stream);
template void cuda_backward(const Problem<float>&, gpu::Stream);
template void cuda_backward(const Problem<double>&, gpu::Stream);

}  // namespace mmext::arf
