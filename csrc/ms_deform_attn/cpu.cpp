// A thread takes one head of an image at a time, and vectors run along that head's channels. No
// sample's value is ever stored.
#include "common/vec.h"
#include "ms_deform_attn/kernel.h"

namespace mmext::attention {
namespace {

constexpr int64_t kProductsPerThread = 1 << 15;
constexpr int64_t kQueriesAhead = 4;

// The keys of one head of an image.
template <typename T>
struct Keys {
  T* first;
  int64_t stride;
};

// In place, a head's keys lie far apart and crowd into a few of the cache's sets. A dense copy pays
// for itself where each key is read many times, as in an encoder.
template <typename T>
bool worth_packing(const Inputs<T>& in) {
  return in.queries * in.levels.count * in.points > 2 * in.keys;
}

template <typename T>
void copy_keys(const Inputs<T>& in, Keys<const T> from, Keys<T> to) {
  for (int64_t key = 0; key < in.keys; ++key) {
    for_lanes<T>(in.channels, [&](int64_t c, auto zero) {
      store(to.first + key * to.stride + c,
            load<decltype(zero)>(from.first + key * from.stride + c));
    });
  }
}

// `room` takes the dense copy, if there is to be one.
template <typename T>
Keys<const T> values_of(const Inputs<T>& in, int64_t map, T* room) {
  const Keys<const T> keys = {in.value + first_key(in, map), in.key_stride};
  if (!worth_packing(in)) return keys;
  copy_keys<T>(in, keys, {room, in.channels});
  return {room, in.channels};
}

// A head's rows lie too far apart for the processor to foresee them.
template <typename T>
MMEXT_INLINE void prefetch(const T* rows, int64_t row, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(rows + row * size + i);
}

// Keys that are read in place are seldom in the cache, and can arrive while the next are located.
template <typename T>
MMEXT_INLINE void prefetch_corners(const Inputs<T>& in, Keys<const T> values,
                                   const Sample<T>& sample) {
  if (values.stride == in.channels) return;
  for (const int64_t key : sample.keys) {
    prefetch(values.first + greater<int64_t>(key, 0) * values.stride, 0, in.channels);
  }
}

// A corner's part in a row's output.
template <typename T>
struct Term {
  const T* value;
  T weight;
};

// Writes kCount times V's channels, from `channel` on. Each column of corners has sums of its own,
// so that fewer additions wait for one another.
template <typename V, int kCount, typename T>
MMEXT_INLINE void sum_terms(const Term<T>* terms, int64_t count, int64_t channel, T* output) {
  constexpr int kStep = sizeof(V) / sizeof(T);
  V sums[2][kCount] = {};
  for (int64_t i = 0; i < count; i += 2) {
    for (int column = 0; column < 2; ++column) {
      const Term<T>& term = terms[i + column];
      for (int k = 0; k < kCount; ++k) {
        sums[column][k] += term.weight * load<V>(term.value + channel + k * kStep);
      }
    }
  }
  for (int k = 0; k < kCount; ++k) store(output + channel + k * kStep, sums[0][k] + sums[1][k]);
}

template <typename T>
void attend(const Forward<T> p, int64_t map, Keys<const T> values, int64_t begin, int64_t end) {
  const Inputs<T>& in = p.in;
  const int64_t samples = in.levels.count * in.points, count = 4 * samples;
  const Buffer<Term<T>> terms(count);
  const Buffer<T> zeros(in.channels);
  for (int64_t c = 0; c < in.channels; ++c) zeros[c] = 0;

  for (int64_t query = begin; query < end; ++query) {
    const int64_t row = row_of(in, map, query);
    const int64_t ahead = lesser(row + kQueriesAhead * in.heads, in.rows - 1);
    prefetch(in.locations, ahead, 2 * samples), prefetch(in.weights, ahead, samples);
    prefetch(p.output, ahead, in.channels);
    Term<T>* term = terms;
    for (int64_t l = 0, at = row * samples; l < in.levels.count; ++l) {
      const Level level = level_at(in.levels, l);
      for (int64_t point = 0; point < in.points; ++point, ++at) {
        const Sample<T> sample = locate(level, in.locations + 2 * at);
        prefetch_corners(in, values, sample);
        const T weight = in.weights[at];
        for (int i = 0; i < 4; ++i) {
          *term++ = {sample.keys[i] < 0 ? zeros : values.first + sample.keys[i] * values.stride,
                     corner_weight(sample, i, weight)};
        }
      }
    }
    T* const output = p.output + row * in.channels;
    constexpr int kCount = kIsa == Isa::kAvx512 ? 2 : 4, kBlock = kCount * kLanes<T>;
    int64_t c = 0;
    for (; c + kBlock <= in.channels; c += kBlock) {
      sum_terms<Vec<T>, kCount, T>(terms, count, c, output);
    }
    for_lanes<T>(in.channels - c, [&](int64_t i, auto zero) {
      sum_terms<decltype(zero), 1, T>(terms, count, c + i, output);
    });
  }
}

// By halves: adding one lane after another would take longer than the rest of a sample.
template <typename T, int N = kLanes<T>>
MMEXT_INLINE T fold(Vec<T, N> v) {
  if constexpr (N == 2) {
    return v[0] + v[1];
  } else {
    const T* const lanes = reinterpret_cast<const T*>(&v);
    return fold<T, N / 2>(load<Vec<T, N / 2>>(lanes) + load<Vec<T, N / 2>>(lanes + N / 2));
  }
}

// Each key gets its terms from one thread, in the order of the queries, so the sums do not depend
// on the number of threads.
template <typename T>
void add_gradients(const Backward<T> p, int64_t map, Keys<const T> values, Keys<T> sums) {
  const Inputs<T>& in = p.in;
  const int64_t samples = in.levels.count * in.points;
  // A corner that is off the map reads zeros, and adds to a row that is thrown away.
  const Buffer<T> zeros(in.channels), discarded(in.channels);
  for (int64_t c = 0; c < in.channels; ++c) zeros[c] = discarded[c] = 0;
  const Buffer<Sample<T>> located(samples);

  for (int64_t query = 0; query < in.queries; ++query) {
    const int64_t row = row_of(in, map, query), first = row * samples;
    const int64_t ahead = lesser(row + kQueriesAhead * in.heads, in.rows - 1);
    prefetch(in.locations, ahead, 2 * samples), prefetch(in.weights, ahead, samples);
    prefetch(p.grad_locations, ahead, 2 * samples), prefetch(p.grad_weights, ahead, samples);
    prefetch(p.grad_output, ahead, in.channels);
    for (int64_t l = 0, s = 0; l < in.levels.count; ++l) {
      const Level level = level_at(in.levels, l);
      for (int64_t point = 0; point < in.points; ++point, ++s) {
        located[s] = locate(level, in.locations + 2 * (first + s));
      }
    }
    const T* const grad = p.grad_output + row * in.channels;
    for (int64_t l = 0, at = first; l < in.levels.count; ++l) {
      const Level level = level_at(in.levels, l);
      for (int64_t point = 0; point < in.points; ++point, ++at) {
        const Sample<T>& sample = located[at - first];
        const T* value[4];
        T *sum[4], share[4];
        for (int i = 0; i < 4; ++i) {
          const int64_t key = sample.keys[i];
          value[i] = key < 0 ? zeros : values.first + key * values.stride;
          sum[i] = key < 0 ? discarded : sums.first + key * sums.stride;
          share[i] = corner_weight(sample, i, in.weights[at]);
        }
        Slopes<Vec<T>> dots = {};
        for_lanes<T>(in.channels, [&](int64_t c, auto zero) {
          using V = decltype(zero);
          const V g = load<V>(grad + c);
          V corners[4];
          for (int i = 0; i < 4; ++i) corners[i] = load<V>(value[i] + c);
          const Slopes<V> slopes = slopes_of(sample, corners);
          // A single channel goes to the first lane.
          dots.value += Vec<T>{g * slopes.value};
          dots.across += Vec<T>{g * slopes.across};
          dots.down += Vec<T>{g * slopes.down};
          for (int i = 0; i < 4; ++i) store(sum[i] + c, load<V>(sum[i] + c) + share[i] * g);
        });
        write_gradients<T>(level, {fold<T>(dots.value), fold<T>(dots.across), fold<T>(dots.down)},
                           in.weights[at], p.grad_locations + 2 * at, p.grad_weights + at);
      }
    }
  }
}

template <typename T>
int64_t rows_per_thread(const Inputs<T>& in) {
  return kProductsPerThread / (in.levels.count * in.points * in.channels + 1);
}

}  // namespace

template <Isa, typename T>
void cpu(const Forward<T>& p) {
  const Inputs<T>& in = p.in;
  parallel_for(in.rows, rows_per_thread(in), [&](int64_t begin, int64_t end) {
    const Buffer<T> packed(worth_packing(in) ? in.keys * in.channels : 0);
    for (int64_t map = begin / in.queries; map * in.queries < end; ++map) {
      attend(p, map, values_of<T>(in, map, packed), greater<int64_t>(begin - map * in.queries, 0),
             lesser(end - map * in.queries, in.queries));
    }
  });
}

template <Isa, typename T>
void cpu(const Backward<T>& p) {
  const Inputs<T>& in = p.in;
  const int64_t grain = rows_per_thread(in) / (in.queries + 1);
  parallel_for(in.images * in.heads, grain, [&](int64_t begin, int64_t end) {
    const int64_t size = worth_packing(in) ? in.keys * in.channels : 0;
    const Buffer<T> packed(size), packed_sums(size);
    for (int64_t map = begin; map < end; ++map) {
      const Keys<T> result = {p.grad_value + first_key(in, map), in.key_stride};
      for (int64_t i = 0; i < size; ++i) packed_sums[i] = 0;
      add_gradients(p, map, values_of<T>(in, map, packed),
                    size ? Keys<T>{packed_sums, in.channels} : result);
      if (size) copy_keys<T>(in, {packed_sums, in.channels}, result);
    }
  });
}

template void cpu<kIsa>(const Forward<float>&);
template void cpu<kIsa>(const Forward<double>&);
template void cpu<kIsa>(const Backward<float>&);
template void cpu<kIsa>(const Backward<double>&);

}  // namespace mmext::attention
