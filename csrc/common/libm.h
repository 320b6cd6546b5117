// Elementary functions of one number. Math that also serves vectors takes this struct, or that of
// series.h, as its template argument `Math`.
#pragma once

#include <math.h>

#include "common/scalar.h"

namespace mmext {

// The unit vector along a line. It may point either way.
template <typename V>
struct Axis {
  V cos, sin;
};

struct Libm {
  MMEXT_INLINE float exp(float x) { return ::expf(x); }
  MMEXT_INLINE double exp(double x) { return ::exp(x); }
  MMEXT_INLINE float log(float x) { return ::logf(x); }
  MMEXT_INLINE double log(double x) { return ::log(x); }
  MMEXT_INLINE float log1p(float x) { return ::log1pf(x); }
  MMEXT_INLINE double log1p(double x) { return ::log1p(x); }
  MMEXT_INLINE double sqrt(double x) { return ::sqrt(x); }
  MMEXT_INLINE Axis<double> axis(double angle) { return {::cos(angle), ::sin(angle)}; }
};

}  // namespace mmext
