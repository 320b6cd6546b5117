// Windows that read each channel apart: depthwise convolutions and max pooling.
#include "common/channels.h"

namespace mmext {
namespace depthwise {
namespace {

// Neighbouring results that stay in registers.
constexpr int kRun = 8;
// Rows of the weight's gradient that are summed at once. It sets the order of the sums.
constexpr int64_t kSummedRows = 8;

// The taps along an axis that fall on the map, for a window that starts at `start`.
MMEXT_INLINE Span taps_inside(int64_t start, int64_t side, int64_t size) {
  const int64_t first = greater<int64_t>(-start, 0);
  return {first, lesser(side, size - start) - first};
}

// Folds each window from `start` on. of_tap(tap, channel) gives the function that folds in a tap's
// value, and of_channels(channel, lanes) the one that writes a result.
template <typename T, typename OfTap, typename OfChannels>
MMEXT_INLINE void slide(const Window& w, const T* input, T start, const OfTap& of_tap,
                        const OfChannels& of_channels) {
  const int64_t step = w.stride * w.channels;
  parallel_for(w.images * w.out_height, 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t top = row % w.out_height * w.stride - w.padding;
      const Span lines = taps_inside(top, w.side, w.height);
      const int64_t corner = (row / w.out_height * w.height + top) * w.width * w.channels;
      for (int64_t x = 0; x < w.out_width; x += kRun) {
        const int64_t left = x * w.stride - w.padding;
        for_vectors<T>(w.channels, [&](int64_t c, Lanes<T> lanes) {
          Vec<T> folded[kRun];
#pragma GCC unroll 8
          for (int i = 0; i < kRun; ++i) folded[i] = splat(start);
          for (int64_t y = lines.first; y < lines.first + lines.count; ++y) {
            for (int64_t column = left; column < left + w.side; ++column) {
              const auto fold = of_tap(y * w.side + column - left, c);
              const int64_t at = corner + (y * w.width + column) * w.channels + c;
              const bool inside = column >= 0 && column + (kRun - 1) * w.stride < w.width;
#pragma GCC unroll 8
              for (int i = 0; i < kRun; ++i) {
                if (inside || uint64_t(column + i * w.stride) < uint64_t(w.width)) {
                  folded[i] = fold(folded[i], lanes.read(input + (at + i * step)));
                }
              }
            }
          }
          Vec<T> results[kRun];  // A copy, so that only constants index `folded`.
#pragma GCC unroll 8
          for (int i = 0; i < kRun; ++i) results[i] = folded[i];
          const auto write = of_channels(c, lanes);
          const int64_t count = lesser<int64_t>(kRun, w.out_width - x);
#pragma GCC unroll 1
          for (int64_t i = 0; i < count; ++i) {
            write(results[i], (row * w.out_width + x + i) * w.channels + c);
          }
        });
      }
    }
  });
}

template <typename T>
void forward(const Window& w, const T* input, const Filters& weight, const Epilogue& epilogue,
             T* output) {
  const int64_t padded = ceil_div(w.channels, kLanes<T>) * kLanes<T>;
  const Buffer<T> taps(w.side * w.side * padded);
  const T* from = static_cast<const T*>(weight.data) + weight.first_tap;
  const T* scale = static_cast<const T*>(weight.channel_scale);
  const WeightStrides& s = weight.strides;
  for (int64_t tap = 0; tap < w.side * w.side; ++tap) {
    const T* first = from + tap / w.side * s.y + tap % w.side * s.x;
    for (int64_t c = 0; c < padded; ++c) {
      taps[tap * padded + c] = c < w.channels ? first[c * s.filter] * (scale ? scale[c] : 1) : 0;
    }
  }
  const auto of_tap = [&](int64_t tap, int64_t c) {
    const auto factor = load<Vec<T>>(taps + tap * padded + c);
    return [factor](Vec<T> sum, Vec<T> x) { return sum + factor * x; };
  };
  slide<T>(w, input, 0, of_tap, [&](int64_t c, Lanes<T> lanes) {
    const Finish<T> finish(epilogue, c, lanes);
    return [finish, output](Vec<T> sum, int64_t at) { finish(sum, output, at); };
  });
}

// Adds one row of results to the sums, which are [tap][channel].
template <typename T>
void add_row(const Window& w, const T* input, const T* grad, int64_t row, T* sums) {
  const int64_t top = row % w.out_height * w.stride - w.padding, step = w.stride * w.channels;
  const Span lines = taps_inside(top, w.side, w.height);
  for (int64_t y = lines.first; y < lines.first + lines.count; ++y) {
    const T* line = input + (row / w.out_height * w.height + top + y) * w.width * w.channels;
    for (int64_t x = 0; x < w.side; ++x) {
      // The results whose tap x is on the map.
      const int64_t first = ceil_div(greater<int64_t>(w.padding - x, 0), w.stride);
      const int64_t reach = greater<int64_t>(w.width + w.padding - x, 0);
      const int64_t count = lesser(w.out_width, ceil_div(reach, w.stride)) - first;
      if (count <= 0) continue;
      const T* values = line + (first * w.stride - w.padding + x) * w.channels;
      const T* grads = grad + (row * w.out_width + first) * w.channels;
      T* sum = sums + (y * w.side + x) * w.channels;
      for_vectors<T>(w.channels, [&](int64_t c, Lanes<T> lanes) {
        const auto term = [&](int64_t i) {
          return lanes.read(values + i * step + c) * lanes.read(grads + i * w.channels + c);
        };
        Vec<T> even = {}, odd = {};
        int64_t i = 0;
        for (; i + 1 < count; i += 2) even += term(i), odd += term(i + 1);
        if (i < count) even += term(i);
        lanes.write(sum + c, lanes.read(sum + c) + (even + odd));
      });
    }
  }
}

template <typename T>
void weight_gradient(const Window& w, const T* input, const T* grad, T* result,
                     const WeightStrides& s) {
  const int64_t rows = w.images * w.out_height, bands = ceil_div(rows, kSummedRows);
  const int64_t size = w.side * w.side * w.channels;
  const Buffer<T> sums(bands * size);
  parallel_for(bands, 1, [&](int64_t begin, int64_t end) {
    __builtin_memset(sums + begin * size, 0, (end - begin) * size * sizeof(T));
    for (int64_t row = begin * kSummedRows; row < lesser(end * kSummedRows, rows); ++row) {
      add_row(w, input, grad, row, sums + row / kSummedRows * size);
    }
  });
  for (int64_t band = 1; band < bands; ++band) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[band * size + i];
  }
  for (int64_t tap = 0; tap < w.side * w.side; ++tap) {
    T* to = result + tap / w.side * s.y + tap % w.side * s.x;
    for (int64_t c = 0; c < w.channels; ++c) to[c * s.filter] = sums[tap * w.channels + c];
  }
}

// A NaN wins, as in torch.
template <typename T>
void max_pool(const Window& w, const T* input, T* output) {
  const auto of_tap = [](int64_t, int64_t) {
    return [](Vec<T> most, Vec<T> x) { return x != x ? x : greater(x, most); };
  };
  slide<T>(w, input, -T(__builtin_inf()), of_tap, [&](int64_t, Lanes<T> lanes) {
    return [lanes, output](Vec<T> most, int64_t at) { lanes.write(output + at, most); };
  });
}

}  // namespace
}  // namespace depthwise

template <Isa, typename T>
Convolution<T> cpu_depthwise() {
  return {depthwise::forward<T>, depthwise::weight_gradient<T>};
}

template <Isa, typename T>
void cpu_max_pool(const Window& window, const T* input, T* output) {
  depthwise::max_pool(window, input, output);
}

template Convolution<float> cpu_depthwise<kIsa>();
template Convolution<double> cpu_depthwise<kIsa>();
template void cpu_max_pool<kIsa>(const Window&, const float*, float*);
template void cpu_max_pool<kIsa>(const Window&, const double*, double*);

}  // namespace mmext
