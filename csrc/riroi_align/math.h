// How the orientation channels of a pooled RoI turn with the RoI's angle.
#pragma once

#include <math.h>

#include "common/roi.h"

namespace mmext::roi::invariant {

// Orientation o of the result blends o + first and o + second of the input, both wrapped round.
template <typename A>
struct Turn {
  int first, second;
  A first_weight, second_weight;
};

// The backward pass has the opposite shifts. The angle's sign counts as given, as in MMCV.
template <typename A>
MMEXT_INLINE Turn<A> turn_of(double angle, int orientations, bool backward) {
  double steps = angle * orientations / (2 * M_PI);
  if (!is_finite(steps)) steps = 0;
  const double whole = ::floor(steps);
  const int64_t count = orientations, shift = int64_t(::fmod(whole, double(count)));
  const int64_t sign = backward ? 1 : -1;
  return {int((sign * shift + count) % count), int((sign * (shift - 1) + count) % count),
          A(1 - (steps - whole)), A(steps - whole)};
}

}  // namespace mmext::roi::invariant
