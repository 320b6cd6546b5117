// Both passes gather, so both write in order. A rotation maps each 3x3 plane onto a whole plane,
// which is then shuffled in registers. Any other permutation is read an element at a time.
#include "active_rotated_filter/kernel.h"
#include "common/vec.h"

namespace mmext::arf {
namespace {

constexpr int kTaps = 9;
constexpr int64_t kElementsPerThread = 16384;

template <typename T>
struct LaneIndex {
  using type = T;
};
template <>
struct LaneIndex<float> {
  using type = uint32_t;
};
template <>
struct LaneIndex<double> {
  using type = uint64_t;
};

// A plane is written as a vector of its first eight taps, and the ninth.
template <typename T>
struct Shuffle {
  using Indices = Vec<typename LaneIndex<T>::type, 8>;
  Indices lanes;       // where each of the eight comes from, if among the source's first eight
  Indices from_ninth;  // all ones in the lane that takes the source's ninth instead
  int32_t plane;       // where the source plane starts in its filter
  int32_t ninth;       // the source of the ninth, from the start of the filter
};

// SSE2 has no shuffle by a variable, and eight doubles need AVX-512.
template <typename T>
constexpr bool kCanShuffle = kIsa != Isa::kBaseline && 8 * sizeof(T) <= kVectorBytes;

// Fills [rotations, planes] shuffles. False if the table does not keep planes together.
template <typename T>
bool plan(const Problem<T>& p, Shuffle<T>* shuffles) {
  if (p.entries % kTaps != 0) return false;
  for (int64_t i = 0; i < p.rotations * p.entries / kTaps; ++i) {
    const int32_t* const sources = p.table + i * kTaps;
    Shuffle<T> shuffle = {{}, {}, sources[0] / kTaps * kTaps, sources[8]};
    for (int tap = 0; tap < kTaps; ++tap) {
      const int32_t source = sources[tap] - shuffle.plane;
      if (source < 0 || source >= kTaps) return false;
      if (tap == 8) break;
      shuffle.lanes[tap] = source % 8;
      shuffle.from_ninth[tap] = source == 8 ? -1 : 0;
    }
    shuffles[i] = shuffle;
  }
  return true;
}

template <typename T>
MMEXT_INLINE Vec<T, 8> first_eight(const T* filter, const Shuffle<T>& shuffle) {
  using Indices = typename Shuffle<T>::Indices;
  using Index = typename LaneIndex<T>::type;
  const Indices eight = load<Indices>(filter + shuffle.plane);
#ifdef __clang__
  Indices moved;
  for (int i = 0; i < 8; ++i) moved[i] = eight[shuffle.lanes[i]];
#else
  const Indices moved = __builtin_shuffle(eight, shuffle.lanes);
#endif
  const Indices ninth = Indices{} + load<Index>(filter + shuffle.plane + 8);
  using Signed = decltype(moved < moved);  // A test of the sign becomes one blend.
  return (Vec<T, 8>)((Signed)shuffle.from_ninth < 0 ? ninth : moved);
}

template <typename T>
void shuffle_forward(const Problem<T> p, const Shuffle<T>* shuffles, int64_t begin, int64_t end) {
  const int64_t planes = p.entries / kTaps, row = p.inputs * p.entries;
  T* to = p.to + begin * row;
  for (int64_t copy = begin; copy < end; ++copy) {
    const T* const first = p.from + copy / p.rotations * row;
    const Shuffle<T>* const turn = shuffles + copy % p.rotations * planes;
    const auto write = [&](const T* filter, const Shuffle<T>& shuffle) {
      store(to, first_eight(filter, shuffle));
      to[8] = filter[shuffle.ninth];
      to += kTaps;
    };
    if (planes == 1) {
      const Shuffle<T> only = *turn;  // In registers for the whole row.
      for (const T* filter = first; filter < first + row; filter += kTaps) write(filter, only);
      continue;
    }
    for (const T* filter = first; filter < first + row; filter += p.entries) {
      for (int64_t plane = 0; plane < planes; ++plane) write(filter, turn[plane]);
    }
  }
}

template <typename T>
void gather_forward(const Problem<T> p, int64_t begin, int64_t end) {
  const int64_t row = p.inputs * p.entries;
  T* to = p.to + begin * row;
  for (int64_t copy = begin; copy < end; ++copy) {
    const T* const first = p.from + copy / p.rotations * row;
    const int32_t* const sources = p.table + copy % p.rotations * p.entries;
    for (const T* filter = first; filter < first + row; filter += p.entries) {
      for (int64_t entry = 0; entry < p.entries; ++entry) *to++ = filter[sources[entry]];
    }
  }
}

// Calls body(copies, to, count) for the runs of filters in [begin, end) that share an output, with
// the first one's first rotated copy.
template <typename T, typename Body>
MMEXT_INLINE void for_runs(const Problem<T>& p, int64_t begin, int64_t end, const Body& body) {
  for (int64_t output = begin / p.inputs; output * p.inputs < end; ++output) {
    const int64_t skipped = output * (p.rotations - 1) * p.inputs;
    const int64_t first = greater(begin, output * p.inputs);
    body(p.from + (first + skipped) * p.entries, p.to + first * p.entries,
         lesser(end, (output + 1) * p.inputs) - first);
  }
}

// Neighbouring filters share the loads of each shuffle, and their sums do not wait on each other.
template <int kCount, typename T>
MMEXT_INLINE void sum_filters(const Shuffle<T>* shuffles, int64_t planes, int64_t rotations,
                              int64_t row, const T* copies, T* to) {
  const int64_t entries = planes * kTaps;
  for (int64_t plane = 0; plane < planes; ++plane, to += kTaps) {
    Vec<T, 8> eight[kCount] = {};
    T ninth[kCount] = {};
    for (int64_t r = 0; r < rotations; ++r) {
      const Shuffle<T>& shuffle = shuffles[r * planes + plane];
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const T* const filter = copies + r * row + i * entries;
        eight[i] += first_eight(filter, shuffle);
        ninth[i] += filter[shuffle.ninth];
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      store(to + i * entries, eight[i]);
      to[i * entries + 8] = ninth[i];
    }
  }
}

template <typename T>
void shuffle_backward(const Problem<T> p, const Shuffle<T>* shuffles, int64_t begin, int64_t end) {
  const int64_t entries = p.entries, planes = entries / kTaps, row = p.inputs * entries;
  for_runs(p, begin, end, [&](const T* copies, T* to, int64_t count) {
    for (; count >= 4; count -= 4, copies += 4 * entries, to += 4 * entries) {
      sum_filters<4>(shuffles, planes, p.rotations, row, copies, to);
    }
    for (; count > 0; --count, copies += entries, to += entries) {
      sum_filters<1>(shuffles, planes, p.rotations, row, copies, to);
    }
  });
}

template <typename T>
void gather_backward(const Problem<T> p, int64_t begin, int64_t end) {
  const int64_t row = p.inputs * p.entries;
  for_runs(p, begin, end, [&](const T* copies, T* to, int64_t count) {
    for (; count > 0; --count, copies += p.entries) {
      for (int64_t entry = 0; entry < p.entries; ++entry) {
        T sum = 0;
        for (int64_t r = 0; r < p.rotations; ++r) {
          sum += copies[r * row + p.table[r * p.entries + entry]];
        }
        *to++ = sum;
      }
    }
  });
}

template <bool kForward, typename T>
void run(const Problem<T>& p) {
  // A task is a row of copies going forward, and a filter going back.
  const int64_t tasks = p.outputs * (kForward ? p.rotations : p.inputs);
  const int64_t grain = kElementsPerThread / (p.entries * (kForward ? p.inputs : p.rotations));
  if constexpr (kCanShuffle<T>) {
    const Buffer<Shuffle<T>> shuffles(p.rotations * p.entries / kTaps);
    if (plan<T>(p, shuffles)) {
      return parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
        if constexpr (kForward) {
          shuffle_forward<T>(p, shuffles, begin, end);
        } else {
          shuffle_backward<T>(p, shuffles, begin, end);
        }
      });
    }
  }
  parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
    kForward ? gather_forward(p, begin, end) : gather_backward(p, begin, end);
  });
}

}  // namespace

template <Isa, typename T>
void cpu_forward(const Problem<T>& problem) {
  run<true>(problem);
}

template <Isa, typename T>
void cpu_backward(const Problem<T>& problem) {
  run<false>(problem);
}

template void cpu_forward<kIsa>(const Problem<uint16_t>&);
template void cpu_forward<kIsa>(const Problem<uint32_t>&);
template void cpu_forward<kIsa>(const Problem<uint64_t>&);
template void cpu_backward<kIsa>(const Problem<float>&);
template void cpu_backward<kIsa>(const Problem<double>&);

}  // namespace mmext::arf
