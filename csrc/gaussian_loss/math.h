// One row's loss and its gradient, in float64. V is a double or a vector of them.
#pragma once

#include "common/gaussian.h"
#include "gaussian_loss/kernel.h"

namespace mmext::gaussian {

constexpr int kFields = 10;  // The prediction's, and then the target's.

// The Kullback-Leibler divergence of b from a (Yang et al. 2021), with the offset in units of
// alpha.
template <typename Math, typename V>
MMEXT_INLINE Term<V> kld(const View<V>& a, const View<V>& b, double alpha) {
  const double pull = 1 / (alpha * alpha);
  const V inverse = 1 / (a.area * a.area);
  const V per_along = a.across * inverse, per_across = a.along * inverse;
  const V along = (pull * a.u * a.u + a.other_along) * per_along;
  const V across = (pull * a.v * a.v + a.other_across) * per_across;
  return {(along + across) / 2 - 1 - Math::log(b.area * a.area * inverse),
          {(1 - along) / 2, (1 - across) / 2, pull * a.u * per_along, pull * a.v * per_across},
          {(b.along * b.other_across * inverse - 1) / 2,
           (b.across * b.other_along * inverse - 1) / 2, V{}, V{}},
          (b.along - b.across) * (per_across - per_along) / 2};
}

template <typename V>
MMEXT_INLINE Slopes<V> sum(const Slopes<V>& a, const Slopes<V>& b) {
  return {a.along + b.along, a.across + b.across, a.u + b.u, a.v + b.v};
}

// The divergence one way, or the mean, the greater or the lesser of both ways.
template <typename Math, typename V>
MMEXT_INLINE Term<V> divergence(const Rule& rule, const Pair<V>& p) {
  Term<V> there = kld<Math>(p.first, p.second, rule.alpha);
  if (rule.distance == Distance::kKld) return there;
  Term<V> back = kld<Math>(p.second, p.first, rule.alpha);
  V share = V{} + 0.5;
  if (rule.distance != Distance::kJd) {
    const V lead =
        (there.value - back.value) * (rule.distance == Distance::kKldSymmax ? 1.0 : -1.0);
    share = lead > 0 ? V{} + 1 : lead < 0 ? V{} : share;
  }
  there = chain(there, there.value * share, share);
  back = chain(back, back.value * (1 - share), 1 - share);
  return {there.value + back.value, sum(there.first, back.second), sum(there.second, back.first),
          there.skew + back.skew};
}

// The Wasserstein distance (Yang et al. 2021), with the difference of shape multiplied by alpha.
template <typename Math, typename V>
MMEXT_INLINE Term<V> gwd(const Rule& rule, const Pair<V>& p) {
  constexpr double kLeastAreas = 3.1622776601683794e-4;  // The root of kLeastSquare.
  const View<V>&a = p.first, &b = p.second;
  const double k = rule.alpha * rule.alpha;
  const V areas = greater(a.area * b.area, V{} + kLeastAreas);
  const V moving = areas > kLeastAreas ? V{} + 1 : V{}, both = moving * areas;
  const V root = Math::sqrt(a.along * a.other_along + a.across * a.other_across + 2 * areas);
  const V by = k / root;
  Term<V> term = square_root<Math>(
      Term<V>{a.u * a.u + a.v * a.v + k * (a.along + a.across + b.along + b.across - 2 * root),
              {k * a.along - by * (a.along * a.other_along + both),
               k * a.across - by * (a.across * a.other_across + both), 2 * a.u, 2 * a.v},
              {k * b.along - by * (b.along * b.other_along + both),
               k * b.across - by * (b.across * b.other_across + both), V{}, V{}},
              by * elongations(p)});
  if (!rule.normalize) return term;
  const V scale = 0.5 / Math::sqrt(Math::sqrt(areas));
  term = chain(term, term.value * scale, scale);
  const V shrink = -0.125 * moving * term.value;
  const Slopes<V> by_scale = {shrink, shrink, V{}, V{}};
  return {term.value, sum(term.first, by_scale), sum(term.second, by_scale), term.skew};
}

// A square's Gaussian has no direction, so this adds sin(2 turn)^2, which a quarter turn leaves
// alone. It fades smoothly to nothing for a target that is twice as long as wide.
template <typename V>
MMEXT_INLINE void add_angle_term(Term<V>& term, const Pair<V>& p, double weight) {
  constexpr double kFade = 1 / (0.6 * 0.6);  // 0.6 is the elongation of that target.
  const V elongation = (p.second.along - p.second.across) / (p.second.along + p.second.across);
  const V squareness = greater(1 - kFade * elongation * elongation, V{});
  const V cos2 = p.turn.cos * p.turn.cos, sin2 = p.turn.sin * p.turn.sin;
  const V factor = 4 * weight * squareness, value = factor * cos2 * sin2;
  const V stretch = 2 * kFade * value * elongation * (1 - elongation * elongation);
  term.value += value * squareness;
  term.skew += factor * squareness * (cos2 - sin2);
  term.second.along -= stretch;
  term.second.across += stretch;
}

template <typename Math, typename V>
MMEXT_INLINE Term<V> loss_term(const Rule& rule, const Pair<V>& p) {
  Term<V> term;
  if (rule.distance == Distance::kProbIou || rule.distance == Distance::kBhattacharyya) {
    term = bhattacharyya<Math>(p, rule.distance == Distance::kProbIou);
  } else if (rule.distance == Distance::kGwd) {
    term = gwd<Math>(rule, p);
  } else {
    term = divergence<Math>(rule, p);
    if (rule.sqrt) term = square_root<Math>(term);
  }
  if (rule.fun == Fun::kLog1p) term = chain(term, Math::log(1 + term.value), 1 / (1 + term.value));
  if (rule.fun == Fun::kSqrt) term = square_root<Math>(term);
  if (rule.tau >= 1) {
    const V inverse = 1 / (rule.tau + term.value);
    term = chain(term, 1 - inverse, inverse * inverse);
  }
  if (rule.angle_weight != 0) add_angle_term(term, p, rule.angle_weight);
  return term;
}

// Writes the derivatives by a box's sides and angle, and adds to those by the centres' offset.
template <typename V>
MMEXT_INLINE void write_gradient(V* box, const Shape<V>& shape, const View<V>& view,
                                 const Slopes<V>& slopes, V by_angle, V& by_x, V& by_y) {
  const V inverse = 1 / view.area;
  // A side that was clamped has no say.
  box[2] = box[2] == 2 * shape.half_w ? slopes.along * shape.half_h * inverse : V{};
  box[3] = box[3] == 2 * shape.half_h ? slopes.across * shape.half_w * inverse : V{};
  box[4] = slopes.u * view.v - slopes.v * view.u + by_angle;
  by_x += slopes.u * shape.axis.cos - slopes.v * shape.axis.sin;
  by_y += slopes.u * shape.axis.sin + slopes.v * shape.axis.cos;
}

// Replaces the first field with the loss, or going backward each with the derivative by it.
template <typename Math, bool kBackward, typename V>
MMEXT_INLINE void compute(const Rule& rule, V* fields) {
  const Shape<V> a = make_shape<Math>(fields), b = make_shape<Math>(fields + 5);
  const Pair<V> pair = make_pair(a, b);
  const Term<V> term = loss_term<Math>(rule, pair);
  const V poison = a.poison + b.poison;
  if constexpr (kBackward) {
    const V by_turn = 2 * term.skew * pair.turn.sin * pair.turn.cos;
    V by_x = {}, by_y = {};
    write_gradient(fields, a, pair.first, term.first, -by_turn, by_x, by_y);
    write_gradient(fields + 5, b, pair.second, term.second, by_turn, by_x, by_y);
    fields[0] = -by_x, fields[1] = -by_y, fields[5] = by_x, fields[6] = by_y;
    for (int i = 0; i < kFields; ++i) fields[i] += poison;
  } else {
    fields[0] = term.value + poison;
  }
}

template <typename T>
MMEXT_INLINE bool is_masked(const Problem<T>& p, int64_t row) {
  return p.weight && p.weight[row] == 0;
}

// Here and below, a row's fields lie `step` apart.
template <typename T>
MMEXT_INLINE void read_row(const Problem<T>& p, int64_t row, double* fields, int step) {
  for (int i = 0; i < 5; ++i) {
    fields[i * step] = p.pred[5 * row + i], fields[(5 + i) * step] = p.target[5 * row + i];
  }
}

// Writes what compute() left in the fields.
template <bool kBackward, typename T>
MMEXT_INLINE void write_row(const Problem<T>& p, int64_t row, const double* fields, int step) {
  const double weight = p.weight ? p.weight[row] : 1;
  if constexpr (kBackward) {
    const double grad = weight * p.grad_loss[row];
    for (int i = 0; i < 5; ++i) p.grad_pred[5 * row + i] = T(grad * fields[i * step]);
    if (!p.grad_target) return;
    for (int i = 0; i < 5; ++i) p.grad_target[5 * row + i] = T(grad * fields[(5 + i) * step]);
  } else {
    p.loss[row] = T(weight * fields[0]);
  }
}

template <bool kBackward, typename T>
MMEXT_INLINE void write_zeros(const Problem<T>& p, int64_t begin, int64_t end) {
  if constexpr (kBackward) {
    for (int64_t i = 5 * begin; i < 5 * end; ++i) p.grad_pred[i] = 0;
    if (!p.grad_target) return;
    for (int64_t i = 5 * begin; i < 5 * end; ++i) p.grad_target[i] = 0;
  } else {
    for (int64_t row = begin; row < end; ++row) p.loss[row] = 0;
  }
}

}  // namespace mmext::gaussian
