// libm.h for vectors, of which the C library has no portable forms. These are series, good to a few
// units in the last place on the ranges that are stated.
#pragma once

#include "common/libm.h"
#include "common/vec.h"

namespace mmext {
namespace {

template <typename T>
struct Series {
  using V = Vec<T>;
  static constexpr bool kSingle = sizeof(T) == sizeof(float);

  // For x up to 0. A result too small to be a normal number is zero.
  MMEXT_INLINE V exp(V x) {
    using Bits = decltype(x < x);
    constexpr int kFraction = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
    constexpr T kLeast = kSingle ? -87 : -708;
    // Adding this leaves a number's nearest integer, with the bias, in the sum's lowest bits.
    constexpr T kRounder = T(3 * (int64_t(1) << (kFraction - 1)) + kBias);
    // ln 2 in two parts. The first is short, so its multiples are exact.
    constexpr T kHigh = 0.693145751953125, kLow = 1.42860682030941723212e-6;
    const V bounded = greater(splat(kLeast), x), rounded = bounded * T(M_LOG2E) + kRounder;
    const V n = rounded - kRounder, r = bounded - n * kHigh - n * kLow;
    V sum = splat(T(1));
#pragma GCC unroll 16
    for (int k = kSingle ? 7 : 13; k > 0; --k) sum = 1 + sum * (r * (T(1) / k));
    return x < kLeast ? V{} : sum * V((Bits(rounded) & (2 * kBias + 1)) << kFraction);
  }

  // For x from 0 to 1: twice the inverse hyperbolic tangent of x / (2 + x).
  MMEXT_INLINE V log1p(V x) {
    const V s = x / (2 + x), square = s * s;
    V sum = {};
#pragma GCC unroll 17
    for (int k = kSingle ? 13 : 33; k > 0; k -= 2) sum = T(2) / k + sum * square;
    return sum * s;
  }

  // For positive, normal doubles. Near 1, the last place is that of 1. Infinity gives NaN.
  MMEXT_INLINE V log(V x) {
    static_assert(!kSingle);
    using Bits = decltype(x < x);
    // An integer in the fraction of 2^52 is added to it, which converts it on any instruction set.
    const V exponent = V(Bits(x) >> 52 | Bits(splat(0x1p52))) - (0x1p52 + 1023);
    const V fraction = V((Bits(x) & ((int64_t(1) << 52) - 1)) | Bits(splat(1.0)));
    return exponent * M_LN2 + log1p(fraction - 1) + (x - x);
  }

  MMEXT_INLINE V sqrt(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = __builtin_sqrt(x[lane]);
    return x;
  }

  // For any doubles.
  MMEXT_INLINE Axis<V> axis(V angle) {
    static_assert(!kSingle);
    // Pi in two parts. The first is short, so its multiples are exact up to kFar.
    constexpr T kHigh = 3.14159265346825122834, kLow = 1.21542010130123844986e-10, kFar = 1e6;
    constexpr T kRounder = 0x3p51;
    const V n = (angle * M_1_PI + kRounder) - kRounder, r = angle - n * kHigh - n * kLow;
    const V square = r * r;
    V cos = splat(T(1)), sin = cos;
#pragma GCC unroll 10
    for (int k = 20; k > 0; k -= 2) {
      cos = 1 - cos * (square * (T(1) / (k * (k - 1))));
      sin = 1 - sin * (square * (T(1) / (k * (k + 1))));
    }
    const Axis<V> near = {cos, sin * r};
    const unsigned far = bits(magnitude(angle) > kFar);
    return __builtin_expect(far != 0, 0) ? with_far_lanes(near, angle, far) : near;
  }

 private:
  __attribute__((noinline)) static Axis<V> with_far_lanes(Axis<V> axis, V angle, unsigned lanes) {
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const Axis<T> one = Libm::axis(angle[lane]);
      axis.cos[lane] = one.cos, axis.sin[lane] = one.sin;
    }
    return axis;
  }
};

}  // namespace
}  // namespace mmext
