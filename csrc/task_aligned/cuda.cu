// A warp takes an object through its image's anchors, with its picks in shared memory, and bids for
// them. Only maxima are taken atomically, so results do not depend on the threads' order. Then a
// block settles each image.
#include "common/cuda.cuh"
#include "task_aligned/math.h"

namespace mmext::aligned {
namespace {

using gpu::kWarp;

constexpr const char* kName = "task_aligned_assign";
constexpr int kLaunchImages = 64;

template <typename T>
struct Job {
  Problem<T> p;
  int64_t first_image, images;
  int64_t starts[kLaunchImages + 1];
};

// The lanes whose picks are good enough take turns.
MMEXT_DEVICE void offer_from_warp(Pick* picks, int size, const Pick& pick) {
  unsigned lanes = __ballot_sync(gpu::kWholeWarp, beats(pick, picks[size - 1]));
  if (lanes) __syncwarp();  // Every lane has read the last pick.
  for (; lanes; lanes &= lanes - 1) {
    if ((lanes & (0 - lanes)) == 1u << threadIdx.x) offer(picks, size, pick);
    __syncwarp();
  }
}

template <typename T>
MMEXT_DEVICE Pick rated(const Problem<T>& p, const Object& o, int64_t anchor) {
  double fields[kAnchorFields];
  read_anchor(p, o, anchor, fields, 1);
  rate<Libm>(p.rule, o.shape, fields);
  return {float(fields[0]), float(fields[1]), anchor};
}

// A block is one warp.
template <typename T>
__global__ void pick_kernel(const Job<T> job) {
  const Problem<T>& p = job.p;
  const int topk = p.rule.topk, lane = threadIdx.x;
  const Pick none = {0, 0, -1};
  Pick* const picks = gpu::shared<Pick>();
  int image = 0;
  for (int64_t number = job.starts[0] + blockIdx.x; number < job.starts[job.images];
       number += gridDim.x) {
    while (number >= job.starts[image + 1]) ++image;
    const Object o = read_object(p, number);
    const int64_t first = (job.first_image + image) * p.count;
    const int64_t end = o.is_sound ? first + p.count : first;
    for (int i = lane; i < topk; i += kWarp) picks[i] = none;
    __syncwarp();

    for (int64_t anchor = first + lane; anchor - lane < end; anchor += kWarp) {
      const bool wanted = anchor < end && is_candidate(p, o, anchor);
      offer_from_warp(picks, topk, wanted ? rated(p, o, anchor) : none);
    }
    if (picks[0].anchor < 0) {
      Pick nearest = none;
      for (int64_t anchor = first + lane; anchor < end; anchor += kWarp) {
        offer(&nearest, 1, by_distance(p, o, anchor));
      }
      offer_from_warp(picks, 1, nearest);
      if (lane == 0 && picks[0].anchor >= 0) picks[0] = rated(p, o, picks[0].anchor);
    }
    __syncwarp();

    for (int i = lane; i < topk; i += kWarp) {
      const Pick pick = p.ledger.picks[number * topk + i] = picks[i];
      if (pick.anchor >= 0) atomicMax(p.ledger.bids + pick.anchor, bid_of(pick, number));
    }
  }
}

template <typename T>
__global__ void settle_kernel(const Job<T> job) {
  const Problem<T>& p = job.p;
  for (int64_t image = blockIdx.x; image < job.images; image += gridDim.x) {
    const int64_t begin = job.starts[image], end = job.starts[image + 1];
    for (int64_t object = begin + threadIdx.x; object < end; object += blockDim.x) {
      count_kept(p.ledger, p.rule.topk, object);
    }
    __syncthreads();
    if (threadIdx.x == 0) rescue(p.ledger, p.rule.topk, begin, end);
    __syncthreads();
    for (int64_t object = begin + threadIdx.x; object < end; object += blockDim.x) {
      write_positives(p, object, begin);
    }
  }
}

}  // namespace

template <typename T>
void cuda(const Problem<T>& p, gpu::Stream stream) {
  // The images' first objects are passed as kernel arguments, since a copy to the device would
  // synchronise.
  for (int64_t first = 0; first < p.images; first += kLaunchImages) {
    Job<T> job = {p, first, lesser<int64_t>(kLaunchImages, p.images - first), {}};
    for (int i = 0; i <= job.images; ++i) job.starts[i] = p.starts[first + i];
    const int64_t objects = job.starts[job.images] - job.starts[0];
    gpu::launch(kName, pick_kernel<T>, {objects, kWarp, p.rule.topk * sizeof(Pick)}, stream, job);
    gpu::launch(kName, settle_kernel<T>, {job.images, gpu::kThreads}, stream, job);
  }
}

template void cuda(const Problem<float>&, gpu::Stream);
template void cuda(const Problem<double>&, gpu::Stream);

}  // namespace mmext::aligned
