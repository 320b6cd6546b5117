// A warp takes a bin. Its lanes locate 32 samples at once, in float64, and then each lane applies
// them all to its own channels, so that the warp reads a cell's channels in order.
#include "common/roi.cuh"
#include "roi_align/kernel.h"

namespace mmext::roi::align {
namespace {

using gpu::kWarp;

constexpr const char* kName = "roi_align";
constexpr int kLaneChannels = 8;
constexpr int kWarpChannels = kWarp * kLaneChannels;
// In the ordered backward pass a warp owns this many rows of an image.
constexpr int kBandRows = 4;

struct RegionJob {
  Shape s;
  Settings settings;
  const double* rois;
  Region* regions;
};

__global__ void regions_kernel(const RegionJob job) {
  for (int64_t i = gpu::first_item(); i < job.s.rois; i += gpu::item_stride()) {
    job.regions[i] = make_region(job.s, job.settings, job.rois + i * job.s.columns);
  }
}

template <typename Problem, typename A>
struct Job {
  Problem p;
  const Region* regions;
  int64_t longest, tasks;  // A task is a warp's work, for kWarpChannels channels.
  A* points;
};

// The whole warp calls visit(spot) for each of a bin's samples that is on the map.
template <typename A, typename Visit>
MMEXT_DEVICE void for_spots(const Shape& s, const Region& r, int64_t longest, int64_t bin,
                            const Visit& visit) {
  const int lane = threadIdx.x % kWarp;
  Spot<A>* const spots = gpu::shared<Spot<A>>() + (threadIdx.x - lane);
  const Run rows = run_of(r.down, bin / s.bins_w, longest);
  const Run columns = run_of(r.across, bin % s.bins_w, longest);
  const int64_t total = rows.count * columns.count;
  for (int64_t first = 0; first < total; first += kWarp) {
    const int64_t i = first + lane;
    if (i < total)
      spots[lane] = spot_of<A>(s, r, rows, columns, i / columns.count, i % columns.count);
    __syncwarp();
    for (int j = 0; j < lesser<int64_t>(kWarp, total - first); ++j) {
      if (spots[j].cells[0] >= 0) visit(spots[j]);
    }
    __syncwarp();
  }
}

// Calls visit(k, channel) for each of this lane's channels in a task.
template <typename Visit>
MMEXT_DEVICE void for_channels(const Shape& s, int64_t task, const Visit& visit) {
  const int64_t first =
      task % ceil_div(s.channels, kWarpChannels) * kWarpChannels + threadIdx.x % kWarp;
#pragma unroll
  for (int k = 0; k < kLaneChannels; ++k) {
    if (first + k * kWarp < s.channels) visit(k, first + k * kWarp);
  }
}

template <bool kMax, typename T>
__global__ void forward_kernel(const Job<Forward<T>, Sum<T>> job) {
  using A = Sum<T>;
  const Shape& s = job.p.s;
  for (int64_t task = gpu::first_item() / kWarp; task < job.tasks;
       task += gpu::item_stride() / kWarp) {
    const int64_t pooled = task / ceil_div(s.channels, kWarpChannels);
    const Region& r = job.regions[pooled / s.bins];
    const int64_t map = r.image * s.cells;
    A values[kLaneChannels] = {}, ys[kLaneChannels] = {}, xs[kLaneChannels] = {};
    int64_t seen = 0;
    for_spots<A>(s, r, job.longest, pooled % s.bins, [&](const Spot<A> spot) {
      for_channels(s, task, [&](int k, int64_t channel) {
        A value = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          value += spot.weights[i] * A(job.p.input[(map + spot.cells[i]) * s.channels + channel]);
        }
        if (!kMax) values[k] += value;
        if (kMax && (seen == 0 || beats(value, values[k]))) {
          values[k] = value, ys[k] = spot.y, xs[k] = spot.x;
        }
      });
      ++seen;
    });
    const A weight = kMax ? A(1) : A(r.weight);
    for_channels(s, task, [&](int k, int64_t channel) {
      if constexpr (kMax) {
        if (zero_wins(r, seen, values[k])) values[k] = 0, ys[k] = xs[k] = -1;
        job.points[2 * pooled * s.channels + channel] = ys[k];
        job.points[(2 * pooled + 1) * s.channels + channel] = xs[k];
      }
      job.p.output[pooled * s.channels + channel] = T(values[k] * weight);
    });
  }
}

// Adds one bin's gradient to those of its cells that lie in [begin, end).
template <bool kAtomic, typename T>
MMEXT_DEVICE void add_bin(const Job<Backward<T>, Sum<T>>& job, int64_t task, int64_t pooled,
                          int64_t begin, int64_t end) {
  using A = Sum<T>;
  const Shape& s = job.p.s;
  const Region& r = job.regions[pooled / s.bins];
  const int64_t map = r.image * s.cells;
  const A weight = A(r.weight);
  A grads[kLaneChannels] = {};
  for_channels(s, task, [&](int k, int64_t channel) {
    grads[k] = A(job.p.grad_output[pooled * s.channels + channel]) * weight;
  });
  for_spots<A>(s, r, job.longest, pooled % s.bins, [&](const Spot<A> spot) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (spot.cells[i] < begin || spot.cells[i] >= end) continue;
      for_channels(s, task, [&](int k, int64_t channel) {
        add_to<kAtomic>(job.p.grad_input + (map + spot.cells[i]) * s.channels + channel,
                        spot.weights[i] * grads[k]);
      });
    }
  });
}

template <typename T>
__global__ void atomic_backward_kernel(const Job<Backward<T>, Sum<T>> job) {
  const Shape& s = job.p.s;
  for (int64_t task = gpu::first_item() / kWarp; task < job.tasks;
       task += gpu::item_stride() / kWarp) {
    add_bin<true>(job, task, task / ceil_div(s.channels, kWarpChannels), 0, s.cells);
  }
}

template <typename T>
__global__ void ordered_backward_kernel(const Job<Backward<T>, Sum<T>> job) {
  const Shape& s = job.p.s;
  const int64_t bands = ceil_div(s.height, kBandRows);
  for (int64_t task = gpu::first_item() / kWarp; task < job.tasks;
       task += gpu::item_stride() / kWarp) {
    const int64_t band = task / ceil_div(s.channels, kWarpChannels);
    const int64_t begin = band % bands * kBandRows * s.width;
    for (int64_t roi = 0; roi < s.rois; ++roi) {
      if (job.regions[roi].image != band / bands) continue;
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        add_bin<false>(job, task, roi * s.bins + bin, begin, begin + kBandRows * s.width);
      }
    }
  }
}

// Runs a kernel that has a warp for each of `units` and each run of channels.
template <typename Problem, typename A>
void run(void (*kernel)(Job<Problem, A>), int64_t units, const Problem& p, const Settings& settings,
         A* points, Region* regions, gpu::Stream stream) {
  gpu::launch(kName, regions_kernel, gpu::thread_per_item(p.s.rois), stream,
              RegionJob{p.s, settings, p.rois, regions});
  const int64_t tasks = units * ceil_div(p.s.channels, kWarpChannels);
  gpu::launch(
      kName, kernel,
      {ceil_div(tasks * kWarp, gpu::kThreads), gpu::kThreads, gpu::kThreads * sizeof(Spot<A>)},
      stream, Job<Problem, A>{p, regions, longest_run(p.s, settings), tasks, points});
}

}  // namespace

template <typename T>
void Cuda<T>::forward(const Forward<T>& p, const Settings& settings, Sum<T>* points,
                      Region* regions, gpu::Stream stream) {
  run<Forward<T>, Sum<T>>(points ? forward_kernel<true, T> : forward_kernel<false, T>,
                          p.s.rois * p.s.bins, p, settings, points, regions, stream);
}

template <typename T>
void Cuda<T>::backward(const Backward<T>& p, const Settings& settings, const Sum<T>* points,
                       Region* regions, gpu::Stream stream) {
  if (points) return launch_add_at_sources<AtPoint>(kName, p, points, stream);
  run<Backward<T>, Sum<T>>(
      p.ordered ? ordered_backward_kernel<T> : atomic_backward_kernel<T>,
      p.ordered ? p.s.images * ceil_div(p.s.height, kBandRows) : p.s.rois * p.s.bins, p, settings,
      nullptr, regions, stream);
}

template struct Cuda<Half>;
template struct Cuda<BFloat16>;
template struct Cuda<float>;
template struct Cuda<double>;

}  // namespace mmext::roi::align
