// A cyclic shift is one of two plain offsets, so it takes two loads and a blend, a vector at a
// time, however few the orientations.
#include "common/roi_cpu.h"
#include "riroi_align/kernel.h"

namespace mmext::roi::invariant {

template <Isa, typename T>
void cpu_turn(const Turning<T>& p) {
  const Shape& s = p.s;
  const int64_t size = s.channels * s.bins, step = s.planar ? s.bins : 1;
  const int64_t count = p.orientations, group = count * step;
  for_roi_shares(s, [&](int64_t begin, int64_t end) {
    const Buffer<T> padded(size + 2 * group), numbers(size);
    T *const copy = padded + group, *const orientation = numbers;
    fill<T>(padded, size + 2 * group, 0);
    for (int64_t i = 0; i < size; i += step) fill(orientation + i, step, T(i / step % count));
    for (int64_t roi = begin; roi < end; ++roi) {
      const Turn<T> turn = turn_of<T>(p.rois[roi * s.columns + 5], p.orientations, p.backward);
      __builtin_memcpy(copy, p.from + roi * size, size * sizeof(T));
      T* const to = p.to + roi * size;
      for_lanes<T>(size, [=](int64_t i, auto lanes) {
        using V = decltype(lanes);
        const auto after = [=](int shift) {
          const T* const at = copy + i + shift * step;
          const V ahead = load<V>(at), wrapped = load<V>(at - group);
          return load<V>(orientation + i) < T(count - shift) ? ahead : wrapped;
        };
        store(to + i,
              turn.first_weight * after(turn.first) + turn.second_weight * after(turn.second));
      });
    }
  });
}

template void cpu_turn<kIsa>(const Turning<float>&);
template void cpu_turn<kIsa>(const Turning<double>&);

}  // namespace mmext::roi::invariant
