// Panels of filters and their products, for the layers' convolutions.
//
// Filters are packed on every call. That costs little beside the products, and unlike a cache it
// cannot miss a change of the weights. Unlike gemm.h's, the operands here stream from beyond the
// core's caches, so each product fetches what a later one will need.
#pragma once

#include "common/channels.h"
#include "common/gemm.h"
#include "common/transpose.h"

namespace mmext {
namespace {

template <typename T>
MMEXT_INLINE Span panel_of(int64_t total, int64_t index) {
  return part_of(total, kPanelWidth<T>, index);
}

// Writes up to a panel of square filters as [tap][channel][kPanelWidth], padded with zeros.
// `scratch` is as large as the result.
template <typename T>
__attribute__((noinline)) void pack_filters(const Filters& weight, int64_t side, Span filters,
                                            Span channels, T* scratch, T* to) {
  constexpr int kWidth = kPanelWidth<T>;
  WeightStrides s = weight.strides;
  const T* from = static_cast<const T*>(weight.data) + weight.first_tap + filters.first * s.filter +
                  channels.first * s.channel;
  const T* scale = static_cast<const T*>(weight.channel_scale);
  const int64_t taps = side * side;
  if (filters.count < kWidth) __builtin_memset(to, 0, taps * channels.count * kWidth * sizeof(T));
  if (s.channel == 1 && !scale) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      transpose(from + tap / side * s.y + tap % side * s.x, s.filter, filters.count, channels.count,
                to + tap * channels.count * kWidth, kWidth);
    }
    return;
  }
  if (s.filter != 1 && s.channel == taps && s.y == side && s.x == 1) {
    transpose(from, s.filter, filters.count, channels.count * taps, scratch, kWidth);
    from = scratch;
    s = {1, taps * kWidth, side * kWidth, kWidth};
  }
  for (int64_t c = 0; c < channels.count; ++c) {
    const T factor = scale ? scale[channels.first + c] : 1;
    for (int64_t y = 0; y < side; ++y) {
      for (int64_t x = 0; x < side; ++x) {
        const T* tap = from + c * s.channel + y * s.y + x * s.x;
        T* row = to + ((y * side + x) * channels.count + c) * kWidth;
        for_vectors<T>(filters.count, [&](int64_t k, Lanes<T> lanes) {
          Vec<T> value = {};
          if (s.filter == 1) {
            value = lanes.read(tap + k);
          } else if (lanes.count == kLanes<T>) {
#pragma GCC unroll 16
            for (int i = 0; i < kLanes<T>; ++i) value[i] = tap[(k + i) * s.filter];
          } else {
            for (int i = 0; i < lanes.count; ++i) value[i] = tap[(k + i) * s.filter];
          }
          store(row + k, value * factor);
        });
      }
    }
  }
}

// Where the panel after `filters` begins in the weight. Unless each filter lies apart from the
// others, no one stretch of memory holds that panel, and the result is null.
template <typename T>
MMEXT_INLINE const T* next_filters(const Filters& weight, Span filters) {
  const WeightStrides& s = weight.strides;
  const T* data = static_cast<const T*>(weight.data);
  return s.filter > s.channel ? data + (filters.first + filters.count) * s.filter : nullptr;
}

// c = a panel, or c += a panel with `add`. The rows of c are kPanelWidth apart.
template <typename T>
struct Product {
  const T *a, *panel;
  T* c;
  int64_t rows, depth, width;
  bool add;
  // Two stretches of memory to fetch meanwhile, of the sizes of `a` and of `panel`.
  const T *fetch_a, *fetch_panel;
};

template <int kRows, int kVectors, int kRowStride, int kColumnStride, typename T>
__attribute__((noinline)) void multiply_rows(const Product<T>& p, int64_t first, int64_t block,
                                             int64_t step) {
  using V = Vec<T>;
  const T *a = p.a + first * kRowStride, *panel = p.panel, *fetch_a = p.fetch_a + first * p.depth;
  const T* fetch_panel = p.fetch_panel + block * step * p.depth;
  T* const c = p.c + first * kPanelWidth<T>;
  V sums[kRows * kVectors];
  const auto place = [&](int i) {
    return c + i / kVectors * kPanelWidth<T> + i % kVectors * kLanes<T>;
  };
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = V{};
    __builtin_prefetch(place(i), 1, 3);
  }
#pragma GCC unroll 1
  for (int64_t k = p.depth; k > 0; --k, panel += kPanelWidth<T>, a += kColumnStride) {
    __builtin_prefetch(fetch_a, 0, 2);
    __builtin_prefetch(fetch_panel, 0, 2);
    fetch_a += kRows, fetch_panel += step;
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] += a[i / kVectors * kRowStride] * load<V>(panel + i % kVectors * kLanes<T>);
    }
  }
  const bool add = p.add;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(place(i), add ? load<V>(place(i)) + sums[i] : sums[i]);
  }
}

// Takes a product block by block, each within around(rows, multiply). Of a narrow panel, only the
// first vector is read and written.
template <int kRowStride, int kColumnStride, typename T, typename Around>
void multiply_panel(const Product<T>& p, const Around& around) {
  const int64_t step = ceil_div(kPanelWidth<T>, ceil_div(p.rows, kBlockRows));
  const bool narrow = p.width <= kLanes<T>;
  int64_t first = 0, block = 0;
  const auto run = [&](int64_t height, auto one_vector, auto two_vectors) {
    for (; first + height <= p.rows; first += height, ++block) {
      around(Span{first, height},
             [&] { (narrow ? one_vector : two_vectors)(p, first, block, step); });
    }
  };
  constexpr int kR = kRowStride, kC = kColumnStride;
  run(kBlockRows, multiply_rows<kBlockRows, 1, kR, kC, T>, multiply_rows<kBlockRows, 2, kR, kC, T>);
  run(4, multiply_rows<4, 1, kR, kC, T>, multiply_rows<4, 2, kR, kC, T>);
  run(1, multiply_rows<1, 1, kR, kC, T>, multiply_rows<1, 2, kR, kC, T>);
}

template <int kRowStride, int kColumnStride, typename T>
void multiply_panel(const Product<T>& p) {
  multiply_panel<kRowStride, kColumnStride>(p, [](Span, const auto& multiply) { multiply(); });
}

// Runs a convolution as products of rows (pixels or tiles) by channels by filters. `Method` has:
//   rows, panels, chunks    The product's size. A chunk is a part of the channels.
//   kFewRows, block_rows    Up to kFewRows are taken at once, and more in blocks.
//   row_size, set_size      The elements of a packed row, and of a packed chunk of a panel.
//   product_size            The elements of a row's sums with a panel.
//   pack_row(row, to, place, rows), pack_set(panel, chunk, to)
//   multiply(block, packed_rows, panel, chunk, set, lone, products)
// It writes the results with a panel's last chunk. `lone` says that no other set is packed.
template <typename T, typename Method>
void run_products(const Method& m) {
  // The methods' skews take up to this many rows more.
  constexpr int64_t kSpareRows = 1;
  const auto run_panel = [&](Span block, const T* rows, int64_t panel, T* sets, bool lone,
                             T* products) {
    for (int64_t chunk = 0; chunk < m.chunks; ++chunk) {
      if (lone) m.pack_set(panel, chunk, sets);
      const T* set = lone ? sets : sets + (panel * m.chunks + chunk) * m.set_size;
      m.multiply(block, rows, panel, chunk, set, lone, products);
    }
  };
  if (m.rows <= Method::kFewRows) {
    // Each set is used once, so it need never leave the cache.
    const Buffer<T> rows((m.rows + kSpareRows) * m.row_size);
    parallel_for(m.rows, 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) m.pack_row(i, rows, i, m.rows);
    });
    parallel_for(m.panels, 1, [&](int64_t begin, int64_t end) {
      const Buffer<T> set(m.set_size), products((m.rows + kSpareRows) * m.product_size);
      for (int64_t i = begin; i < end; ++i) run_panel({0, m.rows}, rows, i, set, true, products);
    });
    return;
  }
  const Buffer<T> sets(m.panels * m.chunks * m.set_size);
  parallel_for(m.panels * m.chunks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      m.pack_set(i / m.chunks, i % m.chunks, sets + i * m.set_size);
    }
  });
  parallel_for(m.rows, kBlockRows, [&](int64_t begin, int64_t end) {
    const int64_t most = ceil_div(even_part(end - begin, m.block_rows), kBlockRows) * kBlockRows;
    const Buffer<T> rows((most + kSpareRows) * m.row_size);
    const Buffer<T> products((most + kSpareRows) * m.product_size);
    for (int64_t first = begin; first < end; first += most) {
      const Span block = {first, lesser(most, end - first)};
      for (int64_t i = 0; i < block.count; ++i) m.pack_row(first + i, rows, i, block.count);
      for (int64_t i = 0; i < m.panels; ++i) run_panel(block, rows, i, sets, false, products);
    }
  });
}

}  // namespace
}  // namespace mmext
