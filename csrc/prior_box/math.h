// One corner coordinate of a default box. V is double or a vector of doubles.
#pragma once

#include "common/scalar.h"

namespace mmext::prior {

// All lengths are already divided by the image's. `reach` is half a side, negative for x1 and y1.
template <typename V>
MMEXT_INLINE V corner(V cell, V offset, V step, V reach, bool clip) {
  const V value = (cell + offset) * step + reach;
  return clip ? clamp(value, V{}, V{} + 1) : value;
}

}  // namespace mmext::prior
