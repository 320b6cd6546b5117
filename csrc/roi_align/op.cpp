#include "common/roi_op.h"
#include "roi_align/kernel.h"

namespace mmext::roi::align {
namespace {

// `points` is null for the mean. Only a GPU takes the workspace `room`: room_bytes() for each RoI.
void forward(const Call& call, ShapeWords shape, Data rois, Pyramid pyramid, Data output,
             int64_t ratio, bool aligned, bool clockwise, Data points, Data room) {
  const Shape s = checked_shape(call, shape, rois);
  const Settings settings = {ratio, aligned, clockwise};
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_forward<isa.value, decltype(zero)>({s, rois, pyramid, output}, settings, points);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::forward({s, rois, pyramid, output}, settings, points, room, stream);
      });
}

void backward(const Call& call, ShapeWords shape, Data rois, Pyramid pyramid, Data grad,
              bool ordered, int64_t ratio, bool aligned, bool clockwise, Data points, Data room) {
  const Shape s = checked_shape(call, shape, rois);
  const Settings settings = {ratio, aligned, clockwise};
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_backward<isa.value, decltype(zero)>({s, rois, pyramid, grad, ordered}, settings,
                                                points);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::backward({s, rois, pyramid, grad, ordered}, settings, points, room,
                                       stream);
      });
}

int64_t room_bytes(const Call&) { return sizeof(Placed); }

}  // namespace

MMEXT_ENTRY(roi_align, forward)
MMEXT_ENTRY(roi_align_backward, backward)
MMEXT_ENTRY(roi_room_bytes, room_bytes)

}  // namespace mmext::roi::align
