// At each of the 36 points, the convolution is a matrix product of tiles by channels by filters.
#include "common/gemm.h"
#include "winograd/kernel.h"
#include "winograd/math.h"

namespace mmext::winograd {
namespace {

// Tiles that are transformed before their products are taken. More spill from the cache, and with
// fewer the filters are read too often.
constexpr int64_t kBlockTiles = 96;
// The same for the weight's gradient, where it sets the order of the sums.
constexpr int64_t kSummedTiles = 256;
// Added to strides, so that 36 streams do not all fall into one set of the cache.
constexpr int64_t kSkew = 16;

// A matrix for each point.
template <typename T>
class Planes {
 public:
  explicit Planes(int64_t size) : stride_(size + kSkew), data_(kPoints * stride_) {}
  T* operator[](int64_t point) const { return data_ + point * stride_; }
  void clear() const { __builtin_memset(data_, 0, kPoints * stride_ * sizeof(T)); }

 private:
  int64_t stride_;
  Buffer<T> data_;
};

// The position at which pack() would put an element of a matrix of this depth.
template <typename T>
MMEXT_INLINE int64_t packed_index(int64_t depth, int64_t row, int64_t column) {
  return (column / kPanelWidth<T> * depth + row) * kPanelWidth<T> + column % kPanelWidth<T>;
}

int64_t count_tiles(const Shape& s) {
  return s.images * ceil_div(s.height, kOut) * ceil_div(s.width, kOut);
}

// The cells of a tile, in a map of `depth` channels. Those off the map are `outside`.
template <int kSide, typename T>
struct Tile {
  T* cell[kSide][kSide];

  Tile(const Shape& s, int64_t tile, T* map, int64_t depth, T* outside) {
    const int64_t across = ceil_div(s.width, kOut), down = ceil_div(s.height, kOut);
    const int64_t image = tile / (across * down), margin = (kSide - kOut) / 2;
    const int64_t top = tile / across % down * kOut - margin, left = tile % across * kOut - margin;
    for (int64_t y = top; y < top + kSide; ++y) {
      for (int64_t x = left; x < left + kSide; ++x) {
        const bool inside = y >= 0 && y < s.height && x >= 0 && x < s.width;
        cell[y - top][x - left] =
            inside ? map + ((image * s.height + y) * s.width + x) * depth : outside;
      }
    }
  }
};

// Evaluates a tile of a map at the points. place(channel) is where in a plane that goes.
template <int kSide, typename T, typename Place>
__attribute__((flatten)) void evaluate(const Matrix<kSide>& matrix,
                                       const Tile<kSide, const T>& tile, int64_t depth,
                                       const Planes<T>& to, const Place& place) {
  for_lanes<T>(depth, [&](int64_t c, auto kind) {
    const int64_t at = place(c);
    to_points<T>(
        matrix, [&](int y, int x) { return load<decltype(kind)>(tile.cell[y][x] + c); },
        [&](int point, auto value) { store(to[point] + at, value); });
  });
}

template <typename T>
__attribute__((flatten)) void evaluate_filters(const Shape& s, Taps<T> taps, int64_t begin,
                                               int64_t end, const Planes<T>& to) {
  for (int64_t first = 0; first < s.filters; first += kPanelWidth<T>) {
    for (int64_t c = begin; c < end; ++c) {
      const T* from = taps.data + c * taps.channel_stride + first;
      const int64_t at = packed_index<T>(s.channels, c, first);
      for_lanes<T>(lesser<int64_t>(kPanelWidth<T>, s.filters - first), [&](int64_t k, auto kind) {
        to_points<T>(
            kOfFilter,
            [&](int y, int x) {
              return load<decltype(kind)>(from + y * taps.y_stride + x * taps.x_stride + k);
            },
            [&](int point, auto value) { store(to[point] + at + k, value); });
      });
    }
  }
}

// Turns `depth` elements of each plane, from `at` on, into cells. `bias` may be null.
template <int kSide, typename T>
__attribute__((flatten)) void interpolate(const Matrix<kSide>& matrix, const Planes<T>& from,
                                          int64_t at, int64_t depth, const T* bias,
                                          T* const (&cell)[kSide][kSide]) {
  for_lanes<T>(depth, [&](int64_t k, auto kind) {
    using V = decltype(kind);
    const V added = bias ? load<V>(bias + k) : V{};
    from_points<T>(
        matrix, [&](int point) { return load<V>(from[point] + at + k); },
        [&](int y, int x, V value) { store(cell[y][x] + k, value + added); });
  });
}

}  // namespace

template <Isa, typename T>
void cpu_convolve(const Shape& s, const T* input, Taps<T> taps, const T* bias, T* output) {
  const Planes<T> filters(packed_size<T>(s.channels, s.filters));
  if (s.filters % kPanelWidth<T>) filters.clear();
  parallel_for(s.channels, 16,
               [&](int64_t begin, int64_t end) { evaluate_filters(s, taps, begin, end, filters); });
  const Buffer<T> zeros(s.channels);
  __builtin_memset(zeros, 0, s.channels * sizeof(T));

  parallel_for(count_tiles(s), kBlockRows, [&](int64_t begin, int64_t end) {
    const int64_t even = ceil_div(end - begin, ceil_div(end - begin, kBlockTiles));
    const int64_t block = ceil_div(even, kBlockRows) * kBlockRows;
    const Planes<T> inputs(block * s.channels), products(block * s.filters);
    const Buffer<T> unwanted(s.filters);
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = lesser(block, end - first);
      for (int64_t i = 0; i < count; ++i) {
        evaluate(kOfInput, Tile<kIn, const T>(s, first + i, input, s.channels, zeros), s.channels,
                 inputs, [&](int64_t c) { return i * s.channels + c; });
      }
      for (int point = 0; point < kPoints; ++point) {
        multiply<T>({inputs[point], s.channels, 1}, filters[point], count, s.channels, s.filters,
                    products[point], s.filters, false);
      }
      for (int64_t i = 0; i < count; ++i) {
        const Tile<kOut, T> tile(s, first + i, output, s.filters, unwanted);
        interpolate(kOfOutput, products, i * s.filters, s.filters, bias, tile.cell);
      }
    }
  });
}

template <Isa, typename T>
void cpu_weight_gradient(const Shape& s, const T* input, const T* grad, T* grad_weight) {
  const int64_t tiles = count_tiles(s), block = ceil_div(tiles, ceil_div(tiles, kSummedTiles));
  const int64_t grad_stride = s.filters + kSkew;
  const Planes<T> inputs(packed_size<T>(block, s.channels)), grads(block * grad_stride);
  const Planes<T> sums(s.filters * s.channels);
  if (s.channels % kPanelWidth<T>) inputs.clear();
  const Buffer<T> zeros(greater(s.channels, s.filters));
  __builtin_memset(zeros, 0, greater(s.channels, s.filters) * sizeof(T));

  for (int64_t first = 0; first < tiles; first += block) {
    const int64_t count = lesser(block, tiles - first);
    parallel_for(count, 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        evaluate(kOfInput, Tile<kIn, const T>(s, first + i, input, s.channels, zeros), s.channels,
                 inputs, [&](int64_t c) { return packed_index<T>(count, i, c); });
        evaluate(kOfOutput, Tile<kOut, const T>(s, first + i, grad, s.filters, zeros), s.filters,
                 grads, [&](int64_t k) { return i * grad_stride + k; });
      }
    });
    parallel_for(kPoints, 1, [&](int64_t begin, int64_t end) {
      for (int64_t point = begin; point < end; ++point) {
        multiply<T>({grads[point], 1, grad_stride}, inputs[point], s.filters, count, s.channels,
                    sums[point], s.channels, first > 0);
      }
    });
  }
  parallel_for(s.filters, 16, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      T* taps[3][3];
      for (int i = 0; i < 9; ++i) taps[i / 3][i % 3] = grad_weight + (k * 9 + i) * s.channels;
      interpolate<3, T>(kOfFilter, sums, k * s.channels, s.channels, nullptr, taps);
    }
  });
}

template void cpu_convolve<kIsa>(const Shape&, const float*, Taps<float>, const float*, float*);
template void cpu_convolve<kIsa>(const Shape&, const double*, Taps<double>, const double*, double*);
template void cpu_weight_gradient<kIsa>(const Shape&, const float*, const float*, float*);
template void cpu_weight_gradient<kIsa>(const Shape&, const double*, const double*, double*);

}  // namespace mmext::winograd
