// A thread keeps one anchor in registers, and its block passes the image's objects through shared
// memory. The same kernel runs up to three times, so an IoU that is computed again is the same to
// the last bit. Only maxima are taken atomically, so results do not depend on the threads' order.
#include <string.h>

#include "assign/math.h"
#include "common/cuda.cuh"
#include "common/geometry.h"

namespace mmext::assign {
namespace {

constexpr int kLaunchImages = 64;

enum class Pass {
  kTops,    // Each object's best IoU.
  kFirsts,  // The first anchor that has it. This is needed only if an object claims just that one.
  kMatches,
};

// One per object. Both fields start at zero and only grow. Non-negative doubles are ordered as
// their bit patterns are, so an integer atomicMax works on them.
struct Record {
  unsigned long long top, anchors_from_first;
};

template <typename T>
struct Job {
  Problem<T> p;
  Record* records;
  Pass pass;
  int64_t first_image, images;
  int64_t starts[kLaunchImages + 1];
};

MMEXT_DEVICE unsigned long long key_of(double iou) {
  unsigned long long key;
  memcpy(&key, &iou, sizeof key);
  return key;
}

// Reading first avoids nearly all atomics. A stale value is too low, and so costs only one more.
MMEXT_DEVICE void raise_to(unsigned long long* record, unsigned long long value) {
  if (value > *record) atomicMax(record, value);
}

template <typename T>
struct Rotated {
  static constexpr int kColumns = 5;
  using Shape = Frame<T>;
  MMEXT_DEVICE Shape make(const T* box) { return make_frame(box, T(1)); }
  MMEXT_DEVICE T iou(const Shape& a, const Shape& b, const T* box_a, const T* box_b) {
    return overlap(a, b, box_a, box_b, T(1), false);
  }
};

template <typename T>
struct Horizontal {
  static constexpr int kColumns = 4;
  using Shape = Upright<T>;
  MMEXT_DEVICE Shape make(const T* box) { return make_upright(box); }
  MMEXT_DEVICE T iou(const Shape& a, const Shape& b, const T*, const T*) {
    const bool parted =
        a.left >= b.right || b.left >= a.right || a.top >= b.bottom || b.top >= a.bottom;
    return parted ? 0 : upright_overlap<T>(a, b);
  }
};

template <typename Shape>
struct Staged {
  Shape shape;
  Record record;
};

template <typename T, typename Kind>
__global__ void assign_kernel(const Job<T> job) {
  const Problem<T>& p = job.p;
  auto* const staged = gpu::shared<Staged<typename Kind::Shape>>();
  const int64_t across = ceil_div(p.count, blockDim.x);
  for (int64_t tile = blockIdx.x; tile < job.images * across; tile += gridDim.x) {
    const int64_t begin = job.starts[tile / across], end = job.starts[tile / across + 1];
    const int64_t number = tile % across * blockDim.x + threadIdx.x;
    const int64_t at = (job.first_image + tile / across) * p.count + lesser(number, p.count - 1);
    const bool is_usable = number < p.count && (!p.usable || p.usable[at]);
    const unsigned long long from_first = p.count - number;
    const T* const box = p.anchors + at * Kind::kColumns;
    const auto mine = Kind::make(box);
    T best = 0;
    int64_t nearest = begin, claimant = -1;

    for (int64_t first = begin; first < end; first += blockDim.x) {
      const int count = int(lesser<int64_t>(blockDim.x, end - first));
      if (int(threadIdx.x) < count) {
        const int64_t object = first + threadIdx.x;
        staged[threadIdx.x] = {Kind::make(p.objects + object * Kind::kColumns),
                               job.records[object]};
      }
      __syncthreads();
      for (int i = 0; is_usable && i < count; ++i) {
        const int64_t object = first + i;
        const T iou = Kind::iou(staged[i].shape, mine, p.objects + object * Kind::kColumns, box);
        if (iou > best) best = iou, nearest = object;
        if (iou < p.rule.least_claim) continue;
        const Record& record = staged[i].record;
        const unsigned long long key = iou > 0 ? key_of(iou) : 0;
        if (job.pass == Pass::kTops) {
          if (key > record.top) raise_to(&job.records[object].top, key);
        } else if (key != record.top) {
          continue;
        } else if (job.pass == Pass::kFirsts) {
          raise_to(&job.records[object].anchors_from_first, from_first);
        } else if (p.rule.claims_all || record.anchors_from_first == from_first) {
          claimant = object;
        }
      }
      __syncthreads();
    }

    if (job.pass != Pass::kMatches || number >= p.count) continue;
    p.best[at] = is_usable ? best : -1;
    p.match[at] = !is_usable      ? kLeftOut
                  : claimant >= 0 ? claimant - begin + 1
                                  : match_of(p.rule, end > begin, best, nearest - begin);
  }
}

template <typename T, typename Kind>
void launch_passes(Job<T> job, gpu::Stream stream) {
  // A block for few anchors still stages many objects at a time, but leaves few SMs idle.
  const int threads = job.images * job.p.count < (1 << 15) ? 64 : gpu::kThreads;
  const gpu::Geometry geometry = {job.images * ceil_div(job.p.count, threads), threads,
                                  threads * sizeof(Staged<typename Kind::Shape>)};
  const bool claims = job.p.rule.least_claim <= 1;
  for (const Pass pass : {Pass::kTops, Pass::kFirsts, Pass::kMatches}) {
    if (pass != Pass::kMatches && !claims) continue;
    if (pass == Pass::kFirsts && job.p.rule.claims_all) continue;
    job.pass = pass;
    gpu::launch("max_iou_assign", assign_kernel<T, Kind>, geometry, stream, job);
  }
}

}  // namespace

template <typename T>
void cuda(const Problem<T>& p, unsigned long long* records, gpu::Stream stream) {
  // The images' first objects are passed as kernel arguments, since a copy to the device would
  // synchronise.
  for (int64_t first = 0; first < p.images; first += kLaunchImages) {
    Job<T> job = {p,
                  reinterpret_cast<Record*>(records),
                  Pass::kTops,
                  first,
                  lesser<int64_t>(kLaunchImages, p.images - first),
                  {}};
    for (int i = 0; i <= job.images; ++i) job.starts[i] = p.starts[first + i];
    p.columns == 5 ? launch_passes<T, Rotated<T>>(job, stream)
                   : launch_passes<T, Horizontal<T>>(job, stream);
  }
}

template void cuda(const Problem<float>&, unsigned long long*, gpu::Stream);
template void cuda(const Problem<double>&, unsigned long long*, gpu::Stream);

}  // namespace mmext::assign
