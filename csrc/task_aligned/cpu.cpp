// Consecutive anchors lie close together, so an object skips most runs of them by their envelopes.
// Its candidates are packed, field by field, and rated a vector at a time.
#include "common/polygon.h"
#include "common/series.h"
#include "task_aligned/math.h"

namespace mmext::aligned {
namespace {

constexpr int kRun = 16, kPacked = 64;
constexpr int64_t kObjectsPerThread = 16;

using Envelope = poly::Envelope<double>;

// Collects one object's candidates, and offers them to its picks.
struct Candidates {
  // Both types share this, which is most of the code.
  __attribute__((noinline)) void offer_to(Pick* picks, const Rule rule, const Object& object) {
    using V = Vec<double>;
    const auto& s = object.shape;
    const gaussian::Shape<V> shape = {splat(s.x),
                                      splat(s.y),
                                      splat(s.half_w),
                                      splat(s.half_h),
                                      {splat(s.axis.cos), splat(s.axis.sin)},
                                      V{}};
    for (int first = 0; first < count; first += kLanes<double>) {
      V fields[kAnchorFields];
      for (int i = 0; i < kAnchorFields; ++i) fields[i] = load<V>(packed + i * kPacked + first);
      rate<Series<double>>(rule, shape, fields);
      for (int i = 0; i < 2; ++i) store(packed + i * kPacked + first, fields[i]);
    }
    for (int i = 0; i < count; ++i) {
      offer(picks, rule.topk, {float(packed[i]), float(packed[kPacked + i]), anchors[i]});
    }
    count = 0;
  }

  alignas(kVectorBytes) double packed[kAnchorFields * kPacked];
  int64_t anchors[kPacked];
  int count;
};

template <typename T>
Envelope envelope_of_run(const Problem<T>& p, int64_t begin, int64_t end) {
  Envelope box = poly::no_envelope<double>();
  for (int64_t anchor = begin; anchor < end; ++anchor) {
    const double x = p.points[2 * anchor], y = p.points[2 * anchor + 1];
    box = {lesser(x, box.left), lesser(y, box.top), greater(x, box.right), greater(y, box.bottom)};
  }
  return box;
}

// `runs` has the envelopes of the image whose anchors start at `first`.
template <typename T>
void pick_anchors(const Problem<T>& p, int64_t number, int64_t first, const Envelope* runs,
                  Candidates& found) {
  Pick* const picks = p.ledger.picks + number * p.rule.topk;
  for (int i = 0; i < p.rule.topk; ++i) picks[i].anchor = -1;
  const Object o = read_object(p, number);
  if (!o.is_sound) return;
  const auto add = [&](int64_t anchor) {
    if (found.count == kPacked) found.offer_to(picks, p.rule, o);
    read_anchor(p, o, anchor, found.packed + found.count, kPacked);
    found.anchors[found.count++] = anchor;
  };

  const double cos = magnitude(o.shape.axis.cos), sin = magnitude(o.shape.axis.sin);
  const double x = cos * o.reach_w + sin * o.reach_h + 1, y = sin * o.reach_w + cos * o.reach_h + 1;
  const Envelope reach = {o.shape.x - x, o.shape.y - y, o.shape.x + x, o.shape.y + y};
  const int64_t end = first + p.count;
  for (int64_t begin = first; begin < end; begin += kRun) {
    if (!poly::envelopes_meet(reach, *runs++)) continue;
    for (int64_t anchor = begin; anchor < lesser(begin + kRun, end); ++anchor) {
      if (is_candidate(p, o, anchor)) add(anchor);
    }
  }
  if (found.count == 0) {
    Pick nearest = {0, 0, -1};
    for (int64_t anchor = first; anchor < end; ++anchor) {
      offer(&nearest, 1, by_distance(p, o, anchor));
    }
    if (nearest.anchor >= 0) add(nearest.anchor);
  }
  found.offer_to(picks, p.rule, o);
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  const Buffer<Envelope> buffer(ceil_div(p.count, kRun));
  Envelope* const runs = buffer;
  const int topk = p.rule.topk;
  for (int64_t image = 0; image < p.images; ++image) {
    const int64_t first = image * p.count, begin = p.starts[image], end = p.starts[image + 1];
    for (int64_t at = 0; at < p.count; at += kRun) {
      runs[at / kRun] = envelope_of_run(p, first + at, first + lesser(at + kRun, p.count));
    }
    parallel_for(end - begin, kObjectsPerThread, [&](int64_t from, int64_t to) {
      Candidates found = {};
      for (int64_t i = from; i < to; ++i) pick_anchors(p, begin + i, first, runs, found);
    });
    for (int64_t i = begin * topk; i < end * topk; ++i) {
      const Pick& pick = p.ledger.picks[i];
      if (pick.anchor < 0) continue;
      p.ledger.bids[pick.anchor] = greater(bid_of(pick, i / topk), p.ledger.bids[pick.anchor]);
    }
    for (int64_t object = begin; object < end; ++object) count_kept(p.ledger, topk, object);
    rescue(p.ledger, topk, begin, end);
    for (int64_t object = begin; object < end; ++object) write_positives(p, object, begin);
  }
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::aligned
