// Rotated boxes laid out for vectors, and their overlaps a vector at a time.
#pragma once

#include "common/geometry.h"
#include "common/vec.h"

namespace mmext {
namespace {

// One record of numbers per lane. Record<Vec<T>> must be Record<T> with each field a vector.
template <template <typename> class Record, typename T>
MMEXT_INLINE void set_lane(Record<Vec<T>>& group, int lane, const Record<T>& record) {
  constexpr int kFields = sizeof(record) / sizeof(T);
  for (int field = 0; field < kFields; ++field) {
    __builtin_memcpy(reinterpret_cast<char*>(&group) + field * sizeof(Vec<T>) + lane * sizeof(T),
                     reinterpret_cast<const char*>(&record) + field * sizeof(T), sizeof(T));
  }
}

template <typename T>
MMEXT_INLINE Frame<Vec<T>> splat_frame(const Frame<T>& f) {
  return {splat(f.x),      splat(f.y),   splat(f.radius), splat(f.half_w),
          splat(f.half_h), splat(f.cos), splat(f.sin)};
}

// A group of boxes that overlap nothing.
template <typename T>
MMEXT_INLINE Frame<Vec<T>> empty_frames() {
  return splat_frame<T>({0, 0, T(NAN), 0, 0, 1, 0});
}

// The first `count` boxes, or as many as there are lanes.
template <typename T>
Frame<Vec<T>> make_frames(const T* boxes, int64_t count, T turn) {
  Frame<Vec<T>> group = empty_frames<T>();
  for (int lane = 0; lane < lesser<int64_t>(count, kLanes<T>); ++lane) {
    set_lane<Frame, T>(group, lane, make_frame(boxes + 5 * lane, turn));
  }
  return group;
}

template <typename T>
__attribute__((noinline)) T careful_lane(const T* a, const T* b, T turn, bool over_first) {
  return careful_overlap(a, b, turn, over_first);
}

// Inline, this would take registers from the loops over ordinary boxes.
template <typename T>
__attribute__((noinline)) unsigned lanes_at_most(Frame<Vec<T>> a, Frame<Vec<T>> b, T limit) {
  return bits(iou_at_most(a, b, limit));
}

// The overlap in each lane. box_a(lane) and box_b(lane) point to that lane's five given numbers.
// `limit` is that of overlap().
template <typename T, typename BoxA, typename BoxB>
MMEXT_INLINE Vec<T> overlaps(const Frame<Vec<T>>& a, const Frame<Vec<T>>& b, T turn,
                             bool over_first, const BoxA& box_a, const BoxB& box_b, T limit = 0) {
  using V = Vec<T>;
  const auto near = circles_meet(a, b);
  if (!bits(near)) return V{};
  unsigned lanes = bits(near & needs_care<T>(a, b, over_first)), ruled_out = 0;
  if (__builtin_expect(lanes != 0, 0)) {
    ruled_out = lanes & lanes_at_most<T>(a, b, limit);
    if (ruled_out == bits(near)) return V{};
  }
  const Pose<V> pose = relative_pose(a, b);
  const auto meet = near & boxes_meet(a, b, pose);
  V result = bits(meet) ? (meet ? fast_overlap(a, b, pose, over_first) : V{}) : V{};
  if (__builtin_expect(lanes != 0, 0)) {
    ruled_out |= bits(result + iou_error<T>(a, b) < limit);
    T values[kLanes<T>];
    store(values, result);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      values[lane] =
          ruled_out >> lane & 1 ? 0 : careful_lane(box_a(lane), box_b(lane), turn, over_first);
    }
    result = load<V>(values);
  }
  return result;
}

}  // namespace
}  // namespace mmext
