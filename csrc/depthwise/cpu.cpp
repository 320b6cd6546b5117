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

// Folds a line of the map into a run of windows, of which the first starts at column `left`.
// read(column) gives the map's values, and of_tap(x) the function that folds one in.
// If the window is known at compile time, each value is read once for all the windows that hold it.
template <int kSide, int kStride, typename V, typename Read, typename OfTap>
MMEXT_INLINE void fold_line(const Window& w, int64_t left, V (&folded)[kRun], const Read& read,
                            const OfTap& of_tap) {
  const auto on_map = [&](int64_t column) { return uint64_t(column) < uint64_t(w.width); };
  if constexpr (kSide == 0) {
    for (int64_t x = 0; x < w.side; ++x) {
      const auto fold = of_tap(x);
#pragma GCC unroll 8
      for (int i = 0; i < kRun; ++i) {
        const int64_t column = left + x + i * w.stride;
        if (on_map(column)) folded[i] = fold(folded[i], read(column));
      }
    }
  } else {
    decltype(of_tap(0)) folds[kSide];
#pragma GCC unroll 8
    for (int x = 0; x < kSide; ++x) folds[x] = of_tap(x);
#pragma GCC unroll 32
    for (int at = 0; at < (kRun - 1) * kStride + kSide; ++at) {
      if (__builtin_expect(!on_map(left + at), 0)) continue;
      const V value = read(left + at);
#pragma GCC unroll 8
      for (int i = 0; i < kRun; ++i) {
        const int x = at - i * kStride;
        if (x >= 0 && x < kSide) folded[i] = folds[x](folded[i], value);
      }
    }
  }
}

// Folds each window from `start` on. of_tap(tap, channel) gives the function that folds in a tap's
// value, and of_channels(channel, lanes) the one that writes a result. A kSide of 0 takes any call.
template <int kSide, int kStride, typename T, typename OfTap, typename OfChannels>
void slide(const Window& window, const T* input, T start, const OfTap& of_tap,
           const OfChannels& of_channels) {
  parallel_for(window.images * window.out_height, 4, [&](int64_t begin, int64_t end) {
    const Window w = window;  // A copy stays in registers, whatever is written.
    for (int64_t row = begin; row < end; ++row) {
      const int64_t top = row % w.out_height * w.stride - w.padding;
      const Span lines = taps_inside(top, w.side, w.height);
      const int64_t corner = (row / w.out_height * w.height + top) * w.width * w.channels;
      for (int64_t x = 0; x < w.out_width; x += kRun) {
        for_vectors<T>(w.channels, [&](int64_t c, Lanes<T> lanes) {
          if constexpr (kSide != 0) {  // The last vector overlaps its neighbour, and so is whole.
            c = lesser<int64_t>(c, w.channels - kLanes<T>);
            lanes = {kLanes<T>};
          }
          Vec<T> folded[kRun];
#pragma GCC unroll 8
          for (int i = 0; i < kRun; ++i) folded[i] = splat(start);
          for (int64_t y = lines.first; y < lines.first + lines.count; ++y) {
            const T* line = input + (corner + y * w.width * w.channels + c);
            fold_line<kSide, kStride>(
                w, x * w.stride - w.padding, folded,
                [&](int64_t column) { return lanes.read(line + column * w.channels); },
                [&](int64_t tap) { return of_tap(y * w.side + tap, c); });
          }
          // The CPU does not foresee reads in this order, so ask for the next row's new lines.
          for (int64_t y = w.side; y < w.side + kStride; ++y) {
            const T* ahead = input + (corner + (y * w.width + x * kStride) * w.channels + c);
#pragma GCC unroll 16
            for (int i = 0; i < kRun * kStride; ++i)
              __builtin_prefetch(ahead + i * w.channels, 0, 2);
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

// Slides by the code for this window, if there is such code for the call, and says whether it did.
template <int kSide, int kStride, typename T, typename... Rest>
bool slide_if(const Window& w, const T* input, const Rest&... rest) {
  if constexpr (sizeof(T) == 4 && kIsa != Isa::kBaseline) {
    if (w.side != kSide || w.stride != kStride || w.channels < kLanes<T>) return false;
    slide<kSide, kStride, T>(w, input, rest...);
    return true;
  }
  return false;
}

template <typename T>
struct AddProduct {
  Vec<T> factor;
  Vec<T> operator()(Vec<T> sum, Vec<T> x) const { return sum + factor * x; }
};

// A NaN wins, as in torch.
template <typename T>
struct KeepGreater {
  Vec<T> operator()(Vec<T> most, Vec<T> x) const { return x != x ? x : greater(x, most); }
};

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
  const auto of_tap = [first = static_cast<T*>(taps), padded](int64_t tap, int64_t c) {
    return AddProduct<T>{load<Vec<T>>(first + tap * padded + c)};
  };
  const auto of_channels = [&](int64_t c, Lanes<T> lanes) {
    const Finish<T> finish(epilogue, c, lanes);
    return [finish, output, next_run = kRun * w.channels](Vec<T> sum, int64_t at) {
      finish(sum, output, at);
      __builtin_prefetch(output + at + next_run, 1);
    };
  };
  const T zero = 0;
  if (slide_if<3, 1>(w, input, zero, of_tap, of_channels)) return;
  if (slide_if<3, 2>(w, input, zero, of_tap, of_channels)) return;
  if (slide_if<5, 1>(w, input, zero, of_tap, of_channels)) return;
  if (slide_if<7, 1>(w, input, zero, of_tap, of_channels)) return;
  slide<0, 0>(w, input, zero, of_tap, of_channels);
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

template <typename T>
void max_pool(const Window& w, const T* input, T* output) {
  const auto of_tap = [](int64_t, int64_t) { return KeepGreater<T>{}; };
  const auto of_channels = [output](int64_t, Lanes<T> lanes) {
    return [lanes, output](Vec<T> most, int64_t at) { lanes.write(output + at, most); };
  };
  const T least = -T(__builtin_inf());
  if (slide_if<3, 2>(w, input, least, of_tap, of_channels)) return;
  slide<0, 0>(w, input, least, of_tap, of_channels);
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
