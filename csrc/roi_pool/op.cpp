#include "common/roi_op.h"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

void forward(const Call& call, ShapeWords shape, Data rois, Pyramid pyramid, Data output,
             bool rounded, Data cells) {
  const Shape s = checked_shape(call, shape, rois);
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_forward<isa.value, decltype(zero)>({s, rois, pyramid, output}, rounded, cells);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::forward({s, rois, pyramid, output}, rounded, cells, stream);
      });
}

void backward(const Call& call, ShapeWords shape, Data rois, Pyramid pyramid, Data grad,
              bool ordered, Data cells, Data room) {
  const Shape s = checked_shape(call, shape, rois);
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_backward<isa.value, decltype(zero)>({s, rois, pyramid, grad, ordered}, cells);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::backward({s, rois, pyramid, grad, ordered}, cells, room, stream);
      });
}

}  // namespace

MMEXT_ENTRY(roi_pool, forward)
MMEXT_ENTRY(roi_pool_backward, backward)

}  // namespace mmext::roi::pool
