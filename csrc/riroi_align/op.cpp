// RiRoIAlign is rotated RoIAlign, and then this cyclic shift of the orientation channels.
#include "common/roi_op.h"
#include "riroi_align/kernel.h"

namespace mmext::roi::invariant {
namespace {

void turn(const Call& call, ShapeWords shape, Data rois, int64_t orientations, bool backward,
          Data from, Data to) {
  const Shape s = checked_shape(call, shape, rois);
  const auto problem = [&](auto zero) {
    return Turning<decltype(zero)>{s, rois, int(orientations), backward, from, to};
  };
  dispatch(
      call, [&](auto isa, auto zero) { cpu_turn<isa.value>(problem(zero)); },
      [&](auto stream, auto zero) { cuda_turn(problem(zero), stream); });
}

}  // namespace

MMEXT_ENTRY(riroi_align_turn, turn)

}  // namespace mmext::roi::invariant
