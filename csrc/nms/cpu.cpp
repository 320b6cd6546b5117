// Each box is compared only with the kept boxes, a vector at a time, until one suppresses it. That
// needs no N x N mask, and a suppressed box exits the loop at its first overlap.
#include "common/envelopes.h"
#include "common/frames.h"
#include "nms/kernel.h"
#include "nms/math.h"

namespace mmext::nms {
namespace {

// Threads compare a batch of boxes with those kept before it; one thread then runs NMS within the
// batch.
constexpr int64_t kBatch = 256;
constexpr int64_t kPairsPerThread = 8192;

template <typename T>
struct Rotated {
  static Frame<Vec<T>> empty() { return empty_frames<T>(); }
  static Frame<Vec<T>> spread(const Frame<T>& frame) { return splat_frame(frame); }
  static Frame<T> make(const Problem<T>& p, int64_t row) {
    return make_frame(p.boxes + 5 * row, p.turn);
  }
  MMEXT_INLINE bool hits(const Problem<T>& p, const Frame<Vec<T>>& box, int64_t row,
                         const Frame<Vec<T>>& kept, const int64_t* kept_rows) {
    if (!bits(circles_meet(box, kept))) return false;
    const Vec<T> iou = overlaps<T>(
        box, kept, p.turn, false, [&](int) { return p.boxes + 5 * row; },
        [&](int lane) { return p.boxes + 5 * kept_rows[lane]; }, p.threshold);
    return bits(iou > p.threshold);
  }
};

template <typename T>
struct Horizontal {
  static Extent<Vec<T>> empty() { return spread(no_extent<T>()); }
  static Extent<Vec<T>> spread(const Extent<T>& e) {
    return {splat(e.left),   splat(e.top),     splat(e.right),
            splat(e.bottom), splat(e.scale_x), splat(e.scale_y)};
  }
  static Extent<T> make(const Problem<T>& p, int64_t row) {
    return make_extent(p.boxes + 4 * row, p.offset);
  }
  MMEXT_INLINE bool hits(const Problem<T>& p, const Extent<Vec<T>>& box, int64_t,
                         const Extent<Vec<T>>& kept, const int64_t*) {
    const auto meet = extents_meet(box, kept);
    return bits(meet) && bits(meet & (extent_overlap(box, kept) > p.threshold));
  }
};

template <typename T>
struct Quadrilateral {
  using Bounds = QuadBounds<Vec<T>>;
  static Bounds empty() { return spread(no_quad<T>()); }
  static Bounds spread(const QuadBounds<T>& quad) {
    return {poly::splat_envelope(quad.envelope), splat_frame(quad.box), splat(quad.area)};
  }
  static QuadBounds<T> make(const Problem<T>& p, int64_t row) {
    return make_quad_bounds(p.boxes + 8 * row);
  }
  __attribute__((noinline)) static T iou(const T* a, const T* b) {
    return poly::quad_overlap<poly::EdgeVec>(a, b, false);
  }
  MMEXT_INLINE bool hits(const Problem<T>& p, const Bounds& box, int64_t row, const Bounds& kept,
                         const int64_t* kept_rows) {
    unsigned lanes = bits(envelopes_meet(box.envelope, kept.envelope));
    if (!lanes) return false;
    for (lanes &= ~bits(quad_iou_at_most(box, kept, p.threshold)); lanes; lanes &= lanes - 1) {
      const T* const other = p.boxes + 8 * kept_rows[__builtin_ctz(lanes)];
      if (iou(p.boxes + 8 * row, other) > p.threshold) return true;
    }
    return false;
  }
};

template <typename Shape, template <typename> class Record, typename T>
void suppress(const Problem<T>& p) {
  const Buffer<Record<Vec<T>>> kept(ceil_div(p.count, kLanes<T>));
  const Buffer<int64_t> kept_rows(p.count);
  int64_t kept_count = 0;

  // Compares with the kept boxes from number `from` on, and the earlier ones that share their
  // vector.
  const auto survives = [&](const Record<T>& record, int64_t row, int64_t from) {
    const Record<Vec<T>> box = Shape::spread(record);
    const int64_t groups = ceil_div(kept_count, kLanes<T>);
    for (int64_t g = from / kLanes<T>; g < groups; ++g) {
      if (Shape::hits(p, box, row, kept[g], kept_rows + g * kLanes<T>)) return false;
    }
    return true;
  };

  Record<T> records[kBatch];
  bool alive[kBatch];
  for (int64_t first = 0; first < p.count; first += kBatch) {
    const int64_t* const rows = p.order + first;
    const int64_t size = lesser(kBatch, p.count - first), kept_before = kept_count;
    parallel_for(size, kPairsPerThread / (kept_before + 1), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        records[i] = Shape::make(p, rows[i]);
        alive[i] = survives(records[i], rows[i], 0);
      }
    });
    for (int64_t i = 0; i < size; ++i) {
      p.keep[rows[i]] = alive[i] && survives(records[i], rows[i], kept_before);
      if (!p.keep[rows[i]]) continue;
      const int64_t group = kept_count / kLanes<T>, lane = kept_count % kLanes<T>;
      if (lane == 0) kept[group] = Shape::empty();
      set_lane<Record, T>(kept[group], lane, records[i]);
      kept_rows[kept_count++] = rows[i];
    }
  }
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  if (p.kind == Kind::kHorizontal) return suppress<Horizontal<T>, Extent>(p);
  if (p.kind == Kind::kRotated) return suppress<Rotated<T>, Frame>(p);
  suppress<Quadrilateral<T>, QuadBounds>(p);
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::nms
