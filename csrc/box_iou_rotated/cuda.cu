// A first kernel takes each box's sine and cosine. In the second, a thread keeps one column's box
// in registers and walks down a tile of rows in shared memory, so a warp writes neighbouring
// results.
#include "box_iou_rotated/kernel.h"
#include "common/cuda.cuh"

namespace mmext::iou {
namespace {

constexpr int kRowsPerThread = 8;
constexpr int kMostTileRows = 512;

template <typename T>
struct Job {
  Problem<T> p;
  Frame<T>* frames;  // those of the rows, then those of the columns
  int tile_rows, tile_columns;
  int64_t tiles_across, tiles;
};

template <typename T>
__global__ void aligned_kernel(const Problem<T> p) {
  for (int64_t i = gpu::first_item(); i < p.rows; i += gpu::item_stride()) {
    const T *a = p.first + 5 * i, *b = p.second + 5 * i;
    p.result[i] = overlap(make_frame(a, p.turn), make_frame(b, p.turn), a, b, p.turn, p.over_first);
  }
}

template <typename T>
__global__ void frames_kernel(const Job<T> job) {
  const Problem<T>& p = job.p;
  for (int64_t i = gpu::first_item(); i < p.rows + p.columns; i += gpu::item_stride()) {
    job.frames[i] = make_frame(i < p.rows ? p.first + 5 * i : p.second + 5 * (i - p.rows), p.turn);
  }
}

template <typename T>
__global__ void pairs_kernel(const Job<T> job) {
  const Problem<T>& p = job.p;
  Frame<T>* const row_frames = gpu::shared<Frame<T>>();
  const int rows_at_once = blockDim.x / job.tile_columns;
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const int64_t top = tile / job.tiles_across * job.tile_rows;
    const int64_t column =
        tile % job.tiles_across * job.tile_columns + threadIdx.x % job.tile_columns;
    const int rows = int(lesser<int64_t>(job.tile_rows, p.rows - top));
    for (int i = threadIdx.x; i < rows; i += blockDim.x) row_frames[i] = job.frames[top + i];
    __syncthreads();
    if (column < p.columns) {
      const Frame<T> mine = job.frames[p.rows + column];
      for (int i = threadIdx.x / job.tile_columns; i < rows; i += rows_at_once) {
        p.result[(top + i) * p.columns + column] =
            overlap(row_frames[i], mine, p.first + 5 * (top + i), p.second + 5 * column, p.turn,
                    p.over_first);
      }
    }
    __syncthreads();
  }
}

}  // namespace

template <typename T>
void cuda(const Problem<T>& p, Frame<T>* frames, gpu::Stream stream) {
  constexpr const char* kName = "box_iou_rotated";
  if (p.aligned) {
    return gpu::launch(kName, aligned_kernel<T>, gpu::thread_per_item(p.rows), stream, p);
  }
  // A narrow matrix gets narrow, tall tiles, which leave few threads idle.
  int columns = 1;
  while (columns < lesser<int64_t>(p.columns, gpu::kThreads / 2)) columns *= 2;
  const int rows = lesser(gpu::kThreads / columns * kRowsPerThread, kMostTileRows);
  const int64_t across = ceil_div(p.columns, columns), tiles = ceil_div(p.rows, rows) * across;
  const Job<T> job = {p, frames, rows, columns, across, tiles};
  gpu::launch(kName, frames_kernel<T>, gpu::thread_per_item(p.rows + p.columns), stream, job);
  gpu::launch(kName, pairs_kernel<T>, {tiles, gpu::kThreads, rows * sizeof(Frame<T>)}, stream, job);
}

template void cuda(const Problem<float>&, Frame<float>*, gpu::Stream);
template void cuda(const Problem<double>&, Frame<double>*, gpu::Stream);

}  // namespace mmext::iou
