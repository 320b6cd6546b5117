// Samples are multiplied tile by tile while they are in cache; no whole im2col matrix is made.
//
// Threads split the work so that each result has one owner, who sums it in a fixed order. Results
// therefore do not depend on the thread count.
#include "common/gemm.h"
#include "deform_conv/sampling.h"

namespace mmext::deform {
namespace {

constexpr int64_t kTilePixels = 96;
// Pixels are split among threads in units of whole register blocks, channels in whole cache lines.
constexpr int64_t kPixelUnit = 12;
constexpr int64_t kChannelUnit = 16;
// The backward pass takes as many pixels at once as keep its column gradients to this size.
constexpr int64_t kChunkBytes = 4 << 20;
// A tile for the weight's gradient: this many pixels of at most this many channels.
constexpr int64_t kWeightTilePixels = 128;
constexpr int64_t kWeightTileChannels = 64;

// Rows a multiple of 4 KiB apart would compete for one cache set.
int64_t padded(int64_t row) { return ceil_div(row, kChannelUnit) * kChannelUnit + kChannelUnit; }

// Calls body(begin, end) with each thread's share of the pixels.
template <typename Body>
void for_pixel_shares(int64_t pixels, const Body& body) {
  parallel_for(ceil_div(pixels, kPixelUnit), 1, [&](int64_t begin, int64_t end) {
    body(begin * kPixelUnit, lesser(end * kPixelUnit, pixels));
  });
}

// A matrix per tap and group, each packed for multiply().
template <typename T>
class PackedWeights {
 public:
  // They map channels to filters, or filters to channels if `transposed`.
  PackedWeights(const Layout& l, const T* weight, bool transposed)
      : groups_(l.groups),
        size_(transposed ? packed_size<T>(l.group_filters, l.group_channels)
                         : packed_size<T>(l.group_channels, l.group_filters)),
        data_(l.taps * l.groups * size_) {
    const int64_t filter = l.group_channels * l.taps;
    const int64_t depth = transposed ? l.group_filters : l.group_channels;
    const int64_t width = transposed ? l.group_channels : l.group_filters;
    const int64_t down = transposed ? filter : l.taps, across = transposed ? l.taps : filter;
    const int64_t panels = ceil_div(width, kPanelWidth<T>);
    // Taps lie side by side in `weight`, so a panel is packed for all of them while it is cached.
    parallel_for(l.groups * panels, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t group = i / panels, column = i % panels * kPanelWidth<T>;
        const T* const from = weight + group * l.group_filters * filter + column * across;
        for (int64_t tap = 0; tap < l.taps; ++tap) {
          pack<T>({from + tap, down, across}, depth,
                  lesser<int64_t>(kPanelWidth<T>, width - column), of(tap, group) + column * depth);
        }
      }
    });
  }

  T* of(int64_t tap, int64_t group) const { return data_ + (tap * groups_ + group) * size_; }

 private:
  int64_t groups_, size_;
  Buffer<T> data_;
};

template <typename T>
void forward_pixels(const Layout& l, const Slab<T>& slab, const Sampler<T>& sampler,
                    const PackedWeights<T>& weights, const T* bias, int64_t begin, int64_t end) {
  const int64_t stride = padded(l.channels);
  const Buffer<T> tile(kTilePixels * stride);
  Point<T> points[kTilePixels];
  for (int64_t first = begin; first < end; first += kTilePixels) {
    const int64_t rows = lesser(kTilePixels, end - first);
    T* const output = slab.output + first * l.filters;
    for (int64_t i = 0; bias && i < rows; ++i) {
      __builtin_memcpy(output + i * l.filters, bias, l.filters * sizeof(T));
    }
    for (int64_t tap = 0; tap < l.taps; ++tap) {
      for (int64_t d = 0; d < l.deform_groups; ++d) {
        const int64_t channel = d * l.deform_channels;
        locate_points(l, slab, d, tap, first, rows, points);
        sampler.gather(slab.input, points, rows, channel, l.deform_channels, tile + channel,
                       stride);
      }
      for (int64_t g = 0; g < l.groups; ++g) {
        multiply<T>({tile + g * l.group_channels, stride, 1}, weights.of(tap, g), rows,
                    l.group_channels, l.group_filters, output + g * l.group_filters, l.filters,
                    bias || tap > 0);
      }
    }
  }
}

// The backward pass over one chunk of output pixels after another.
template <typename T>
class Backward {
 public:
  Backward(const Layout& l, bool wants_columns, bool wants_weight)
      : l_(l),
        sampler_(l),
        stride_(padded(l.channels)),
        chunk_(kWeightTilePixels *
               clamp<int64_t>(kChunkBytes / (l.taps * stride_ * sizeof(T) * kWeightTilePixels), 1,
                              16)),
        block_size_(packed_size<T>(kWeightTilePixels, l.group_filters)),
        points_(l.deform_groups * l.taps * chunk_),
        columns_(wants_columns ? l.taps * chunk_ * stride_ : 0),
        blocks_(wants_weight ? chunk_ / kWeightTilePixels * l.groups * block_size_ : 0) {}

  // `sums` gathers the weight's gradient as [taps, channels, filters / groups]. It and `weights`
  // are null when nothing that needs them is wanted.
  void run(const Slab<T>& slab, const PackedWeights<T>* weights, T* sums) const {
    const int64_t pixels = slab.images * l_.pixels;
    if (slab.grad_input) {
      const int64_t row = l_.width * l_.channels;
      parallel_for(slab.images * l_.height, 32768 / (row + 1), [&](int64_t begin, int64_t end) {
        __builtin_memset(slab.grad_input + begin * row, 0, (end - begin) * row * sizeof(T));
      });
    }
    for (int64_t first = 0; first < pixels; first += chunk_) {
      const int64_t count = lesser(chunk_, pixels - first);
      for_pixel_shares(count, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i += kTilePixels) {
          pixel_tile(slab, weights, first, i, lesser(kTilePixels, end - i));
        }
      });
      if (slab.grad_input) add_to_input(slab, count);
      if (sums) add_to_weight(slab, first, count, sums);
    }
  }

 private:
  Point<T>* points(int64_t deform_group, int64_t tap) const {
    return points_ + (deform_group * l_.taps + tap) * chunk_;
  }
  T* columns(int64_t tap) const { return columns_ + tap * chunk_ * stride_; }

  // Rows [row, row + rows) of the chunk at `first`: their points, the gradients of their samples,
  // and from those the gradients of their offsets and masks.
  void pixel_tile(const Slab<T>& slab, const PackedWeights<T>* weights, int64_t first, int64_t row,
                  int64_t rows) const {
    const T* const grad = slab.grad_output + (first + row) * l_.filters;
    for (int64_t tap = 0; tap < l_.taps; ++tap) {
      for (int64_t d = 0; d < l_.deform_groups; ++d) {
        locate_points(l_, slab, d, tap, first + row, rows, points(d, tap) + row);
      }
      if (!weights) continue;
      for (int64_t g = 0; g < l_.groups; ++g) {
        multiply<T>({grad + g * l_.group_filters, l_.filters, 1}, weights->of(tap, g), rows,
                    l_.group_filters, l_.group_channels,
                    columns(tap) + row * stride_ + g * l_.group_channels, stride_, false);
      }
      if (!slab.grad_offset && !slab.grad_mask) continue;
      for (int64_t d = 0; d < l_.deform_groups; ++d) {
        const int64_t channel = d * l_.deform_channels;
        for (int64_t i = row; i < row + rows; ++i) {
          const Point<T>& point = points(d, tap)[i];
          const auto result = sampler_.differentiate(slab.input, point, channel, l_.deform_channels,
                                                     columns(tap) + i * stride_ + channel);
          store_gradient(l_, slab, d, tap, point.image, first + i - point.image * l_.pixels,
                         result);
        }
      }
    }
  }

  // Splits the channels among threads so that no two threads add to one number. There are `repeats`
  // passes over them, and body(pass, channel, count) gets at most `longest` channels of one
  // `segment`. Cuts fall on whole units, so a channel is in a vector or in a tail whatever the
  // thread count.
  template <typename Body>
  void for_channel_shares(int64_t repeats, int64_t segment, int64_t longest,
                          const Body& body) const {
    const int64_t units = ceil_div(segment, kChannelUnit), segments = l_.channels / segment;
    parallel_for(repeats * segments * units, 1, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t unit = begin % units, which = begin / units;
        const int64_t taken =
            lesser(lesser(units - unit, end - begin), ceil_div(longest, kChannelUnit));
        body(which / segments, which % segments * segment + unit * kChannelUnit,
             lesser(taken * kChannelUnit, segment - unit * kChannelUnit));
        begin += taken;
      }
    });
  }

  void add_to_input(const Slab<T>& slab, int64_t count) const {
    // The taps of a few neighbouring pixels share cells, which then stay in the first-level cache.
    constexpr int64_t kRows = 16;
    const int64_t segment = l_.deform_channels;
    for_channel_shares(1, segment, segment, [&](int64_t, int64_t channel, int64_t channels) {
      for (int64_t row = 0; row < count; row += kRows) {
        for (int64_t tap = 0; tap < l_.taps; ++tap) {
          sampler_.scatter(slab.grad_input, points(channel / segment, tap) + row,
                           lesser(kRows, count - row), channel, channels,
                           columns(tap) + row * stride_ + channel, stride_);
        }
      }
    });
  }

  void add_to_weight(const Slab<T>& slab, int64_t first, int64_t count, T* sums) const {
    const int64_t blocks = ceil_div(count, kWeightTilePixels);
    const auto rows_of = [&](int64_t block) {
      return lesser(kWeightTilePixels, count - block * kWeightTilePixels);
    };
    parallel_for(blocks * l_.groups, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t block = i / l_.groups, pixel = first + block * kWeightTilePixels;
        const T* const grad =
            slab.grad_output + pixel * l_.filters + i % l_.groups * l_.group_filters;
        pack<T>({grad, l_.filters, 1}, rows_of(block), l_.group_filters, blocks_ + i * block_size_);
      }
    });

    // The longest run of channels that always lies in one group of each kind.
    int64_t segment = l_.group_channels;
    for (int64_t other = l_.deform_channels; other != 0;) {
      const int64_t rest = segment % other;
      segment = other, other = rest;
    }
    const auto add = [&](int64_t tap, int64_t channel, int64_t channels) {
      constexpr int64_t kStride = kWeightTileChannels + kChannelUnit;
      alignas(64) T tile[kWeightTilePixels * kStride];
      const Point<T>* const tap_points = points(channel / l_.deform_channels, tap);
      for (int64_t block = 0; block < blocks; ++block) {
        sampler_.gather(slab.input, tap_points + block * kWeightTilePixels, rows_of(block), channel,
                        channels, tile, kStride);
        multiply<T>({tile, 1, kStride},
                    blocks_ + (block * l_.groups + channel / l_.group_channels) * block_size_,
                    channels, rows_of(block), l_.group_filters,
                    sums + (tap * l_.channels + channel) * l_.group_filters, l_.group_filters,
                    true);
      }
    };
    for_channel_shares(l_.taps, segment, kWeightTileChannels, add);
  }

  const Layout l_;
  const Sampler<T> sampler_;
  const int64_t stride_, chunk_, block_size_;
  const Buffer<Point<T>> points_;  // [deform_groups, taps, chunk]
  const Buffer<T> columns_;        // [taps, chunk, stride]: the gradient of each sample
  const Buffer<T> blocks_;         // the chunk's output gradient, packed per block and group
};

// In double, since one running sum takes every pixel of the batch.
template <typename T>
void add_to_bias(const Layout& l, const Slab<T>& slab, double* __restrict sums) {
  const T* grad = slab.grad_output;
  for (int64_t pixel = 0; pixel < slab.images * l.pixels; ++pixel, grad += l.filters) {
    for (int64_t filter = 0; filter < l.filters; ++filter) sums[filter] += grad[filter];
  }
}

}  // namespace

template <Isa, typename T>
void cpu_forward(const Layout& l, const Slab<T>& slab, const T* weight, const T* bias) {
  const Sampler<T> sampler(l);
  const PackedWeights<T> weights(l, weight, /*transposed=*/false);
  for_pixel_shares(slab.images * l.pixels, [&](int64_t begin, int64_t end) {
    forward_pixels(l, slab, sampler, weights, bias, begin, end);
  });
}

template <Isa, typename T>
void cpu_backward(const Layout& l, const Slab<T>& slab, const T* weight, T* weight_sums,
                  double* bias_sums) {
  if (weight) {
    const PackedWeights<T> weights(l, weight, /*transposed=*/true);
    Backward<T>(l, true, weight_sums != nullptr).run(slab, &weights, weight_sums);
  } else if (weight_sums) {
    Backward<T>(l, false, true).run(slab, nullptr, weight_sums);
  }
  if (bias_sums) add_to_bias(l, slab, bias_sums);
}

template <Isa, typename T>
void cpu_unpack_weight_gradient(const Layout& l, const T* sums, T* grad_weight) {
  parallel_for(l.channels, 16, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      const int64_t group = channel / l.group_channels, within = channel % l.group_channels;
      for (int64_t f = 0; f < l.group_filters; ++f) {
        T* const to =
            grad_weight + ((group * l.group_filters + f) * l.group_channels + within) * l.taps;
        for (int64_t tap = 0; tap < l.taps; ++tap) {
          to[tap] = sums[(tap * l.channels + channel) * l.group_filters + f];
        }
      }
    }
  });
}

#define MMEXT_INSTANTIATE_DEFORM(T)                                                       \
  template void cpu_forward<kIsa>(const Layout&, const Slab<T>&, const T*, const T*);     \
  template void cpu_backward<kIsa>(const Layout&, const Slab<T>&, const T*, T*, double*); \
  template void cpu_unpack_weight_gradient<kIsa>(const Layout&, const T*, T*);
MMEXT_INSTANTIATE_DEFORM(float)
MMEXT_INSTANTIATE_DEFORM(double)

}  // namespace mmext::deform
