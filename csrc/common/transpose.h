// Matrix transpose, one square block of SIMD vectors at a time.
#pragma once

#include <utility>

#include "common/vec.h"

namespace mmext {
namespace {

#if defined(__clang__) || __GNUC__ >= 12
#define MMEXT_SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes...)
#else
#define MMEXT_SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, decltype(a < b){lanes...})
#endif

// Swaps the squares of side kSide that lie across the diagonal of each square of twice that side,
// and then does so for half the side.
template <int kSide, typename V, int... kLane>
MMEXT_INLINE void swap_squares(V* rows, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kCount = sizeof...(kLane);
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    if (i & kSide) continue;
    const V a = rows[i], b = rows[i + kSide];
    rows[i] = MMEXT_SHUFFLE(a, b, (kLane & kSide ? kCount + kLane - kSide : kLane));
    rows[i + kSide] = MMEXT_SHUFFLE(a, b, (kLane & kSide ? kCount + kLane : kLane + kSide));
  }
  if constexpr (kSide > 1) swap_squares<kSide / 2>(rows, lanes);
}

#undef MMEXT_SHUFFLE

// to[j * to_stride + i] = from[i * from_stride + j], for `rows` values of i and `columns` of j.
template <typename From, typename To>
void transpose(const From* from, int64_t from_stride, int64_t rows, int64_t columns, To* to,
               int64_t to_stride) {
  constexpr int kSide = kLanes<From>;
  if (rows < kSide || columns < kSide) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i) to[j * to_stride + i] = To(from[i * from_stride + j]);
    }
    return;
  }
  // The last square of a row or a column overlaps the one before it.
  for (int64_t left = 0; left < columns; left += kSide) {
    const int64_t j = lesser(left, columns - kSide);
    for (int64_t top = 0; top < rows; top += kSide) {
      const int64_t i = lesser(top, rows - kSide);
      Vec<From> square[kSide];
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k) square[k] = load<Vec<From>>(from + (i + k) * from_stride + j);
      swap_squares<kSide / 2>(square, std::make_integer_sequence<int, kSide>{});
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k) {
        store(to + (j + k) * to_stride + i, __builtin_convertvector(square[k], Vec<To, kSide>));
      }
    }
  }
}

}  // namespace
}  // namespace mmext
