// Helpers for the RoI operators' GPU kernels: the maps' layouts, the patches that they are cut into
// for a deterministic sum, and the backward pass of a maximum over a bin.
#pragma once

#include "common/cuda.cuh"
#include "common/roi.h"

namespace mmext::roi {

// The position in an image's map.
MMEXT_DEVICE int64_t map_at(const Shape& s, int64_t channel, int64_t cell) {
  return s.planar ? channel * s.cells + cell : cell * s.channels + channel;
}

// In a deterministic backward pass one thread owns each element. The maps are split into patches.
struct Patch {
  int level;
  int64_t image, top, left;
};

template <int kRows, int kColumns>
struct Patches {
  MMEXT_INLINE int64_t in(const Shape& s, const Level& level) {
    return s.images * ceil_div(level.height, kRows) * ceil_div(level.width, kColumns);
  }

  static int64_t count(const Shape& s, const Pyramid& pyramid) {
    int64_t total = 0;
    for (int i = 0; i < pyramid.count; ++i) total += in(s, pyramid.levels[i]);
    return total;
  }

  MMEXT_DEVICE Patch at(const Shape& s, const Pyramid& pyramid, int64_t number) {
    int i = 0;
    for (; number >= in(s, pyramid.levels[i]); ++i) number -= in(s, pyramid.levels[i]);
    const int64_t down = ceil_div(pyramid.levels[i].height, kRows);
    const int64_t across = ceil_div(pyramid.levels[i].width, kColumns);
    return {i, number / across / down, number / across % down * kRows, number % across * kColumns};
  }
};

// The least and the greatest cell that a RoI's maxima came from.
struct Extent {
  int64_t image;
  int32_t level, least, greatest;
};

// Source::of(...) tells where each element came from.
template <typename T, typename Record>
struct SourceJob {
  Backward<T> p;
  const Record* record;
  Extent* extents;
  int64_t tasks;
};

constexpr int kWarpElements = 16 * gpu::kWarp, kBandRows = 4;
using Bands = Patches<kBandRows, INT32_MAX>;

// Calls visit(channel, bin) for this lane's share of a RoI's elements [first, end), which are
// numbered as they lie in memory.
template <typename Visit>
MMEXT_DEVICE void for_elements(const Shape& s, int64_t first, int64_t end, const Visit& visit) {
  const int64_t run = s.planar ? s.bins : s.channels;
  for (int64_t i = first + threadIdx.x % gpu::kWarp; i < end; i += gpu::kWarp) {
    const int64_t outer = i / run, inner = i - outer * run;
    visit(s.planar ? outer : inner, s.planar ? inner : outer);
  }
}

// Calls add(cell, value) for each cell that an element came from.
template <typename Source, typename T, typename Record, typename Add>
MMEXT_DEVICE void for_sources(const SourceJob<T, Record>& job, const Shape& s, int64_t roi,
                              int64_t channel, int64_t bin, const Add& add) {
  const auto from = Source::template of<Sum<T>>(s, job.record, roi, channel, bin);
  if (from.cells[0] < 0) return;
  const Sum<T> grad = Sum<T>(job.p.grad_output[pooled_at(s, s.channels, roi, channel, bin)]);
#pragma unroll
  for (int i = 0; i < from.kSize; ++i) add(from.cells[i], from.weights[i] * grad);
}

// A warp takes a run of one RoI's elements.
template <typename Source, typename T, typename Record>
__global__ void atomic_sources_kernel(const SourceJob<T, Record> job) {
  const int64_t size = job.p.s.bins * job.p.s.channels, per_roi = ceil_div(size, kWarpElements);
  for (int64_t task = gpu::first_warp(); task < job.tasks; task += gpu::warp_stride()) {
    const int64_t roi = task / per_roi, first = task % per_roi * kWarpElements;
    const Level level = job.p.pyramid.levels[level_of(job.p.pyramid, roi)];
    const Shape s = on_level(job.p.s, level);
    const int64_t image = image_of(s, job.p.rois + roi * s.columns);
    if (image < 0) continue;
    Sum<T>* const sums = map_of<Sum<T>>(s, level, image);
    for_elements(s, first, lesser(first + kWarpElements, size), [&](int64_t channel, int64_t bin) {
      for_sources<Source>(job, s, roi, channel, bin, [&](int32_t cell, Sum<T> value) {
        atomicAdd(sums + map_at(s, channel, cell), value);
      });
    });
  }
}

// A warp takes a RoI. The extent comes from the recorded argmax and not from the RoI, since a
// caller may pass any indices.
template <typename Source, typename T, typename Record>
__global__ void extents_kernel(const SourceJob<T, Record> job) {
  for (int64_t roi = gpu::first_warp(); roi < job.p.s.rois; roi += gpu::warp_stride()) {
    const int level = level_of(job.p.pyramid, roi);
    const Shape s = on_level(job.p.s, job.p.pyramid.levels[level]);
    int32_t least = INT32_MAX, greatest = -1;
    for_elements(s, 0, s.bins * s.channels, [&](int64_t channel, int64_t bin) {
      for_sources<Source>(job, s, roi, channel, bin, [&](int32_t cell, Sum<T>) {
        least = lesser(least, cell), greatest = greater(greatest, cell);
      });
    });
    for (int step = gpu::kWarp / 2; step > 0; step /= 2) {
      least = lesser(least, __shfl_xor_sync(gpu::kWholeWarp, least, step));
      greatest = greater(greatest, __shfl_xor_sync(gpu::kWholeWarp, greatest, step));
    }
    if (threadIdx.x % gpu::kWarp == 0) {
      job.extents[roi] = {image_of(s, job.p.rois + roi * s.columns), level, least, greatest};
    }
  }
}

// A thread owns a channel of a band of rows, and goes in order through the RoIs that reach it.
template <typename Source, typename T, typename Record>
__global__ void ordered_sources_kernel(const SourceJob<T, Record> job) {
  for (int64_t task = gpu::first_item(); task < job.tasks; task += gpu::item_stride()) {
    const Patch band = Bands::at(job.p.s, job.p.pyramid, task / job.p.s.channels);
    const Level level = job.p.pyramid.levels[band.level];
    const Shape s = on_level(job.p.s, level);
    const int64_t channel = task % s.channels;
    const int64_t begin = band.top * s.width, end = begin + kBandRows * s.width;
    Sum<T>* const sums = map_of<Sum<T>>(s, level, band.image);
    for (int64_t roi = 0; roi < s.rois; ++roi) {
      const Extent extent = job.extents[roi];
      if (extent.level != band.level || extent.image != band.image) continue;
      if (extent.greatest < begin || extent.least >= end) continue;
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        for_sources<Source>(job, s, roi, channel, bin, [&](int32_t cell, Sum<T> value) {
          if (cell >= begin && cell < end) sums[map_at(s, channel, cell)] += value;
        });
      }
    }
  }
}

// `extents` is a workspace with one per RoI.
template <typename Source, typename T, typename Record>
void launch_add_at_sources(const char* name, const Backward<T>& p, const Record* record,
                           Extent* extents, gpu::Stream stream) {
  const int64_t tasks = p.ordered ? Bands::count(p.s, p.pyramid) * p.s.channels
                                  : p.s.rois * ceil_div(p.s.bins * p.s.channels, kWarpElements);
  const SourceJob<T, Record> job = {p, record, extents, tasks};
  if (!p.ordered) {
    return gpu::launch(name, atomic_sources_kernel<Source, T, Record>, gpu::warp_per_item(tasks),
                       stream, job);
  }
  gpu::launch(name, extents_kernel<Source, T, Record>, gpu::warp_per_item(p.s.rois), stream, job);
  gpu::launch(name, ordered_sources_kernel<Source, T, Record>, gpu::thread_per_item(tasks), stream,
              job);
}

}  // namespace mmext::roi
