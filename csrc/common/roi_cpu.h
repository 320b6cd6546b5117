// The loops that the RoI operators' CPU kernels share.
#pragma once

#include "common/roi.h"
#include "common/transpose.h"

namespace mmext::roi {
namespace {

// Writes the transpose of a dense rows x columns matrix.
template <typename From, typename To>
void transpose(const From* from, int64_t rows, int64_t columns, To* to) {
  mmext::transpose(from, columns, rows, columns, to, rows);
}

// Stores one RoI's [bins, channels] tile in a pooled tensor.
template <typename From, typename To>
void store_tile(const Shape& s, int64_t channels, int64_t roi, const From* tile, To* pooled) {
  To* const to = pooled + roi * s.bins * channels;
  if (s.planar) return transpose(tile, s.bins, channels, to);
  for (int64_t i = 0; i < s.bins * channels; ++i) to[i] = To(tile[i]);
}

template <typename T>
MMEXT_INLINE void fill(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

// Calls body(begin, end) with each thread's RoIs.
template <typename Body>
void for_roi_shares(const Shape& s, const Body& body) {
  constexpr int64_t kElementsPerThread = 4096;
  parallel_for(s.rois, kElementsPerThread / (s.bins * s.channels), body);
}

// Calls body(first, count) with each thread's channels, so that no two threads add to one number.
// Splits fall on whole cache lines, and whether a channel is in a vector or in the scalar tail does
// not depend on the thread count.
template <typename Body>
void for_channel_shares(const Shape& s, const Body& body) {
  constexpr int64_t kUnit = 16;
  parallel_for(ceil_div(s.channels, kUnit), 1, [&](int64_t begin, int64_t end) {
    body(begin * kUnit, lesser(end * kUnit, s.channels) - begin * kUnit);
  });
}

// The backward pass of a maximum. Source::of(...) tells where each element came from. Each channel
// has its own source, so this adds number by number, and the sums have the pooled tensors' layout.
template <typename Source, bool kIsPlanar, typename T, typename Record>
void add_channels_at_sources(const Backward<T> p, const Record* record, int64_t first,
                             int64_t end) {
  for (int64_t roi = 0; roi < p.s.rois; ++roi) {
    const Level& level = p.pyramid.levels[level_of(p.pyramid, roi)];
    Shape s = on_level(p.s, level);
    s.planar = kIsPlanar;  // A constant, so that the branch leaves the inner loop.
    const int64_t image = image_of(s, p.rois + roi * s.columns);
    if (image < 0) continue;
    T* const map = map_of<T>(s, level, image);
    const auto add = [&](int64_t c, int64_t bin) __attribute__((always_inline)) {
      const auto from = Source::template of<T>(s, record, roi, c, bin);
      if (from.cells[0] < 0) return;
      const T grad = p.grad_output[pooled_at(s, s.channels, roi, c, bin)];
      for (int i = 0; i < from.kSize; ++i) {
        map[kIsPlanar ? c * s.cells + from.cells[i] : from.cells[i] * s.channels + c] +=
            from.weights[i] * grad;
      }
    };
    if constexpr (kIsPlanar) {
      for (int64_t c = first; c < end; ++c) {
        for (int64_t bin = 0; bin < s.bins; ++bin) add(c, bin);
      }
    } else {
      for (int64_t bin = 0; bin < s.bins; ++bin) {
        for (int64_t c = first; c < end; ++c) add(c, bin);
      }
    }
  }
}

template <typename Source, typename T, typename Record>
void add_at_sources(const Backward<T>& p, const Record* record) {
  // This many planes stay in cache while all the RoIs add to them.
  constexpr int64_t kPlanes = 8;
  for_channel_shares(p.s, [&](int64_t first, int64_t count) {
    const int64_t end = first + count;
    if (!p.s.planar) return add_channels_at_sources<Source, false>(p, record, first, end);
    for (int64_t c = first; c < end; c += kPlanes) {
      add_channels_at_sources<Source, true>(p, record, c, lesser(c + kPlanes, end));
    }
  });
}

}  // namespace
}  // namespace mmext::roi
