// A block takes a run of bins and a run of channels. One thread finds each bin's cells, in float64,
// and then all threads take an element each, in the order of the result's layout.
#include "common/roi.cuh"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

constexpr int kTileElements = 4 * gpu::kThreads;

template <typename T>
struct Job {
  Forward<T> p;
  bool rounded;
  int32_t* indices;
  int tile_bins, tile_channels;
  int64_t tiles;
};

template <typename T>
struct Bin {
  const T* map;
  int64_t width, channel_step, pooled;  // `pooled` is where its first channel goes.
  Span rows, columns;
};

template <typename T>
MMEXT_DEVICE Bin<T> find_bin(const Job<T>& job, int64_t number) {
  const int64_t i = number / job.p.s.bins, bin = number - i * job.p.s.bins;
  const Level level = job.p.pyramid.levels[level_of(job.p.pyramid, i)];
  const Shape s = on_level(job.p.s, level);
  const double* const roi = job.p.rois + i * s.columns;
  const int64_t image = image_of(s, roi);
  const Side across = side_of(roi[1], roi[3], level.scale, job.rounded);
  const Side down = image < 0 ? Side{0, 0} : side_of(roi[2], roi[4], level.scale, job.rounded);
  return {map_of<T>(s, level, image),
          s.width,
          map_at(s, 1, 0),
          pooled_at(s, s.channels, i, 0, bin),
          span_of(down, bin / s.bins_w, s.bins_h, s.height),
          span_of(across, bin % s.bins_w, s.bins_w, s.width)};
}

template <typename T>
__global__ void forward_kernel(const Job<T> job) {
  const Shape& s = job.p.s;
  Bin<T>* const bins = gpu::shared<Bin<T>>();
  const int64_t groups = ceil_div(s.channels, job.tile_channels), cell_step = map_at(s, 0, 1);
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const int64_t first = tile / groups * job.tile_bins, start = tile % groups * job.tile_channels;
    const unsigned count = unsigned(lesser<int64_t>(job.tile_bins, s.rois * s.bins - first));
    const unsigned channels = unsigned(lesser<int64_t>(job.tile_channels, s.channels - start));
    if (threadIdx.x < count) bins[threadIdx.x] = find_bin(job, first + threadIdx.x);
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count * channels; i += blockDim.x) {
      const Bin<T> bin = bins[s.planar ? i % count : i / channels];
      const int64_t channel = start + (s.planar ? i / count : i % channels);
      const T* const plane = bin.map + channel * bin.channel_step;
      T best = T(0.0f);
      int32_t at = -1;
      for (int64_t y = bin.rows.begin; y < bin.rows.end; ++y) {
        for (int64_t x = bin.columns.begin; x < bin.columns.end; ++x) {
          const int64_t cell = y * bin.width + x;
          const T value = plane[cell * cell_step];
          if (at < 0 || beats(Sum<T>(value), Sum<T>(best))) best = value, at = int32_t(cell);
        }
      }
      const int64_t to = bin.pooled + pooled_at(s, s.channels, 0, channel, 0);
      job.p.output[to] = best;
      job.indices[to] = at;
    }
    __syncthreads();
  }
}

}  // namespace

template <typename T>
void Cuda<T>::forward(const Forward<T>& p, bool rounded, int32_t* indices, gpu::Stream stream) {
  // A planar tile has at least a warp of bins, which are neighbours in the result.
  const int channels =
      int(lesser<int64_t>(p.s.channels, kTileElements / (p.s.planar ? gpu::kWarp : 1)));
  const int bins = lesser(kTileElements / channels, gpu::kThreads);
  const int64_t tiles = ceil_div(p.s.rois * p.s.bins, bins) * ceil_div(p.s.channels, channels);
  gpu::launch("roi_pool", forward_kernel<T>, {tiles, gpu::kThreads, bins * sizeof(Bin<T>)}, stream,
              Job<T>{p, rounded, indices, bins, channels, tiles});
}

template <typename T>
void Cuda<T>::backward(const Backward<T>& p, const int32_t* indices, void* room,
                       gpu::Stream stream) {
  launch_add_at_sources<AtIndex>("roi_pool", p, indices, static_cast<Extent*>(room), stream);
}

template struct Cuda<Half>;
template struct Cuda<BFloat16>;
template struct Cuda<float>;
template struct Cuda<double>;

}  // namespace mmext::roi::pool
