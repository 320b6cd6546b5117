#include "common/roi_op.h"
#include "roi_align/kernel.h"

namespace mmext::roi::align {
namespace {

// `points` is null for the mean. Only a GPU takes `regions`: room for a Region for each RoI.
void forward(const Call& call, ShapeWords shape, Data rois, Data input, Data output, double scale,
             int64_t ratio, bool aligned, bool clockwise, Data points, Data regions) {
  const Shape s = checked_shape(call, shape, rois);
  const Settings settings = {scale, ratio, aligned, clockwise};
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_forward<isa.value, decltype(zero)>({s, rois, input, output}, settings, points);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::forward({s, rois, input, output}, settings, points, regions, stream);
      });
}

void backward(const Call& call, ShapeWords shape, Data rois, Data grad, Data sums, bool ordered,
              double scale, int64_t ratio, bool aligned, bool clockwise, Data points,
              Data regions) {
  const Shape s = checked_shape(call, shape, rois);
  const Settings settings = {scale, ratio, aligned, clockwise};
  dispatch(
      call,
      [&](auto isa, auto zero) {
        cpu_backward<isa.value, decltype(zero)>({s, rois, grad, sums, ordered}, settings, points);
      },
      [&](auto stream, auto zero) {
        Cuda<decltype(zero)>::backward({s, rois, grad, sums, ordered}, settings, points, regions,
                                       stream);
      });
}

int64_t region_bytes(const Call&) { return sizeof(Region); }

}  // namespace

MMEXT_ENTRY(roi_align, forward)
MMEXT_ENTRY(roi_align_backward, backward)
MMEXT_ENTRY(roi_align_region_bytes, region_bytes)

}  // namespace mmext::roi::align
