#include "box_iou_rotated/kernel.h"
#include "common/frames.h"

namespace mmext::iou {
namespace {

// A tile's vectors of boxes stay in the first-level cache while its single boxes pass over them.
constexpr int64_t kTileSingles = 8;
constexpr int64_t kTileGroups = 2048 / kVectorBytes;
// Less work than this is not worth waking a thread for.
constexpr int64_t kPairsPerThread = 8192;
constexpr int64_t kBoxesPerThread = 512;

template <typename T>
MMEXT_INLINE void store_lanes(T* to, int64_t stride, int64_t count, Vec<T> values) {
  if (stride == 1 && count >= kLanes<T>) return store(to, values);
  T lanes[kLanes<T>];
  store(lanes, values);
  for (int i = 0; i < lesser<int64_t>(count, kLanes<T>); ++i) to[i * stride] = lanes[i];
}

template <typename T>
void aligned(const Problem<T>& p) {
  parallel_for(ceil_div(p.rows, kLanes<T>), kBoxesPerThread / kLanes<T>, [&](auto begin, auto end) {
    for (int64_t i = begin * kLanes<T>; i < end * kLanes<T>; i += kLanes<T>) {
      const T *a = p.first + 5 * i, *b = p.second + 5 * i;
      const Vec<T> values = overlaps<T>(
          make_frames(a, p.rows - i, p.turn), make_frames(b, p.rows - i, p.turn), p.turn,
          p.over_first, [&](int lane) { return a + 5 * lane; },
          [&](int lane) { return b + 5 * lane; });
      store_lanes(p.result + i, 1, p.rows - i, values);
    }
  });
}

// One list of boxes fills the lanes, and the other is taken a single box at a time.
template <bool kLanesHoldFirst, typename T>
void all_pairs(const Problem<T>& p) {
  const T* const singles = kLanesHoldFirst ? p.second : p.first;
  const T* const grouped = kLanesHoldFirst ? p.first : p.second;
  const int64_t single_count = kLanesHoldFirst ? p.columns : p.rows;
  const int64_t grouped_count = kLanesHoldFirst ? p.rows : p.columns;
  const int64_t single_stride = kLanesHoldFirst ? 1 : p.columns;
  const int64_t lane_stride = kLanesHoldFirst ? p.columns : 1;

  const int64_t group_count = ceil_div(grouped_count, kLanes<T>);
  const Buffer<Frame<Vec<T>>> groups(group_count);
  parallel_for(group_count, kBoxesPerThread / kLanes<T>, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) {
      groups[g] = make_frames(grouped + 5 * g * kLanes<T>, grouped_count - g * kLanes<T>, p.turn);
    }
  });

  const int64_t tiles_across = ceil_div(group_count, kTileGroups);
  const int64_t tile_pairs =
      lesser(single_count, kTileSingles) * lesser(group_count, kTileGroups) * kLanes<T>;
  const auto run_tiles = [&](int64_t begin, int64_t end) {
    const Problem<T> q = p;  // A private copy cannot alias the result, so it stays in registers.
    const Frame<Vec<T>>* const frames = groups;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t top = tile / tiles_across * kTileSingles;
      const int64_t left = tile % tiles_across * kTileGroups;
      const int64_t right = lesser(left + kTileGroups, group_count), count = grouped_count;
      for (int64_t i = top; i < lesser(top + kTileSingles, single_count); ++i) {
        const T* const box = singles + 5 * i;
        const Frame<Vec<T>> single = splat_frame(make_frame(box, q.turn));
        T* const row = q.result + i * single_stride;
        for (int64_t g = left; g < right; ++g) {
          const int64_t j = g * kLanes<T>;
          const auto one = [&](int) { return box; };
          const auto each = [&](int lane) { return grouped + 5 * (j + lane); };
          const Vec<T> values =
              kLanesHoldFirst ? overlaps<T>(frames[g], single, q.turn, q.over_first, each, one)
                              : overlaps<T>(single, frames[g], q.turn, q.over_first, one, each);
          store_lanes(row + j * lane_stride, kLanesHoldFirst ? q.columns : 1, count - j, values);
        }
      }
    }
  };
  parallel_for(ceil_div(single_count, kTileSingles) * tiles_across, kPairsPerThread / tile_pairs,
               run_tiles);
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  if (p.aligned) return aligned(p);
  // Rows shorter than a vector would leave lanes idle.
  if (p.columns < kLanes<T> && p.rows > p.columns) return all_pairs<true>(p);
  all_pairs<false>(p);
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::iou
