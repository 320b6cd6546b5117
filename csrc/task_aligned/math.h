// Task-aligned assignment (TOOD, Feng et al. 2021). Each object picks its best anchors and bids for
// them; then those that won nothing are rescued, and each object's soft targets are scaled.
//
// Anchors and objects are numbered through the whole batch. V is a double or a vector of them.
#pragma once

#include <string.h>

#include "common/gaussian.h"
#include "task_aligned/kernel.h"

namespace mmext::aligned {

// So that an object which no prediction is near yet still has something to learn from.
constexpr double kLeastOverlap = 1e-3;
constexpr double kMostLogit = 100;
// A point on the outline is inside, however the turn rounds.
constexpr double kMargin = 1e-6;
constexpr int kAnchorFields = 6;  // A predicted box, and its logit for an object's class.

struct Object {
  gaussian::Shape<double> shape;
  double reach_w, reach_h;  // Half the sides of the region whose anchors are its candidates.
  int64_t label;
  bool is_sound;
};

template <typename T>
MMEXT_INLINE Object read_object(const Problem<T>& p, int64_t object) {
  double box[5];
  for (int i = 0; i < 5; ++i) box[i] = p.objects[5 * object + i];
  const auto shape = gaussian::make_shape<Libm>(box);
  const int64_t label = p.labels[object];
  return {shape, greater(box[2], p.rule.min_size) / 2 + kMargin,
          greater(box[3], p.rule.min_size) / 2 + kMargin, label,
          shape.poison == 0 && box[2] > 0 && box[3] > 0 && label >= 0 && label < p.classes};
}

template <typename T>
MMEXT_INLINE bool is_usable(const Problem<T>& p, int64_t anchor) {
  return !p.usable || p.usable[anchor];
}

template <typename T>
MMEXT_INLINE bool is_candidate(const Problem<T>& p, const Object& o, int64_t anchor) {
  const double dx = p.points[2 * anchor] - o.shape.x, dy = p.points[2 * anchor + 1] - o.shape.y;
  const Axis<double>& axis = o.shape.axis;
  return (magnitude(dx * axis.cos + dy * axis.sin) < o.reach_w) &
         (magnitude(dy * axis.cos - dx * axis.sin) < o.reach_h) & int(is_usable(p, anchor));
}

// For an object without candidates: a pick that is the fitter the nearer its anchor is.
template <typename T>
MMEXT_INLINE Pick by_distance(const Problem<T>& p, const Object& o, int64_t anchor) {
  const double dx = p.points[2 * anchor] - o.shape.x, dy = p.points[2 * anchor + 1] - o.shape.y;
  const float fit = float(-(dx * dx + dy * dy));
  return {fit, 0, is_finite(fit) && is_usable(p, anchor) ? anchor : -1};
}

// The fields lie `step` apart.
template <typename T>
MMEXT_INLINE void read_anchor(const Problem<T>& p, const Object& o, int64_t anchor, double* fields,
                              int step) {
  for (int i = 0; i < 5; ++i) fields[i * step] = p.boxes[5 * anchor + i];
  fields[5 * step] = p.logits[anchor * p.classes + o.label];
}

// Replaces the first two fields with the fit and the overlap. Whatever is NaN counts as the least.
template <typename Math, typename V>
MMEXT_INLINE void rate(const Rule& rule, const gaussian::Shape<V>& object, V* fields) {
  const auto box = gaussian::make_shape<Math>(fields);
  const V distance = gaussian::bhattacharyya<Math>(gaussian::make_pair(box, object), true).value;
  const V overlap = greater(1 - distance + box.poison, V{} + kLeastOverlap);
  const V logit = clamp(fields[5], V{} - kMostLogit, V{} + kMostLogit);
  const V log_score = lesser(logit, V{}) - Math::log1p(Math::exp(-magnitude(logit)));
  fields[0] = rule.alpha * log_score + rule.beta * Math::log(overlap);
  fields[1] = overlap;
}

MMEXT_INLINE bool beats(const Pick& a, const Pick& b) {
  if (a.anchor < 0 || b.anchor < 0) return a.anchor >= 0;
  return a.fit > b.fit || (a.fit == b.fit && a.anchor < b.anchor);
}

// Keeps the best `size` in order. The result does not depend on the order of the offers.
MMEXT_INLINE void offer(Pick* picks, int size, const Pick& pick) {
  int place = size;
  for (; place > 0 && beats(pick, picks[place - 1]); --place) {
    if (place < size) picks[place] = picks[place - 1];
  }
  if (place < size) picks[place] = pick;
}

// The greater overlap bids more, and then the earlier object. Positive floats are ordered as their
// bit patterns are.
MMEXT_INLINE unsigned long long bid_of(const Pick& pick, int64_t object) {
  uint32_t overlap;
  memcpy(&overlap, &pick.overlap, sizeof overlap);
  return (unsigned long long)overlap << 32 | ~uint32_t(object);
}

MMEXT_INLINE int64_t owner_of(const Ledger& ledger, const Pick& pick) {
  return pick.anchor < 0 ? -1 : int64_t(~uint32_t(ledger.bids[pick.anchor]));
}

MMEXT_INLINE void count_kept(const Ledger& ledger, int topk, int64_t object) {
  int64_t kept = 0;
  for (int i = 0; i < topk; ++i)
    kept += owner_of(ledger, ledger.picks[object * topk + i]) == object;
  ledger.kept[object] = kept;
}

// In turn, each object that won nothing takes its best pick whose owner has another.
MMEXT_INLINE void rescue(const Ledger& ledger, int topk, int64_t begin, int64_t end) {
  for (int64_t object = begin; object < end; ++object) {
    for (int i = 0; i < topk && ledger.kept[object] == 0; ++i) {
      const Pick& pick = ledger.picks[object * topk + i];
      const int64_t owner = owner_of(ledger, pick);
      if (owner < 0 || ledger.kept[owner] == 1) continue;
      --ledger.kept[owner], ++ledger.kept[object];
      ledger.bids[pick.anchor] = bid_of(pick, object);
    }
  }
}

// The fits of an object's anchors are scaled so that the best is its best overlap. `first` is its
// image's first object.
template <typename T>
MMEXT_INLINE void write_positives(const Problem<T>& p, int64_t object, int64_t first) {
  const Pick* const picks = p.ledger.picks + object * p.rule.topk;
  float fit = -INFINITY, overlap = 0;
  for (int i = 0; i < p.rule.topk; ++i) {
    if (owner_of(p.ledger, picks[i]) != object) continue;
    fit = greater(picks[i].fit, fit), overlap = greater(picks[i].overlap, overlap);
  }
  for (int i = 0; i < p.rule.topk; ++i) {
    if (owner_of(p.ledger, picks[i]) != object) continue;
    p.match[picks[i].anchor] = object - first + 1;
    p.quality[picks[i].anchor] = T(overlap * Libm::exp(double(picks[i].fit) - fit));
  }
}

}  // namespace mmext::aligned
