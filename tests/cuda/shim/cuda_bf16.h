// Stands in for the toolkit's header. A bfloat16 is held as its bits.
#pragma once

#include <cstdint>

// To the nearest, and ties to even.
inline uint16_t __float2bfloat16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float __bfloat162float(uint16_t bits) {
  return __builtin_bit_cast(float, uint32_t(bits) << 16);
}
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
inline uint16_t __ushort_as_bfloat16(uint16_t bits) { return bits; }
