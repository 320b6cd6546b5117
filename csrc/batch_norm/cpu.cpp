#include "batch_norm/kernel.h"
#include "common/channels.h"

namespace mmext::batch_norm {
namespace {

// Pixels that are summed in the map's own type, and that stay in the first-level cache meanwhile.
constexpr int64_t kStrip = 16;
// Strips whose sums one thread adds, in double. The two set the order of the sums.
constexpr int64_t kBand = 32;

// Calls body(strip, channel, lanes) for the strips of a range.
template <typename T, typename Body>
MMEXT_INLINE void for_strips(const Shape& s, int64_t begin, int64_t end, const Body& body) {
  for (int64_t i = begin; i < end; ++i) {
    const Span strip = part_of(s.pixels, kStrip, i);
    for_vectors<T>(s.channels, [&](int64_t c, Lanes<T> lanes) { body(strip, c, lanes); });
  }
}

// Calls body(at) with the index of a channel in each pixel of a strip, and fetches the next strip
// of these maps, of which any may be null.
template <typename Body, typename... T>
MMEXT_INLINE void for_pixels(const Shape& s, Span strip, int64_t c, const Body& body,
                             const T*... maps) {
  for (int64_t i = 0; i < strip.count; ++i) {
    const int64_t at = (strip.first + i) * s.channels + c;
    ((maps ? __builtin_prefetch(maps + at + kStrip * s.channels, 0, 2) : void()), ...);
    body(at);
  }
}

template <typename T, typename Body>
void for_all_strips(const Shape& s, const Body& body) {
  parallel_for(ceil_div(s.pixels, kStrip), kBand,
               [&](int64_t begin, int64_t end) { for_strips<T>(s, begin, end, body); });
}

// Two sums for each channel, over what of_strip(strip, channel, lanes, first, second) adds up.
template <typename T>
class Sums {
  using Wide = Vec<double, kLanes<T>>;

 public:
  template <typename OfStrip>
  Sums(const Shape& s, const OfStrip& of_strip)
      : padded_(ceil_div(s.channels, kLanes<T>) * kLanes<T>),
        bands_(ceil_div(s.pixels, kStrip * kBand)),
        sums_(bands_ * 2 * padded_) {
    parallel_for(bands_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t band = begin; band < end; ++band) {
        double* const sums = sums_ + band * 2 * padded_;
        __builtin_memset(sums, 0, 2 * padded_ * sizeof(double));
        const Span strips = part_of(ceil_div(s.pixels, kStrip), kBand, band);
        for_strips<T>(s, strips.first, strips.first + strips.count,
                      [&](Span strip, int64_t c, Lanes<T> lanes) {
                        Wide first, second;
                        of_strip(strip, c, lanes, first, second);
                        store(sums + c, load<Wide>(sums + c) + first);
                        store(sums + padded_ + c, load<Wide>(sums + padded_ + c) + second);
                      });
      }
    });
    for (int64_t band = 1; band < bands_; ++band) {
      for (int64_t i = 0; i < 2 * padded_; ++i) sums_[i] += sums_[band * 2 * padded_ + i];
    }
  }
  double first(int64_t c) const { return sums_[c]; }
  double second(int64_t c) const { return sums_[padded_ + c]; }

 private:
  int64_t padded_, bands_;
  Buffer<double> sums_;
};

template <typename T>
MMEXT_INLINE Vec<double, kLanes<T>> widen(Vec<T> x) {
  return __builtin_convertvector(x, Vec<double, kLanes<T>>);
}

template <typename T>
double inverse_deviation(const Shape& s, const Norm& norm, const T* statistics, int64_t c) {
  return 1 / __builtin_sqrt(statistics[s.channels + c] + norm.eps);
}

template <typename T>
void find_scales(const Shape& s, const Norm& norm, const T* statistics, T* scales) {
  for (int64_t c = 0; c < s.channels; ++c) {
    scales[c] = static_cast<const T*>(norm.weight)[c] * inverse_deviation(s, norm, statistics, c);
  }
}

template <typename T>
void forward(const Shape& s, const Norm& norm, const T* input, const T* residual, T* output,
             T* statistics) {
  // A strip is summed about its first pixel, and then moved to the map's first in double. So a
  // mean far from zero costs the variance no digits.
  const Sums<T> sums(s, [&](Span strip, int64_t c, Lanes<T> lanes, auto& first, auto& second) {
    const Vec<T> origin = lanes.read(input + strip.first * s.channels + c);
    Vec<T> sum = {}, squares = {};
    const auto add = [&](int64_t at) {
      const Vec<T> x = lanes.read(input + at) - origin;
      sum += x, squares += x * x;
    };
    for_pixels(s, strip, c, add, input);
    const auto move = widen<T>(origin) - widen<T>(lanes.read(input + c));
    first = widen<T>(sum) + move * double(strip.count);
    second = widen<T>(squares) + move * (widen<T>(sum) + first);
  });
  for (int64_t c = 0; c < s.channels; ++c) {
    const double offset = sums.first(c) / s.pixels;
    statistics[c] = input[c] + offset;
    statistics[s.channels + c] = greater(0.0, sums.second(c) / s.pixels - offset * offset);
  }
  const Buffer<T> scales(s.channels);
  find_scales<T>(s, norm, statistics, scales);
  const Epilogue epilogue = {scales, norm.bias, residual, norm.activation};
  for_all_strips<T>(s, [&](Span strip, int64_t c, Lanes<T> lanes) {
    const Finish<T> finish(epilogue, c, lanes);
    const Vec<T> mean = lanes.read(statistics + c);
    const auto write = [&](int64_t at) { finish(lanes.read(input + at) - mean, output, at); };
    for_pixels(s, strip, c, write, input, residual, output);
  });
}

// As in torch, an output of NaN passes its gradient on.
template <typename V>
MMEXT_INLINE V before_relu(V grad, V output) {
  return output <= 0 ? V{} : grad;
}

template <typename T>
void backward(const Shape& s, const Norm& norm, const T* grad, const T* input, const T* output,
              const T* statistics, T* grad_sum, T* grad_input, T* grad_affine) {
  const Buffer<T> scales(s.channels), offsets(s.channels), slopes(s.channels);
  find_scales<T>(s, norm, statistics, scales);
  const Activation activation = norm.activation;
  const Sums<T> sums(s, [&](Span strip, int64_t c, Lanes<T> lanes, auto& first, auto& second) {
    const Vec<T> mean = lanes.read(statistics + c), scale = lanes.read(scales + c);
    const Vec<T> bias = lanes.read_or(norm.bias, c, 0);
    Vec<T> sum = {}, moment = {};
    const auto add = [&](int64_t at) {
      const Vec<T> centred = lanes.read(input + at) - mean;
      Vec<T> g = lanes.read(grad + at);
      if (activation == Activation::kRelu) g = before_relu(g, lanes.read(output + at));
      if (activation == Activation::kSilu) {
        const Vec<T> x = centred * scale + bias, gate = sigmoid<T>(x);
        g *= gate * (1 + x * (1 - gate));
      }
      lanes.write(grad_sum + at, g);
      sum += g, moment += g * centred;
    };
    for_pixels(s, strip, c, add, grad, input, output, grad_sum);
    first = widen<T>(sum), second = widen<T>(moment);
  });
  for (int64_t c = 0; c < s.channels; ++c) {
    const double inverse = inverse_deviation(s, norm, statistics, c);
    grad_affine[c] = sums.first(c);
    grad_affine[s.channels + c] = sums.second(c) * inverse;
    offsets[c] = sums.first(c) / s.pixels;
    slopes[c] = sums.second(c) * inverse * inverse / s.pixels;
  }
  for_all_strips<T>(s, [&](Span strip, int64_t c, Lanes<T> lanes) {
    const Vec<T> mean = lanes.read(statistics + c), scale = lanes.read(scales + c);
    const Vec<T> offset = lanes.read(offsets + c), slope = lanes.read(slopes + c);
    const auto write = [&](int64_t at) {
      const Vec<T> centred = lanes.read(input + at) - mean;
      lanes.write(grad_input + at, (lanes.read(grad_sum + at) - offset - centred * slope) * scale);
    };
    for_pixels(s, strip, c, write, input, grad_sum, grad_input);
  });
}

template <typename T>
void relu_backward(const Shape& s, const T* grad, const T* output, T* grad_sum, T* grad_bias) {
  const Sums<T> sums(s, [&](Span strip, int64_t c, Lanes<T> lanes, auto& first, auto& second) {
    Vec<T> sum = {};
    const auto add = [&](int64_t at) {
      Vec<T> g = lanes.read(grad + at);
      if (output) lanes.write(grad_sum + at, g = before_relu(g, lanes.read(output + at)));
      sum += g;
    };
    for_pixels(s, strip, c, add, grad, output, grad_sum);
    first = widen<T>(sum), second = widen<T>(Vec<T>{});
  });
  for (int64_t c = 0; c < s.channels; ++c) grad_bias[c] = sums.first(c);
}

}  // namespace

template <Isa, typename T>
Kernels<T> cpu_kernels() {
  return {forward<T>, backward<T>, relu_backward<T>};
}

template Kernels<float> cpu_kernels<kIsa>();
template Kernels<double> cpu_kernels<kIsa>();

}  // namespace mmext::batch_norm
