// At each of the 36 points, the convolution is a matrix product of tiles by channels by filters.
//
// Transformed maps and filters are sets of 36 planes, in the order in which the products read them.
#include "common/panels.h"
#include "winograd/math.h"

namespace mmext {
namespace winograd {
namespace {

// The channels of a set. Those of a panel of filters then fill a quarter of a 1 MB cache.
constexpr int kChunk = 64;
// Tiles of the weight's gradient that are summed at once. It sets the order of the sums.
constexpr int64_t kSummedTiles = 128;
// Added to the planes' strides, so that 36 streams do not all fall into one set of the cache.
template <typename T>
constexpr int64_t kSkew = kLanes<T>;

int64_t count_tiles(const Window& w) {
  return w.images * ceil_div(w.height, kOut) * ceil_div(w.width, kOut);
}

// The indices of a tile's cells in a map of `depth` channels. Those off the map are negative.
template <int kSide>
struct Tile {
  int64_t cell[kSide][kSide];

  Tile(const Window& w, int64_t tile, int64_t depth) {
    const int64_t across = ceil_div(w.width, kOut), down = ceil_div(w.height, kOut);
    const int64_t image = tile / (across * down), margin = (kSide - kOut) / 2;
    const int64_t top = tile / across % down * kOut - margin, left = tile % across * kOut - margin;
    for (int64_t y = top; y < top + kSide; ++y) {
      for (int64_t x = left; x < left + kSide; ++x) {
        const bool inside = y >= 0 && y < w.height && x >= 0 && x < w.width;
        cell[y - top][x - left] = inside ? ((image * w.height + y) * w.width + x) * depth : -1;
      }
    }
  }
};

// Evaluates a tile of a map at the points, into a set for each `width` channels.
template <int kSide, typename T>
__attribute__((flatten, noinline)) void evaluate(const Window& w, const T* map, int64_t depth,
                                                 int64_t index, T* to, int64_t stride, int width) {
  const Tile<kSide> tile(w, index, depth);
  for_vectors<T>(depth, [&](int c, Lanes<T> lanes) {
    T* const at = to + c / width * kPoints * stride + c % width;
    // Each fetches for the next tile.
    const auto read = [&](int y, int x) {
      if (tile.cell[y][x] < 0) return Vec<T>{};
      __builtin_prefetch(map + tile.cell[y][x] + c + kOut * depth, 0, 2);
      return lanes.read(map + tile.cell[y][x] + c);
    };
    const auto write = [&](int point, Vec<T> value) {
      __builtin_prefetch(at + point * stride + width, 1, 2);
      store(at + point * stride, value);
    };
    if constexpr (kSide == kIn) {
      to_points<T>(kOfInput, read, write);
    } else {
      to_points<T>(kOfOutput, read, write);
    }
  });
}

// A method for run_products().
template <typename T>
struct Forward {
  static constexpr int64_t kWidth = kPanelWidth<T>, kFewRows = 128;
  static constexpr int64_t kSetStride = kChunk * kWidth + kSkew<T>;

  const Window& w;
  const T* input;
  const Filters& weight;
  const Epilogue& epilogue;
  T* output;
  const int64_t rows = count_tiles(w), panels = ceil_div(w.filters, kWidth);
  const int64_t chunks = ceil_div(w.channels, kChunk);
  // Small blocks stay in the cache, but each block reads all the filters.
  const int64_t block_rows = clamp<int64_t>(w.channels * w.filters / 256, 24, 96);
  const int64_t row_size = chunks * kPoints * kChunk, set_size = kPoints * kSetStride;
  const int64_t product_size = kPoints * kWidth;

  void pack_row(int64_t tile, T* to, int64_t place, int64_t count) const {
    const int64_t stride = count * kChunk + kSkew<T>;
    evaluate<kIn>(w, input, w.channels, tile, to + place * kChunk, stride, kChunk);
  }

  __attribute__((flatten, noinline)) void pack_set(int64_t panel, int64_t chunk, T* to) const {
    constexpr int64_t kStep = kLanes<T>;
    alignas(64) T taps[9 * kStep * kWidth], scratch[9 * kStep * kWidth];
    const Span channels = part_of(w.channels, kChunk, chunk);
    for (int64_t done = 0; done < channels.count; done += kStep, to += kStep * kWidth) {
      const Span some = {channels.first + done, lesser(kStep, channels.count - done)};
      pack_filters(weight, 3, panel_of<T>(w.filters, panel), some, scratch, taps);
      const int64_t size = some.count * kWidth;
      for (int64_t i = 0; i < size; i += kLanes<T>) {
        to_points<T>(
            kOfFilter, [&](int y, int x) { return load<Vec<T>>(taps + (y * 3 + x) * size + i); },
            [&](int point, auto value) { store(to + point * kSetStride + i, value); });
      }
    }
  }

  void multiply(Span block, const T* tiles, int64_t panel, int64_t chunk, const T* set, bool lone,
                T* products) const {
    const Span filters = panel_of<T>(w.filters, panel);
    const Span channels = part_of(w.channels, kChunk, chunk);
    const int64_t tile_stride = block.count * kChunk + kSkew<T>;
    const int64_t stride = block.count * kWidth + kSkew<T>;
    const T* next = lone ? next_filters<T>(weight, filters) : nullptr;
    for (int point = 0; point < kPoints; ++point, set += kSetStride) {
      const T* a = tiles + (chunk * kPoints + point) * tile_stride;
      const int64_t ahead = (channels.first * 9 + point * channels.count) * kWidth;
      multiply_panel<kChunk, 1, T>({a, set, products + point * stride, block.count, channels.count,
                                    filters.count, chunk > 0, a + tile_stride,
                                    next && point < 9 ? next + ahead : set + kSetStride});
    }
    if (chunk + 1 < chunks) return;
    for (int64_t i = 0; i < block.count; ++i) {
      finish_tile(block.first + i, products + i * kWidth, stride, filters);
    }
  }

  __attribute__((flatten, noinline)) void finish_tile(int64_t index, const T* from, int64_t stride,
                                                      Span filters) const {
    const Tile<kOut> tile(w, index, w.filters);
    for_vectors<T>(filters.count, [&](int64_t k, Lanes<T> lanes) {
      Vec<T> sums[kOut][kOut];
      from_points<T>(
          kOfOutput, [&](int point) { return load<Vec<T>>(from + point * stride + k); },
          [&](int y, int x, auto value) { sums[y][x] = value; });
      const Finish<T> finish(epilogue, filters.first + k, lanes);
#pragma GCC unroll 1
      for (int i = 0; i < kOut * kOut; ++i) {
        const int64_t cell = tile.cell[i / kOut][i % kOut], at = cell + filters.first + k;
        if (cell < 0) continue;
        __builtin_prefetch(output + at + kOut * w.filters, 1, 2);
        finish(sums[i / kOut][i % kOut], output, at);
      }
    });
  }
};

template <typename T>
void forward(const Window& w, const T* input, const Filters& weight, const Epilogue& epilogue,
             T* output) {
  run_products<T>(Forward<T>{w, input, weight, epilogue, output});
}

// Turns the sums of a panel of filters by a panel of channels into their taps.
template <typename T>
__attribute__((flatten, noinline)) void finish_taps(const T* from, int64_t stride, Span filters,
                                                    Span channels, T* to, WeightStrides s) {
  constexpr int kWidth = kPanelWidth<T>;
  for (int64_t k = 0; k < filters.count; ++k, from += kWidth) {
    alignas(64) T taps[3][3][kWidth];
    for (int c = 0; c < channels.count; c += kLanes<T>) {
      from_points<T>(
          kOfFilter, [&](int point) { return load<Vec<T>>(from + point * stride + c); },
          [&](int y, int x, auto value) { store(taps[y][x] + c, value); });
    }
    T* filter = to + (filters.first + k) * s.filter + channels.first * s.channel;
#pragma GCC unroll 1
    for (int64_t c = 0; c < channels.count; ++c, filter += s.channel) {
#pragma GCC unroll 9
      for (int i = 0; i < 9; ++i) filter[i / 3 * s.y + i % 3 * s.x] = taps[i / 3][i % 3][c];
    }
  }
}

// A square is a panel of filters by a panel of channels.
template <typename T>
void weight_gradient(const Window& w, const T* input, const T* grad, T* result,
                     const WeightStrides& strides) {
  constexpr int64_t kWidth = kPanelWidth<T>, kSumStride = kWidth * kWidth + kSkew<T>;
  const int64_t tiles = count_tiles(w), most = even_part(tiles, kSummedTiles);
  const int64_t across = ceil_div(w.channels, kWidth), down = ceil_div(w.filters, kWidth);
  const int64_t stride = most * kWidth + kSkew<T>;
  const Buffer<T> inputs(across * kPoints * stride), grads(down * kPoints * stride);
  const auto evaluate_block = [&](Span block) {
    parallel_for(block.count, 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        evaluate<kIn>(w, input, w.channels, block.first + i, inputs + i * kWidth, stride, kWidth);
        evaluate<kOut>(w, grad, w.filters, block.first + i, grads + i * kWidth, stride, kWidth);
      }
    });
  };
  const auto filters = [&](int64_t square) { return panel_of<T>(w.filters, square / across); };
  const auto channels = [&](int64_t square) { return panel_of<T>(w.channels, square % across); };
  const auto sum = [&](Span block, int64_t square, int64_t point, T* to) {
    const T* a = grads + (square / across * kPoints + point) * stride;
    const T* b = inputs + (square % across * kPoints + point) * stride;
    multiply_panel<1, kWidth, T>({a, b, to, filters(square).count, block.count,
                                  channels(square).count, block.first > 0, a + stride, b + stride});
  };
  const auto finish = [&](int64_t square, const T* sums) {
    finish_taps(sums, kSumStride, filters(square), channels(square), result, strides);
  };

  if (most == tiles) {
    // The sums are four times the weight's size. Here they never leave the cache.
    evaluate_block({0, tiles});
    parallel_for(down * across, 1, [&](int64_t begin, int64_t end) {
      const Buffer<T> sums(kPoints * kSumStride);
      for (int64_t square = begin; square < end; ++square) {
        for (int i = 0; i < kPoints; ++i) sum({0, tiles}, square, i, sums + i * kSumStride);
        finish(square, sums);
      }
    });
    return;
  }
  const Buffer<T> sums(down * across * kPoints * kSumStride);
  for (int64_t first = 0; first < tiles; first += most) {
    const Span block = {first, lesser(most, tiles - first)};
    evaluate_block(block);
    parallel_for(down * across * kPoints, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        sum(block, i / kPoints, i % kPoints, sums + i * kSumStride);
      }
    });
  }
  parallel_for(down * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) finish(i, sums + i * kPoints * kSumStride);
  });
}

}  // namespace
}  // namespace winograd

template <Isa, typename T>
Convolution<T> cpu_winograd() {
  return {winograd::forward<T>, winograd::weight_gradient<T>};
}

template Convolution<float> cpu_winograd<kIsa>();
template Convolution<double> cpu_winograd<kIsa>();

}  // namespace mmext
