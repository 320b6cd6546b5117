// For all pairs, a first kernel computes each row's and column's envelope and shape. The second has
// a thread per pair, which reads the shapes only if the envelopes intersect. The other tasks have a
// thread per row.
#include "common/cuda.cuh"
#include "polygons/kernel.h"
#include "polygons/math.h"

namespace mmext::poly {
namespace {

// Rows are few and each is much work, so small blocks spread them over more of the device.
constexpr int kRowThreads = 64;

template <typename T, int N>
struct Job {
  using Shape = decltype(make_shape<N>(static_cast<const T*>(nullptr)));
  Pairs<T> p;
  Envelope<T>* envelopes;  // those of the rows, then those of the columns
  Shape* shapes;           // of the rows, unless they are single points
  Quad* quads;             // of the columns, likewise
};

template <typename T, int N>
__global__ void prepare_kernel(const Job<T, N> job) {
  const Pairs<T>& p = job.p;
  for (int64_t i = gpu::first_item(); i < p.rows + p.columns; i += gpu::item_stride()) {
    const T* const xy = i < p.rows ? p.first + 2 * N * i : p.second + 8 * (i - p.rows);
    const Envelope<T> box = i < p.rows ? envelope_of<N>(xy) : envelope_of<4>(xy);
    job.envelopes[i] = box;
    if constexpr (N != 1) {
      if (is_broken(box)) continue;
      if (i < p.rows) {
        job.shapes[i] = make_shape<N>(xy);
      } else {
        job.quads[i - p.rows] = make_quad(xy);
      }
    }
  }
}

template <typename T, int N>
__global__ void pairs_kernel(const Job<T, N> job) {
  const Pairs<T>& p = job.p;
  for (int64_t pair = gpu::first_item(); pair < p.rows * p.columns; pair += gpu::item_stride()) {
    const int64_t i = pair / p.columns, j = pair - i * p.columns;
    T value = 0;
    if (envelopes_meet(job.envelopes[i], job.envelopes[p.rows + j])) {
      if constexpr (N == 1) {
        value = encloses(p.second + 8 * j, point_at(p.first + 2 * i, 0));
      } else {
        const Quad& quad = job.quads[j];
        value = T(overlap(job.shapes[i], quad, edges_of<double>(quad), N == 4 && p.over_first));
      }
    }
    p.result[pair] = value;
  }
}

template <typename Task>
__global__ void each_kernel(const Task task) {
  for (int64_t i = gpu::first_item(); i < task.count; i += gpu::item_stride()) compute(task, i);
}

gpu::Geometry thread_per_row(int64_t count) { return {ceil_div(count, kRowThreads), kRowThreads}; }

template <int N, typename T>
void run_pairs(const char* op, const Pairs<T>& p, void* workspace, gpu::Stream stream) {
  Job<T, N> job = {p, static_cast<Envelope<T>*>(workspace), nullptr, nullptr};
  if (N != 1) {
    job.shapes = reinterpret_cast<typename Job<T, N>::Shape*>(job.envelopes + p.rows + p.columns);
    job.quads = reinterpret_cast<Quad*>(job.shapes + p.rows);
  }
  gpu::launch(op, prepare_kernel<T, N>, thread_per_row(p.rows + p.columns), stream, job);
  gpu::launch(op, pairs_kernel<T, N>, gpu::thread_per_item(p.rows * p.columns), stream, job);
}

}  // namespace

template <typename T>
int64_t cuda_workspace_bytes(const Pairs<T>& p) {
  const int64_t envelopes = (p.rows + p.columns) * sizeof(Envelope<T>);
  if (p.row_points == 1) return envelopes;
  const int64_t shape = p.row_points == 4 ? sizeof(Quad) : sizeof(Hull<kSetPoints>);
  return envelopes + p.rows * shape + p.columns * sizeof(Quad);
}

template <typename T>
void cuda(const Pairs<T>& p, void* workspace, gpu::Stream stream) {
  if (p.row_points == 1) return run_pairs<1>("points_in_polygons", p, workspace, stream);
  if (p.row_points == 4) return run_pairs<4>("box_iou_quadri", p, workspace, stream);
  run_pairs<kSetPoints>("convex_iou", p, workspace, stream);
}

template <typename Task>
void cuda_each(const char* op, const Task& task, gpu::Stream stream) {
  gpu::launch(op, each_kernel<Task>, thread_per_row(task.count), stream, task);
}

#define MMEXT_INSTANTIATE_POLYGONS(T)                                           \
  template int64_t cuda_workspace_bytes(const Pairs<T>&);                       \
  template void cuda(const Pairs<T>&, void*, gpu::Stream);                      \
  template void cuda_each(const char*, const AlignedOverlaps<T>&, gpu::Stream); \
  template void cuda_each(const char*, const Rectangles<T>&, gpu::Stream);      \
  template void cuda_each(const char*, const GeneralizedIous<T>&, gpu::Stream); \
  template void cuda_each(const char*, const BoxIous<T>&, gpu::Stream);         \
  template void cuda_each(const char*, const BoxIouGradients<T>&, gpu::Stream);
MMEXT_INSTANTIATE_POLYGONS(float)
MMEXT_INSTANTIATE_POLYGONS(double)

}  // namespace mmext::poly
