// An image's anchors are split into bands of consecutive anchors. A band overlaps few objects, and
// processes those in blocks that fit in cache. Each object's best IoU in each band is kept, so the
// search for the anchors that it claims revisits only the bands that have one.
#include "assign/math.h"
#include "box_iou_rotated/kernel.h"
#include "common/frames.h"

namespace mmext::assign {
namespace {

constexpr int64_t kLeastBand = 512, kMostBands = 256;
constexpr int64_t kBlockPairs = 1 << 15;

// Boxes whose bounds are disjoint have an IoU of exactly 0. NaN overlaps nothing.
struct Bounds {
  double left, top, right, bottom;
};

template <typename T>
Bounds bounds_of(const T* box, int columns) {
  if (columns == 4) return {box[0], box[1], box[2], box[3]};
  const double reach = 0.501 * (double(box[2]) + double(box[3]));
  return {box[0] - reach, box[1] - reach, box[0] + reach, box[1] + reach};
}

bool meet(const Bounds& a, const Bounds& b) {
  return a.left <= b.right && b.left <= a.right && a.top <= b.bottom && b.top <= a.bottom;
}

// One image of a problem.
template <typename T>
class Image {
 public:
  Image(const Problem<T>& p, int64_t image)
      : rule_(p.rule),
        columns_(p.columns),
        count_(p.count),
        object_count_(p.starts[image + 1] - p.starts[image]),
        bands_(clamp<int64_t>(count_ / kLeastBand, 1, kMostBands)),
        anchors_(p.anchors + image * count_ * columns_),
        objects_(p.objects + p.starts[image] * columns_),
        usable_(p.usable ? p.usable + image * count_ : nullptr),
        match_(p.match + image * count_),
        best_(p.best + image * count_),
        band_tops_(bands_ * object_count_) {}

  void assign() const {
    for_bands([&](int64_t band) { match_anchors(band); });
    if (!(rule_.least_claim <= 1)) return;
    const Buffer<int64_t> first_bands(object_count_);
    for (int64_t object = 0; object < object_count_; ++object) {
      int64_t& first = first_bands[object] = 0;
      for (int64_t band = 1; band < bands_; ++band) {
        if (top(band, object) > top(first, object)) first = band;
      }
    }
    for_bands([&](int64_t band) { claim_anchors(band, first_bands); });
  }

 private:
  int64_t start_of(int64_t band) const { return band * count_ / bands_; }
  bool is_usable(int64_t anchor) const { return !usable_ || usable_[anchor]; }
  // An object's best IoU among a band's usable anchors, or -1 if there are none.
  T& top(int64_t band, int64_t object) const { return band_tops_[band * object_count_ + object]; }

  // Neighbouring bands cost alike, and the coarse levels come last, so they go to the threads
  // round-robin.
  template <typename Body>
  void for_bands(const Body& body) const {
    constexpr int64_t kHands = 16;
    const int64_t each = ceil_div(bands_, kHands);
    parallel_for(bands_ > 1 ? kHands * each : 1, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (const int64_t band = i % each * kHands + i / each; band < bands_) body(band);
      }
    });
  }

  void match_anchors(int64_t band) const {
    const int64_t start = start_of(band), width = start_of(band + 1) - start;
    T* __restrict const best = best_ + start;
    int64_t* __restrict const nearest = match_ + start;
    Bounds all = {INFINITY, INFINITY, -INFINITY, -INFINITY};
    bool any_usable = false;
    for (int64_t i = 0; i < width; ++i) {
      best[i] = is_usable(start + i) ? 0 : -1, nearest[i] = 0;
      any_usable |= is_usable(start + i);
      const Bounds b = bounds_of(anchors_ + (start + i) * columns_, columns_);
      all = {lesser(b.left, all.left), lesser(b.top, all.top), greater(b.right, all.right),
             greater(b.bottom, all.bottom)};
    }
    for (int64_t object = 0; object < object_count_; ++object) top(band, object) = any_usable - 1;

    const auto is_near = [&](int64_t object) {
      return meet(all, bounds_of(objects_ + object * columns_, columns_));
    };
    for_rows(band, is_near, [&](int64_t object, const T* ious) {
      T most = top(band, object);
      const auto visit = [&](int64_t i) {
        if (best[i] < 0) return;
        most = greater(ious[i], most);
        if (ious[i] > best[i]) best[i] = ious[i], nearest[i] = object;
      };
      int64_t i = 0;
      for (; i + kLanes<T> <= width; i += kLanes<T>) {
        for (unsigned lanes = bits(load<Vec<T>>(ious + i) > 0); lanes; lanes &= lanes - 1) {
          visit(i + __builtin_ctz(lanes));
        }
      }
      for (; i < width; ++i) visit(i);
      top(band, object) = most;
    });
    for (int64_t i = 0; i < width; ++i) {
      nearest[i] = best[i] < 0 ? kLeftOut : match_of(rule_, object_count_ > 0, best[i], nearest[i]);
    }
  }

  // Of the objects that claim one anchor, the last wins.
  void claim_anchors(int64_t band, const int64_t* first_bands) const {
    const int64_t start = start_of(band), width = start_of(band + 1) - start;
    const auto claims_here = [&](int64_t object) {
      const T here = top(band, object);
      if (here < 0 || here < rule_.least_claim) return false;
      return rule_.claims_all ? here == top(first_bands[object], object)
                              : band == first_bands[object];
    };
    for_rows(band, claims_here, [&](int64_t object, const T* ious) {
      const T wanted = top(band, object);
      for (int64_t i = 0; i < width; ++i) {
        if (ious[i] != wanted || !is_usable(start + i)) continue;
        match_[start + i] = object + 1;
        if (!rule_.claims_all) return;
      }
    });
  }

  // Calls visit(object, its IoUs with the band's anchors) for each chosen object, in order.
  template <typename Chosen, typename Visit>
  void for_rows(int64_t band, const Chosen& chosen, const Visit& visit) const {
    const int64_t start = start_of(band), width = start_of(band + 1) - start;
    // For a matrix with fewer columns than lanes the rotated IoU kernel takes another code path,
    // which may round differently. Such a matrix is therefore computed whole, as the assigner
    // would.
    const bool whole = width < kLanes<T>;
    const int64_t block =
        whole ? object_count_ : lesser(ceil_div(kBlockPairs, width), object_count_);
    const Buffer<int64_t> numbers(block);
    const Buffer<T> boxes(block * columns_), ious(block * width);
    for (int64_t object = 0; object < object_count_;) {
      int64_t rows = 0;
      for (; object < object_count_ && rows < block; ++object) {
        if (!whole && !chosen(object)) continue;
        __builtin_memcpy(boxes + rows * columns_, objects_ + object * columns_,
                         columns_ * sizeof(T));
        numbers[rows++] = object;
      }
      if (rows > 0) overlaps(boxes, rows, anchors_ + start * columns_, width, ious);
      for (int64_t row = 0; row < rows; ++row) {
        if (!whole || chosen(numbers[row])) visit(numbers[row], ious + row * width);
      }
    }
  }

  void overlaps(const T* boxes, int64_t rows, const T* anchors, int64_t width, T* ious) const {
    // Calls the IoU kernel itself: the compiler might round an inlined copy differently.
    if (columns_ == 5)
      return iou::cpu<kIsa, T>({boxes, anchors, rows, width, 1, false, false, ious});
    for (int64_t i = 0; i < width; i += kLanes<T>) {
      const int lanes = int(lesser<int64_t>(kLanes<T>, width - i));
      Upright<Vec<T>> group = {};
      for (int lane = 0; lane < lanes; ++lane) {
        set_lane<Upright, T>(group, lane, make_upright(anchors + 4 * (i + lane)));
      }
      for (int64_t row = 0; row < rows; ++row) {
        const Upright<T> box = make_upright(boxes + 4 * row);
        const Vec<T> values = upright_overlap<T, Vec<T>>(
            {splat(box.left), splat(box.top), splat(box.right), splat(box.bottom), splat(box.area)},
            group);
        T* const to = ious + row * width + i;
        lanes == kLanes<T> ? store(to, values)
                           : void(__builtin_memcpy(to, &values, lanes * sizeof(T)));
      }
    }
  }

  const Rule<T> rule_;
  const int columns_;
  const int64_t count_, object_count_, bands_;
  const T *const anchors_, *const objects_;
  const bool* const usable_;
  int64_t* const match_;
  T* const best_;
  const Buffer<T> band_tops_;
};

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  for (int64_t image = 0; image < p.images; ++image) Image<T>(p, image).assign();
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::assign
