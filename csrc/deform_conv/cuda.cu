// Moves samples between a channels-last map and a chunk of columns. Neighbouring threads take
// neighbouring channels, so both sides are read and written in order. cuBLAS does the products.
#include "common/cuda.cuh"
#include "deform_conv/math.h"

namespace mmext::deform {
namespace {

using gpu::kWarp;
using gpu::Pack;

constexpr const char* kName = "deformable convolution";
// A block samples enough points at once to give each thread about this many packs.
constexpr int kPacksPerThread = 4;
// In the backward pass, about this many channels.
constexpr int kChannelsPerThread = 32;

// A point of a chunk, and where it belongs. Points are numbered with the pixel changing fastest.
template <typename A>
struct Site {
  Point<A> point;
  int64_t row, tap;  // `row` is the pixel's number in the chunk.
  int deform_group;
};

template <typename T>
MMEXT_DEVICE Site<Sum<T>> name_site(const Chunk<T>& c, int64_t number) {
  const int64_t plane = number / c.count;
  return {{}, number - plane * c.count, plane % c.layout.taps, int(plane / c.layout.taps)};
}

template <typename T>
MMEXT_DEVICE Site<Sum<T>> locate_site(const Chunk<T>& c, int64_t number) {
  const Layout& l = c.layout;
  Site<Sum<T>> site = name_site(c, number);
  const int64_t image = (c.first + site.row) / l.pixels;
  const int64_t pixel = c.first + site.row - image * l.pixels, y = pixel / l.out_width;
  site.point = locate_point(l, c.slab, site.deform_group, tap_of(l, site.tap), image, y,
                            pixel - y * l.out_width);
  return site;
}

template <typename T>
MMEXT_DEVICE T* column_of(const Chunk<T>& c, const Site<Sum<T>>& site, int channel) {
  const Layout& l = c.layout;
  const int group = l.groups == 1 ? 0 : channel / int(l.group_channels);
  return c.columns + site.row * l.taps * l.channels +
         (group * (l.taps - 1) + site.tap) * l.group_channels + channel;
}

template <typename A>
MMEXT_DEVICE int64_t cell_of(const Layout& l, const Point<A>& point, int corner) {
  return point.image * l.height * l.width + point.sample.cells[corner];
}

// Leaves the corners that are off the map as they are.
template <typename T, typename Channels>
MMEXT_DEVICE void load_corners(const Chunk<T>& c, const Site<Sum<T>>& site, int channel,
                               Channels (&corners)[4]) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    if (site.point.sample.cells[corner] < 0) continue;
    corners[corner] = *reinterpret_cast<const Channels*>(
        c.slab.input + cell_of(c.layout, site.point, corner) * c.layout.channels + channel);
  }
}

template <typename T>
struct TileJob {
  Chunk<T> chunk;
  int tile_points;
};

// Each point is located once, by one thread. The whole block then samples them, kSize channels to a
// thread.
template <typename T, int kSize>
__global__ void gather_kernel(const TileJob<T> job) {
  using A = Sum<T>;
  using Channels = Pack<T, kSize>;
  const Chunk<T>& c = job.chunk;
  const Layout& l = c.layout;
  Site<A>* const sites = gpu::shared<Site<A>>();
  const int64_t points = points_of(c);
  const unsigned packs = unsigned(l.deform_channels / kSize);
  for (int64_t first = int64_t(blockIdx.x) * job.tile_points; first < points;
       first += int64_t(gridDim.x) * job.tile_points) {
    const unsigned count = unsigned(lesser<int64_t>(job.tile_points, points - first));
    if (threadIdx.x < count) sites[threadIdx.x] = locate_site(c, first + threadIdx.x);
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count * packs; i += blockDim.x) {
      const Site<A>& site = sites[i / packs];
      const int channel = int(site.deform_group * packs + i % packs) * kSize;
      Channels corners[4] = {};
      load_corners(c, site, channel, corners);
      const Weights<A> weights = weights_of(site.point.sample, site.point.mask);
      Channels result;
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        const A values[4] = {A(corners[0].at[k]), A(corners[1].at[k]), A(corners[2].at[k]),
                             A(corners[3].at[k])};
        result.at[k] = T(blend(weights, values));
      }
      *reinterpret_cast<Channels*>(column_of(c, site, channel)) = result;
    }
    __syncthreads();
  }
}

// The lanes that share a point: a power of two, and no more than its `items` can use.
MMEXT_INLINE int lanes_for(int64_t items) {
  int lanes = 1;
  while (lanes < kWarp && lanes < items) lanes *= 2;
  return lanes;
}

// Adds to the input's gradient. An atomic moves one number, so here a lane takes a channel and not
// a pack: a warp's atomics then fall on neighbouring addresses.
template <typename T>
MMEXT_DEVICE void scatter(const Chunk<T>& c, const Site<Sum<T>>* sites, int count) {
  using A = Sum<T>;
  const Layout& l = c.layout;
  const int channels = int(l.deform_channels), lanes = lanes_for(channels);
  for (int i = threadIdx.x / lanes; i < count; i += blockDim.x / lanes) {
    const Site<A> site = sites[i];
    const Weights<A> weights = weights_of(site.point.sample, site.point.mask);
    for (int within = threadIdx.x % lanes; within < channels; within += lanes) {
      const int channel = site.deform_group * channels + within;
      const A grad = A(*column_of(c, site, channel));
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        if (site.point.sample.cells[corner] < 0) continue;
        atomicAdd(c.slab.grad_input + cell_of(l, site.point, corner) * l.channels + channel,
                  weights.of[corner] * grad);
      }
    }
  }
}

// Writes the gradients of the offsets and the mask. A lane takes kSize channels at a time.
template <int kSize, typename T>
MMEXT_DEVICE void sum_slopes(const Chunk<T>& c, const Site<Sum<T>>* sites, int count) {
  using A = Sum<T>;
  using Channels = Pack<T, kSize>;
  const Layout& l = c.layout;
  const int packs = int(l.deform_channels / kSize), lanes = lanes_for(packs);
  const int lane = threadIdx.x % lanes;
  // Lanes without a point stay in the loop, since the sums take the whole warp.
  for (int first = 0; first < count; first += blockDim.x / lanes) {
    const int i = first + threadIdx.x / lanes;
    const Site<A> site = sites[lesser(i, count - 1)];
    const Sample<A>& sample = site.point.sample;
    const Weights<A> weights = weights_of(sample, A(1));
    A dy = 0, dx = 0, mask = 0;
    for (int pack = lane; i < count && pack < packs; pack += lanes) {
      const int channel = (site.deform_group * packs + pack) * kSize;
      const Channels grads = *reinterpret_cast<const Channels*>(column_of(c, site, channel));
      Channels corners[4] = {};
      load_corners(c, site, channel, corners);
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        const A values[4] = {A(corners[0].at[k]), A(corners[1].at[k]), A(corners[2].at[k]),
                             A(corners[3].at[k])};
        const A grad = A(grads.at[k]);
        dy += grad * slope_down(sample, values);
        dx += grad * slope_right(sample, values);
        mask += grad * blend(weights, values);
      }
    }
    const PointGradient<A> result = {site.point.mask * gpu::warp_sum(dy, lanes),
                                     site.point.mask * gpu::warp_sum(dx, lanes),
                                     gpu::warp_sum(mask, lanes)};
    if (lane == 0 && i < count) {
      store_gradient(l, c.slab, site.deform_group, site.tap, site.point.image,
                     c.first + site.row - site.point.image * l.pixels, result);
    }
  }
}

// Each point is located once, by one thread. With few channels, a warp then takes several points.
template <typename T, int kSize>
__global__ void differentiate_kernel(const TileJob<T> job) {
  const Chunk<T>& c = job.chunk;
  Site<Sum<T>>* const sites = gpu::shared<Site<Sum<T>>>();
  const int64_t points = points_of(c);
  for (int64_t first = int64_t(blockIdx.x) * job.tile_points; first < points;
       first += int64_t(gridDim.x) * job.tile_points) {
    const int count = int(lesser<int64_t>(job.tile_points, points - first));
    if (int(threadIdx.x) < count) sites[threadIdx.x] = locate_site(c, first + threadIdx.x);
    __syncthreads();
    if (c.slab.grad_input) scatter(c, sites, count);
    if (c.slab.grad_offset || c.slab.grad_mask) sum_slopes<kSize>(c, sites, count);
    __syncthreads();
  }
}

template <typename T>
struct CornerJob {
  Chunk<T> chunk;
  Corners<Sum<T>> corners;
};

template <typename T>
__global__ void list_corners_kernel(const CornerJob<T> job) {
  const Layout& l = job.chunk.layout;
  for (int64_t number = gpu::first_item(); number < points_of(job.chunk);
       number += gpu::item_stride()) {
    const Site<Sum<T>> site = locate_site(job.chunk, number);
    const Weights<Sum<T>> weights = weights_of(site.point.sample, site.point.mask);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      job.corners.targets[4 * number + corner] =
          site.point.sample.cells[corner] < 0
              ? -1
              : cell_of(l, site.point, corner) * l.deform_groups + site.deform_group;
      job.corners.weights[4 * number + corner] = weights.of[corner];
    }
  }
}

// The lanes at the head of each run of equal targets sum that run, in its sorted order.
template <typename T>
__global__ void add_corners_kernel(const CornerJob<T> job) {
  using A = Sum<T>;
  const Chunk<T>& c = job.chunk;
  const Corners<A>& corners = job.corners;
  const int64_t count = 4 * points_of(c), channels = c.layout.deform_channels;
  const int lanes = lanes_for(channels);
  for (int64_t head = gpu::first_item() / lanes; head < count; head += gpu::item_stride() / lanes) {
    const int64_t target = corners.targets[head];
    if (target < 0 || (head > 0 && corners.targets[head - 1] == target)) continue;
    for (int64_t within = threadIdx.x % lanes; within < channels; within += lanes) {
      A sum = 0;
      for (int64_t i = head; i < count && corners.targets[i] == target; ++i) {
        const Site<A> site = name_site(c, corners.order[i] / 4);
        const int channel = int(site.deform_group * channels + within);
        sum += corners.weights[corners.order[i]] * A(*column_of(c, site, channel));
      }
      c.slab.grad_input[target * channels + within] += sum;
    }
  }
}

// Whether a chunk's channels can move 16 bytes at a time.
template <typename T>
bool is_wide(const Chunk<T>& c) {
  constexpr int kSize = Pack<T>::kSize;
  return c.layout.group_channels % kSize == 0 && c.layout.deform_channels % kSize == 0 &&
         gpu::is_pack_aligned(c.slab.input) && gpu::is_pack_aligned(c.columns);
}

// Runs a kernel whose blocks each take about so many points.
template <typename T>
void run_tiles(void (*kernel)(TileJob<T>), const Chunk<T>& c, int64_t about, gpu::Stream stream) {
  const int points = int(clamp<int64_t>(about, 1, gpu::kThreads));
  gpu::launch(kName, kernel,
              {ceil_div(points_of(c), points), gpu::kThreads, points * sizeof(Site<Sum<T>>)},
              stream, TileJob<T>{c, points});
}

}  // namespace

template <typename T>
void Cuda<T>::gather(const Chunk<T>& c, gpu::Stream stream) {
  constexpr int kSize = Pack<T>::kSize;
  const int64_t packs = c.layout.deform_channels / (is_wide(c) ? kSize : 1);
  run_tiles<T>(is_wide(c) ? gather_kernel<T, kSize> : gather_kernel<T, 1>, c,
               gpu::kThreads * kPacksPerThread / packs, stream);
}

template <typename T>
void Cuda<T>::differentiate(const Chunk<T>& c, gpu::Stream stream) {
  const int64_t points = gpu::kThreads * kChannelsPerThread / c.layout.deform_channels;
  run_tiles<T>(is_wide(c) ? differentiate_kernel<T, Pack<T>::kSize> : differentiate_kernel<T, 1>, c,
               greater<int64_t>(points, gpu::kThreads / kWarp), stream);
}

template <typename T>
void Cuda<T>::list_corners(const Chunk<T>& c, const Corners<Sum<T>>& corners, gpu::Stream stream) {
  gpu::launch(kName, list_corners_kernel<T>, gpu::thread_per_item(points_of(c)), stream,
              CornerJob<T>{c, corners});
}

template <typename T>
void Cuda<T>::add_corners(const Chunk<T>& c, const Corners<Sum<T>>& corners, gpu::Stream stream) {
  gpu::launch(kName, add_corners_kernel<T>,
              gpu::thread_per_item(4 * points_of(c) * lanes_for(c.layout.deform_channels)), stream,
              CornerJob<T>{c, corners});
}

template struct Cuda<Half>;
template struct Cuda<BFloat16>;
template struct Cuda<float>;
template struct Cuda<double>;

}  // namespace mmext::deform
