// Boxes are processed a batch at a time, best first, with two launches for each and no host
// synchronisation. The whole device compares the batch with the boxes kept so far and with itself;
// one block then decides. Memory is an entry per box and one batch's mask, never N x N.
#include "common/cuda.cuh"
#include "common/geometry.h"
#include "common/polygon.h"
#include "nms/kernel.h"
#include "nms/math.h"

namespace mmext::nms {
namespace {

using gpu::kWarp;

constexpr int kBatch = 1024;
constexpr int kWords = kBatch / kWarp;
// The host does not know how many boxes are kept, and blocks beyond that number only exit.
constexpr int64_t kMostTiles = 4096;

template <typename Record>
struct Entry {
  Record record;
  int64_t row, label;
};

struct Verdicts {
  // Bit j of [w][i]: the batch's box 32 w + j comes before its box i, and would suppress it.
  unsigned hit_by[kWords][kBatch];
  unsigned suppressed[kBatch];  // by a box from an earlier batch
};

template <typename T, typename Record>
struct Job {
  DeviceProblem<T> p;
  Verdicts* verdicts;
  // By rank. Kept entries move to the front, over those that are already decided.
  Entry<Record>* entries;
  int64_t first;
  int size;
};

template <typename T>
MMEXT_DEVICE void describe(const DeviceProblem<T>& p, int64_t row, Frame<T>& frame) {
  frame = make_frame(p.boxes + 5 * row, p.turn);
}
template <typename T>
MMEXT_DEVICE void describe(const DeviceProblem<T>& p, int64_t row, Extent<T>& extent) {
  extent = make_extent(p.boxes + 4 * row, p.offset);
}
template <typename T>
MMEXT_DEVICE void describe(const DeviceProblem<T>& p, int64_t row, QuadBounds<T>& quad) {
  quad = make_quad_bounds(p.boxes + 8 * row);
}

// An IoU that is not above the threshold may come out as any number that is not.
template <typename T>
MMEXT_DEVICE T iou_of(const DeviceProblem<T>& p, const Entry<Frame<T>>& a,
                      const Entry<Frame<T>>& b) {
  return overlap(a.record, b.record, p.boxes + 5 * a.row, p.boxes + 5 * b.row, p.turn, false,
                 p.threshold);
}
template <typename T>
MMEXT_DEVICE T iou_of(const DeviceProblem<T>&, const Entry<Extent<T>>& a,
                      const Entry<Extent<T>>& b) {
  return extents_meet(a.record, b.record) ? extent_overlap(a.record, b.record) : T(0);
}
template <typename T>
MMEXT_DEVICE T iou_of(const DeviceProblem<T>& p, const Entry<QuadBounds<T>>& a,
                      const Entry<QuadBounds<T>>& b) {
  if (!envelopes_meet(a.record.envelope, b.record.envelope)) return 0;
  if (quad_iou_at_most(a.record, b.record, p.threshold)) return 0;
  return poly::quad_overlap<double>(p.boxes + 8 * a.row, p.boxes + 8 * b.row, false);
}

template <typename T>
struct KeyJob {
  const T* scores;
  int64_t count;
  SignedKey<T>* keys;
};

template <typename T>
__global__ void keys_kernel(const KeyJob<T> job) {
  for (int64_t i = gpu::first_item(); i < job.count; i += gpu::item_stride()) {
    job.keys[i] = SignedKey<T>(rank_key(job.scores[i]) ^ kSignBit<T>);
  }
}

template <typename T, typename Record>
__global__ void prepare_kernel(const Job<T, Record> job) {
  const DeviceProblem<T>& p = job.p;
  for (int64_t i = gpu::first_item(); i < p.count; i += gpu::item_stride()) {
    Entry<Record> entry;
    entry.row = p.order[i];
    entry.label = p.labels ? p.labels[entry.row] : 0;
    describe(p, entry.row, entry.record);
    job.entries[i] = entry;
    if (i < kBatch) job.verdicts->suppressed[i] = 0;
    if (i == 0) *p.kept_count = 0;
  }
}

// A tile is a block's worth of the batch against 32 others: first kept boxes, then the batch's own.
template <typename T, typename Record>
__global__ void compare_kernel(const Job<T, Record> job) {
  Entry<Record>* const others = gpu::shared<Entry<Record>>();
  const int64_t kept = *job.p.kept_count, kept_words = ceil_div(kept, kWarp);
  const int64_t parts = ceil_div(job.size, blockDim.x);
  const int64_t tiles = parts * (kept_words + ceil_div(job.size, kWarp));
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const bool own = tile / parts >= kept_words;
    const int64_t word = tile / parts - (own ? kept_words : 0), start = word * kWarp;
    const int count = int(lesser<int64_t>(kWarp, (own ? job.size : kept) - start));
    if (int(threadIdx.x) < count) {
      others[threadIdx.x] = job.entries[(own ? job.first : 0) + start + threadIdx.x];
    }
    __syncthreads();
    const int i = int(tile % parts) * blockDim.x + threadIdx.x;
    if (i < job.size) {
      // Another block may set this at any moment. Seeing it only saves work.
      unsigned* const suppressed = job.verdicts->suppressed + i;
      const bool done = *static_cast<volatile unsigned*>(suppressed) != 0;
      const int rivals = done ? 0 : own ? int(clamp<int64_t>(i - start, 0, count)) : count;
      const Entry<Record> mine = job.entries[job.first + i];
      unsigned hits = 0;
      for (int j = 0; j < rivals && (own || !hits); ++j) {
        if (mine.label == others[j].label && iou_of(job.p, mine, others[j]) > job.p.threshold) {
          hits |= 1u << j;
        }
      }
      if (own) job.verdicts->hit_by[word][i] = hits;
      if (!own && hits) atomicOr(suppressed, 1u);
    }
    __syncthreads();
  }
}

// One block, with a thread per box of the batch. Its warps decide in turn.
template <typename T, typename Record>
__global__ void __launch_bounds__(kBatch) decide_kernel(const Job<T, Record> job) {
  unsigned* const kept_bits = gpu::shared<unsigned>();
  const int i = threadIdx.x, warp = i / kWarp, lane = i % kWarp, warps = blockDim.x / kWarp;
  const int64_t kept_before = *job.p.kept_count;
  bool alive = i < job.size && !job.verdicts->suppressed[i];
  unsigned hit_by[kWords];
#pragma unroll
  for (int w = 0; w < kWords; ++w) hit_by[w] = alive && w <= warp ? job.verdicts->hit_by[w][i] : 0;

#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    if (w >= warps) break;
    if (w == warp) {
      // A lane depends only on lower lanes, so each round finally decides at least one more lane.
      unsigned kept = 0, before;
      do {
        before = kept;
        kept = __ballot_sync(gpu::kWholeWarp, alive && !(hit_by[w] & before));
      } while (kept != before);
      if (lane == 0) kept_bits[w] = kept;
    }
    __syncthreads();
    alive = alive && !(hit_by[w] & kept_bits[w]);
  }

  int64_t position = kept_before + __popc(kept_bits[warp] & ((1u << lane) - 1));
  for (int w = 0; w < warp; ++w) position += __popc(kept_bits[w]);
  const Entry<Record> mine = job.entries[job.first + lesser(i, job.size - 1)];
  __syncthreads();  // Every entry is read before any is overwritten.
  if (alive) {
    job.entries[position] = mine;
    job.p.kept[position] = mine.row;
  }
  job.verdicts->suppressed[i] = 0;
  if (i == job.size - 1) *job.p.kept_count = position + alive;
}

template <typename T, typename Record>
void run(const DeviceProblem<T>& p, gpu::Stream stream) {
  Verdicts* const verdicts = static_cast<Verdicts*>(p.workspace);
  Job<T, Record> job = {p, verdicts, reinterpret_cast<Entry<Record>*>(verdicts + 1), 0, 0};
  gpu::launch("nms", prepare_kernel<T, Record>, gpu::thread_per_item(p.count), stream, job);
  for (; job.first < p.count; job.first += kBatch) {
    job.size = int(lesser<int64_t>(kBatch, p.count - job.first));
    const int64_t tiles = ceil_div(job.size, gpu::kThreads) * ceil_div(job.first + job.size, kWarp);
    gpu::launch("nms", compare_kernel<T, Record>,
                {lesser(tiles, kMostTiles), gpu::kThreads, kWarp * sizeof(Entry<Record>)}, stream,
                job);
    gpu::launch("nms", decide_kernel<T, Record>,
                {1, gpu::whole_warps(job.size), kWords * sizeof(unsigned)}, stream, job);
  }
}

}  // namespace

template <typename T>
void cuda_rank_keys(const T* scores, int64_t count, SignedKey<T>* keys, gpu::Stream stream) {
  gpu::launch("nms", keys_kernel<T>, gpu::thread_per_item(count), stream,
              KeyJob<T>{scores, count, keys});
}

template <typename T>
int64_t cuda_workspace_bytes(int64_t count, Kind kind) {
  const int64_t entry = kind == Kind::kHorizontal ? sizeof(Entry<Extent<T>>)
                        : kind == Kind::kRotated  ? sizeof(Entry<Frame<T>>)
                                                  : sizeof(Entry<QuadBounds<T>>);
  return sizeof(Verdicts) + count * entry;
}

template <typename T>
void cuda(const DeviceProblem<T>& p, gpu::Stream stream) {
  if (p.kind == Kind::kHorizontal) return run<T, Extent<T>>(p, stream);
  if (p.kind == Kind::kRotated) return run<T, Frame<T>>(p, stream);
  run<T, QuadBounds<T>>(p, stream);
}

template void cuda_rank_keys(const float*, int64_t, int32_t*, gpu::Stream);
template void cuda_rank_keys(const double*, int64_t, int64_t*, gpu::Stream);
template int64_t cuda_workspace_bytes<float>(int64_t, Kind);
template int64_t cuda_workspace_bytes<double>(int64_t, Kind);
template void cuda(const DeviceProblem<float>&, gpu::Stream);
template void cuda(const DeviceProblem<double>&, gpu::Stream);

}  // namespace mmext::nms
