#include "common/roi_op.h"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

void forward(const Call& call, ShapeWords shape, Data rois, Data input, Data output, double scale,
             bool rounded, Data cells) {
  const Shape s = checked_shape(call, shape, rois);
  const Settings settings = {scale, rounded};
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_forward<isa.value, decltype(zero)>({s, rois, input, output}, settings, cells);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::forward({s, rois, input, output}, settings, cells, stream);
      });
}

void backward(const Call& call, ShapeWords shape, Data rois, Data grad, Data sums, bool ordered,
              Data cells) {
  const Shape s = checked_shape(call, shape, rois);
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_backward<isa.value, decltype(zero)>({s, rois, grad, sums, ordered}, cells);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::backward({s, rois, grad, sums, ordered}, cells, stream);
      });
}

}  // namespace

MMEXT_ENTRY(roi_pool, forward)
MMEXT_ENTRY(roi_pool_backward, backward)

}  // namespace mmext::roi::pool
