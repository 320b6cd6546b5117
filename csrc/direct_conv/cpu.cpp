// A convolution as a matrix product of pixels by windows by filters, a block of pixels at a time.
#include "common/panels.h"

namespace mmext {
namespace direct_conv {
namespace {

// The most taps times channels in a chunk. Python holds a window's side to its square root.
constexpr int kDepth = 160;
// Pixels of the weight's gradient that are summed at once. It sets the order of the sums.
constexpr int64_t kSummedPixels = 128;

// The window of a result's pixel.
struct Patch {
  int64_t image, top, left;

  Patch(const Window& w, int64_t pixel)
      : image(pixel / (w.out_height * w.out_width)),
        top(pixel / w.out_width % w.out_height * w.stride - w.padding),
        left(pixel % w.out_width * w.stride - w.padding) {}

  // The channels under a tap, or null off the map.
  template <typename T>
  const T* cell(const Window& w, const T* map, int64_t y, int64_t x) const {
    y += top, x += left;
    const bool inside = y >= 0 && y < w.height && x >= 0 && x < w.width;
    return inside ? map + ((image * w.height + y) * w.width + x) * w.channels : nullptr;
  }
};

// Copies `count` elements from `at` on, or zeros if `from` is null.
template <typename T>
MMEXT_INLINE void copy(const T* from, int64_t at, int64_t count, T* to) {
  for_vectors<T>(count, [&](int64_t i, Lanes<T> lanes) {
    lanes.write(to + i, lanes.read_or(from, at + i, 0));
  });
}

// A method for run_products().
template <typename T>
struct Forward {
  static constexpr int64_t kWidth = kPanelWidth<T>, kFewRows = 256;

  const Window& w;
  const T* input;
  const Filters& weight;
  const Epilogue& epilogue;
  T* output;
  const int64_t taps = w.side * w.side;
  const int64_t chunk_size = taps == 1 ? 128 : lesser<int64_t>(kDepth / taps, 16);
  const int64_t rows = w.images * w.out_height * w.out_width, panels = ceil_div(w.filters, kWidth);
  const int64_t chunks = ceil_div(w.channels, chunk_size), row_size = chunks * kDepth;
  // A block of packed windows stays in the second-level cache.
  const int64_t block_rows = clamp<int64_t>(65536 / row_size, 48, 96);
  const int64_t set_size = taps * lesser(chunk_size, w.channels) * kWidth, product_size = kWidth;

  __attribute__((noinline)) void pack_row(int64_t pixel, T* to, int64_t place,
                                          int64_t count) const {
    const Patch patch(w, pixel);
    const bool whole_lines = chunks == 1 && patch.left >= 0 && patch.left + w.side <= w.width;
    for (int64_t y = 0; y < w.side; ++y) {
      T* const row = to + place * kDepth;
      if (whole_lines) {
        copy(patch.cell(w, input, y, 0), 0, w.side * w.channels, row + y * w.side * w.channels);
        continue;
      }
      for (int64_t x = 0; x < w.side; ++x) {
        const T* cell = patch.cell(w, input, y, x);
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
          const Span some = part_of(w.channels, chunk_size, chunk);
          const int64_t at = chunk * count * kDepth + (y * w.side + x) * some.count;
          copy(cell, some.first, some.count, row + at);
        }
      }
    }
  }

  void pack_set(int64_t panel, int64_t chunk, T* to) const {
    alignas(64) T scratch[kDepth * kWidth];
    pack_filters(weight, w.side, panel_of<T>(w.filters, panel),
                 part_of(w.channels, chunk_size, chunk), scratch, to);
  }

  __attribute__((noinline)) void multiply(Span block, const T* windows, int64_t panel,
                                          int64_t chunk, const T* set, bool lone,
                                          T* products) const {
    const Span filters = panel_of<T>(w.filters, panel);
    const Span channels = part_of(w.channels, chunk_size, chunk);
    const T* a = windows + chunk * block.count * kDepth;
    const T* next_a = a + block.count * kDepth;
    if (!lone && panel + 1 == panels && taps * w.stride == 1) {
      next_a = input + (block.first + block.count) * w.channels + block.count * channels.first;
    }
    const T* next = lone ? next_filters<T>(weight, filters) : nullptr;
    const Product<T> product = {a,
                                set,
                                products,
                                block.count,
                                taps * channels.count,
                                filters.count,
                                chunk > 0,
                                next_a,
                                next ? next + channels.first * taps * kWidth : set + set_size};
    if (chunk + 1 < chunks) return multiply_panel<kDepth, 1>(product);

    // The results' memory arrives while their last products are taken.
    const T* residual = static_cast<const T*>(epilogue.residual);
    multiply_panel<kDepth, 1>(product, [&](Span some, const auto& multiply) {
      const int64_t corner = (block.first + some.first) * w.filters + filters.first;
      for (int64_t i = 0, at = corner; i < some.count; ++i, at += w.filters) {
        for (int64_t k = 0; k < filters.count; k += 64 / sizeof(T)) {
          __builtin_prefetch(output + at + k, 1, 2);
          if (residual) __builtin_prefetch(residual + at + k, 0, 2);
        }
      }
      multiply();
      for_vectors<T>(filters.count, [&](int64_t k, Lanes<T> lanes) {
        const Finish<T> finish(epilogue, filters.first + k, lanes);
        for (int64_t i = 0; i < some.count; ++i) {
          const T* sum = products + (some.first + i) * kWidth + k;
          finish(load<Vec<T>>(sum), output, corner + i * w.filters + k);
        }
      });
    });
  }
};

template <typename T>
void forward(const Window& w, const T* input, const Filters& weight, const Epilogue& epilogue,
             T* output) {
  run_products<T>(Forward<T>{w, input, weight, epilogue, output});
}

// Copies some panels of a pixel's channels, or zeros if `from` is null, each `stride` after the
// last.
template <typename T>
MMEXT_INLINE void spread(const T* from, int64_t channels, Span panels, T* to, int64_t stride) {
  for (int64_t i = 0; i < panels.count; ++i, to += stride) {
    const Span some = panel_of<T>(channels, panels.first + i);
    for_vectors<T>(some.count, [&](int64_t c, Lanes<T> lanes) {
      __builtin_prefetch(to + c + 2 * kPanelWidth<T>, 1, 3);
      store(to + c, lanes.read_or(from, some.first + c, 0));
    });
  }
}

// A square is a panel of filters by a panel of one tap's channels. Each thread packs what its own
// squares need, so none waits for another.
template <typename T>
void weight_gradient(const Window& w, const T* input, const T* grad, T* result,
                     const WeightStrides& s) {
  constexpr int64_t kWidth = kPanelWidth<T>, kSquare = kWidth * kWidth;
  const int64_t pixels = w.images * w.out_height * w.out_width, taps = w.side * w.side;
  const int64_t most = even_part(pixels, kSummedPixels), stride = most * kWidth + kLanes<T>;
  const int64_t per_tap = ceil_div(w.channels, kWidth), across = taps * per_tap;
  const auto filters = [&](int64_t square) { return panel_of<T>(w.filters, square / across); };
  const auto channels = [&](int64_t square) { return panel_of<T>(w.channels, square % per_tap); };
  parallel_for(ceil_div(w.filters, kWidth) * across, 1, [&](int64_t begin, int64_t end) {
    const Span own = {begin / across, (end - 1) / across - begin / across + 1};
    const Buffer<T> inputs(across * stride), grads(own.count * stride);
    const Buffer<T> sums((end - begin) * kSquare);
    for (int64_t first = 0; first < pixels; first += most) {
      const int64_t count = lesser(most, pixels - first);
      for (int64_t i = 0; i < count; ++i) {
        const Patch patch(w, first + i);
        spread(grad + (first + i) * w.filters, w.filters, own, grads + i * kWidth, stride);
        for (int64_t tap = 0; tap < taps; ++tap) {
          spread(patch.cell(w, input, tap / w.side, tap % w.side), w.channels, {0, per_tap},
                 inputs + tap * per_tap * stride + i * kWidth, stride);
        }
      }
      for (int64_t i = begin; i < end; ++i) {
        const T *a = grads + (i / across - own.first) * stride, *b = inputs + i % across * stride;
        multiply_panel<1, kWidth, T>({a, b, sums + (i - begin) * kSquare, filters(i).count, count,
                                      channels(i).count, first > 0, a + stride, b + stride});
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      const int64_t tap = i % across / per_tap;
      const Span down = filters(i), along = channels(i);
      const T* from = sums + (i - begin) * kSquare;
      T* to = result + down.first * s.filter + along.first * s.channel + tap / w.side * s.y +
              tap % w.side * s.x;
      for (int64_t k = 0; k < down.count; ++k, from += kWidth, to += s.filter) {
        if (s.channel == 1) {
          copy(from, 0, along.count, to);
        } else {
          for (int64_t c = 0; c < along.count; ++c) to[c * s.channel] = from[c];
        }
      }
    }
  });
}

}  // namespace
}  // namespace direct_conv

template <Isa, typename T>
Convolution<T> cpu_direct_conv() {
  return {direct_conv::forward<T>, direct_conv::weight_gradient<T>};
}

template Convolution<float> cpu_direct_conv<kIsa>();
template Convolution<double> cpu_direct_conv<kIsa>();

}  // namespace mmext
