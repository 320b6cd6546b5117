// Each round takes the best box that is left, and lowers the scores of those that it overlaps. Both
// searches run a vector at a time, so only the pairs that overlap cost an IoU.
#include "common/vec.h"
#include "nms/math.h"
#include "soft_nms/kernel.h"

namespace mmext::soft_nms {
namespace {

using V = Vec<double>;
using Extent = nms::Extent<double>;
constexpr int kWidth = kLanes<double>;

double decay_of(double iou, const Settings& settings) {
  if (settings.method == Method::kGaussian) return ::exp(-iou * iou / settings.sigma);
  if (iou < settings.threshold) return 1;
  return settings.method == Method::kLinear ? 1 - iou : 0;
}

// The remaining boxes, as a struct of arrays. The padding overlaps nothing and scores NaN.
class Pool {
 public:
  explicit Pool(const Problem& p)
      : count_(p.count), stride_(p.count + kWidth), fields_(kColumns * stride_), rows_(p.count) {
    for (int64_t i = 0; i < count_; ++i) {
      rows_[i] = p.rows[i];
      put(i, nms::make_extent(p.boxes + 4 * rows_[i], p.settings.offset), p.scores[rows_[i]]);
    }
    for (int64_t i = count_; i < stride_; ++i) put(i, nms::no_extent<double>(), NAN);
  }

  int64_t count() const { return count_; }
  int64_t row(int64_t i) const { return rows_[i]; }
  double* scores() const { return column(kColumns - 1); }

  template <typename Lanes>
  nms::Extent<Lanes> extent(int64_t i) const {
    const auto field = [&](int k) { return load<Lanes>(column(k) + i); };
    return {field(0), field(1), field(2), field(3), field(4), field(5)};
  }

  // The last box takes its place.
  void remove(int64_t i) {
    --count_;
    rows_[i] = rows_[count_];
    put(i, extent<double>(count_), scores()[count_]);
    put(count_, nms::no_extent<double>(), NAN);
  }

  // The highest score, ties by row, NaN last.
  int64_t best() const {
    double top = -INFINITY;
    V tops = splat(top);
    for (int64_t i = 0; i < count_; i += kWidth) tops = greater(load<V>(scores() + i), tops);
    for (int lane = 0; lane < kWidth; ++lane) top = greater<double>(tops[lane], top);
    int64_t found = -1;
    const auto consider = [&](int64_t i) {
      if (found < 0 || rows_[i] < rows_[found]) found = i;
    };
    for (int64_t i = 0; i < count_; i += kWidth) {
      for (unsigned ties = bits(load<V>(scores() + i) == top); ties; ties &= ties - 1) {
        consider(i + __builtin_ctz(ties));
      }
    }
    if (found >= 0) return found;
    for (int64_t i = 0; i < count_; ++i) consider(i);
    return found;
  }

 private:
  static constexpr int kColumns = 7;

  double* column(int k) const { return fields_ + k * stride_; }

  void put(int64_t i, const Extent& e, double score) {
    const double values[kColumns] = {e.left, e.top, e.right, e.bottom, e.scale_x, e.scale_y, score};
    for (int k = 0; k < kColumns; ++k) column(k)[i] = values[k];
  }

  int64_t count_;
  const int64_t stride_;
  const Buffer<double> fields_;
  const Buffer<int64_t> rows_;
};

}  // namespace

template <Isa>
void cpu(const Problem& p) {
  Pool pool(p);
  while (pool.count() > 0) {
    const int64_t best = pool.best();
    const Extent box = pool.extent<double>(best);
    p.scores[pool.row(best)] = pool.scores()[best];
    p.keep[pool.row(best)] = true;
    pool.remove(best);

    const nms::Extent<V> lanes = {
        splat(box.left), splat(box.top), splat(box.right), splat(box.bottom), {}, {}};
    // From the end, so that the box which fills a gap has already been processed.
    for (int64_t first = (ceil_div(pool.count(), kWidth) - 1) * kWidth; first >= 0;
         first -= kWidth) {
      for (unsigned met = bits(nms::extents_meet(lanes, pool.extent<V>(first))); met;) {
        const int lane = 31 - __builtin_clz(met);
        met ^= 1u << lane;
        double& score = pool.scores()[first + lane];
        score *= decay_of(nms::extent_overlap(box, pool.extent<double>(first + lane)), p.settings);
        if (score < p.settings.min_score) pool.remove(first + lane);
      }
    }
  }
}

template void cpu<kIsa>(const Problem&);

}  // namespace mmext::soft_nms
