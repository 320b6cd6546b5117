// A block takes a run of bins. One thread finds each bin's cells, in float64, and then all threads
// take a channel each, so that a warp reads a cell's channels in order.
#include "common/roi.cuh"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

constexpr int kElementsPerThread = 4;

template <typename T>
struct Job {
  Forward<T> p;
  Settings settings;
  int32_t* indices;
  int tile_bins;
};

struct Bin {
  int64_t image;
  Span rows, columns;
};

template <typename T>
__global__ void forward_kernel(const Job<T> job) {
  const Shape& s = job.p.s;
  Bin* const bins = gpu::shared<Bin>();
  const int64_t total = s.rois * s.bins;
  for (int64_t first = int64_t(blockIdx.x) * job.tile_bins; first < total;
       first += int64_t(gridDim.x) * job.tile_bins) {
    const int count = int(lesser<int64_t>(job.tile_bins, total - first));
    if (int(threadIdx.x) < count) {
      const double* const roi = job.p.rois + (first + threadIdx.x) / s.bins * s.columns;
      const int64_t image = image_of(s, roi), bin = (first + threadIdx.x) % s.bins;
      const Side down = image < 0 ? Side{0, 0} : side_of(roi[2], roi[4], job.settings);
      bins[threadIdx.x] = {
          image, span_of(down, bin / s.bins_w, s.bins_h, s.height),
          span_of(side_of(roi[1], roi[3], job.settings), bin % s.bins_w, s.bins_w, s.width)};
    }
    __syncthreads();
    for (int64_t i = threadIdx.x; i < count * s.channels; i += blockDim.x) {
      const Bin bin = bins[i / s.channels];
      const int64_t channel = i % s.channels;
      T best = T(0.0f);
      int32_t at = -1;
      for (int64_t y = bin.rows.begin; y < bin.rows.end; ++y) {
        for (int64_t x = bin.columns.begin; x < bin.columns.end; ++x) {
          const int64_t cell = y * s.width + x;
          const T value = job.p.input[(bin.image * s.cells + cell) * s.channels + channel];
          if (at < 0 || beats(Sum<T>(value), Sum<T>(best))) best = value, at = int32_t(cell);
        }
      }
      job.p.output[first * s.channels + i] = best;
      job.indices[first * s.channels + i] = at;
    }
    __syncthreads();
  }
}

}  // namespace

template <typename T>
void Cuda<T>::forward(const Forward<T>& p, const Settings& settings, int32_t* indices,
                      gpu::Stream stream) {
  const int bins =
      int(clamp<int64_t>(gpu::kThreads * kElementsPerThread / p.s.channels, 1, gpu::kThreads));
  gpu::launch("roi_pool", forward_kernel<T>,
              {ceil_div(p.s.rois * p.s.bins, bins), gpu::kThreads, bins * sizeof(Bin)}, stream,
              Job<T>{p, settings, indices, bins});
}

template <typename T>
void Cuda<T>::backward(const Backward<T>& p, const int32_t* indices, gpu::Stream stream) {
  launch_add_at_sources<AtIndex>("roi_pool", p, indices, stream);
}

template struct Cuda<Half>;
template struct Cuda<BFloat16>;
template struct Cuda<float>;
template struct Cuda<double>;

}  // namespace mmext::roi::pool
