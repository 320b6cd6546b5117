// A thread per row. One whose row has no weight reads no box.
#include "common/cuda.cuh"
#include "gaussian_loss/math.h"

namespace mmext::gaussian {
namespace {

// A row is much work, so small blocks spread few of them over more of the device.
constexpr int kRowThreads = 64;

template <typename T, bool kBackward>
__global__ void loss_kernel(const Problem<T> p) {
  for (int64_t row = gpu::first_item(); row < p.count; row += gpu::item_stride()) {
    if (is_masked(p, row)) {
      write_zeros<kBackward>(p, row, row + 1);
      continue;
    }
    double fields[kFields];
    read_row(p, row, fields, 1);
    compute<Libm, kBackward>(p.rule, fields);
    write_row<kBackward>(p, row, fields, 1);
  }
}

}  // namespace

template <typename T>
void cuda(const Problem<T>& p, gpu::Stream stream) {
  gpu::launch("gaussian_box_loss", p.grad_loss ? loss_kernel<T, true> : loss_kernel<T, false>,
              {ceil_div(p.count, kRowThreads), kRowThreads}, stream, p);
}

template void cuda(const Problem<float>&, gpu::Stream);
template void cuda(const Problem<double>&, gpu::Stream);

}  // namespace mmext::gaussian
