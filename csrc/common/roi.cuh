// The backward pass of a maximum over a bin. Source::of(...) tells where each element came from.
#pragma once

#include "common/cuda.cuh"
#include "common/roi.h"

namespace mmext::roi {

template <typename T, typename Record>
struct SourceJob {
  Backward<T> p;
  const Record* record;
};

template <bool kAtomic, typename A>
MMEXT_DEVICE void add_to(A* sum, A value) {
  if constexpr (kAtomic) {
    atomicAdd(sum, value);
  } else {
    *sum += value;
  }
}

template <bool kAtomic, typename Source, typename T, typename Record>
MMEXT_DEVICE void add_element(const SourceJob<T, Record>& job, int64_t image, int64_t roi,
                              int64_t channel, int64_t bin) {
  const Shape& s = job.p.s;
  const auto from = Source::template of<Sum<T>>(s, job.record, roi, channel, bin);
  if (from.cells[0] < 0) return;
  const Sum<T> grad = Sum<T>(job.p.grad_output[pooled_at(s, s.channels, roi, channel, bin)]);
#pragma unroll
  for (int i = 0; i < from.kSize; ++i) {
    add_to<kAtomic>(job.p.grad_input + (image * s.cells + from.cells[i]) * s.channels + channel,
                    from.weights[i] * grad);
  }
}

// A thread takes an element.
template <typename Source, typename T, typename Record>
__global__ void atomic_sources_kernel(const SourceJob<T, Record> job) {
  const Shape& s = job.p.s;
  for (int64_t i = gpu::first_item(); i < s.rois * s.bins * s.channels; i += gpu::item_stride()) {
    const int64_t pooled = i / s.channels, roi = pooled / s.bins;
    const int64_t image = image_of(s, job.p.rois + roi * s.columns);
    if (image < 0) continue;
    add_element<true, Source>(job, image, roi, i - pooled * s.channels, pooled - roi * s.bins);
  }
}

// A thread owns a channel of an image, and goes through its RoIs in order.
template <typename Source, typename T, typename Record>
__global__ void ordered_sources_kernel(const SourceJob<T, Record> job) {
  const Shape& s = job.p.s;
  for (int64_t i = gpu::first_item(); i < s.images * s.channels; i += gpu::item_stride()) {
    const int64_t image = i / s.channels, channel = i % s.channels;
    for (int64_t roi = 0; roi < s.rois; ++roi) {
      if (image_of(s, job.p.rois + roi * s.columns) != image) continue;
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        add_element<false, Source>(job, image, roi, channel, bin);
      }
    }
  }
}

template <typename Source, typename T, typename Record>
void launch_add_at_sources(const char* name, const Backward<T>& p, const Record* record,
                           gpu::Stream stream) {
  const int64_t items = (p.ordered ? p.s.images : p.s.rois * p.s.bins) * p.s.channels;
  gpu::launch(name,
              p.ordered ? ordered_sources_kernel<Source, T, Record>
                        : atomic_sources_kernel<Source, T, Record>,
              gpu::thread_per_item(items), stream, SourceJob<T, Record>{p, record});
}

}  // namespace mmext::roi
