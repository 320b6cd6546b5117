// A single-threaded matrix product for tiles that are already in cache.
//
// A BLAS would not do: its sums change order with the thread count, and it cannot start on a tile
// as soon as that is sampled. Here each element is summed in an order that the depth alone decides.
#pragma once

#include "common/vec.h"

namespace mmext {
namespace {

// A block of the result is kBlockRows by two vectors, and stays in registers.
constexpr int kBlockRows = kIsa == Isa::kAvx512 ? 12 : 6;
template <typename T>
constexpr int kPanelWidth = 2 * kLanes<T>;
// A panel of this depth stays in the first-level cache while the rows pass over it.
constexpr int64_t kPanelDepth = kIsa == Isa::kAvx512 ? 128 : 256;
// Panels are used in memory order. While one is in use, each block of rows prefetches part of the
// next: this many bytes a step, so that 96 rows prefetch it all.
constexpr int64_t kPrefetchStep = 2 * kVectorBytes * kBlockRows / 96;

template <typename T>
struct Strided {
  const T* data;
  int64_t row_stride, column_stride;
};

// The elements that a depth x width matrix takes when packed.
template <typename T>
int64_t packed_size(int64_t depth, int64_t width) {
  return ceil_div(width, kPanelWidth<T>) * kPanelWidth<T> * depth;
}

// Packs a depth x width matrix as panels of [depth][kPanelWidth], the last one padded with zeros.
template <typename T>
void pack(Strided<T> b, int64_t depth, int64_t width, T* to) {
  for (int64_t first = 0; first < width; first += kPanelWidth<T>) {
    const int64_t used = lesser<int64_t>(kPanelWidth<T>, width - first);
    for (int64_t k = 0; k < depth; ++k, to += kPanelWidth<T>) {
      const T* from = b.data + k * b.row_stride + first * b.column_stride;
      if (b.column_stride == 1 && used == kPanelWidth<T>) {
        __builtin_memcpy(to, from, kPanelWidth<T> * sizeof(T));
      } else {
        for (int j = 0; j < used; ++j) to[j] = from[j * b.column_stride];
        for (int j = used; j < kPanelWidth<T>; ++j) to[j] = 0;
      }
    }
  }
}

template <int kRows, typename T>
__attribute__((noinline)) void multiply_block(Strided<T> a, const T* panel, int64_t depth,
                                              int64_t width, T* c, int64_t c_stride, bool add,
                                              const char* upcoming) {
  using V = Vec<T>;
  V left[kRows], right[kRows];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) left[i] = right[i] = V{};
  const T* column = a.data;
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    __builtin_prefetch(c + i * c_stride, 1, 2);
    __builtin_prefetch(c + i * c_stride + kPanelWidth<T> - 1, 1, 2);
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanelWidth<T>, column += a.column_stride) {
    __builtin_prefetch(upcoming + k * kPrefetchStep, 0, 2);
    const V b_left = load<V>(panel), b_right = load<V>(panel + kLanes<T>);
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      const V x = splat(column[i * a.row_stride]);
      left[i] += x * b_left;
      right[i] += x * b_right;
    }
  }
  if (width == kPanelWidth<T>) {
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i, c += c_stride) {
      store(c, add ? load<V>(c) + left[i] : left[i]);
      store(c + kLanes<T>, add ? load<V>(c + kLanes<T>) + right[i] : right[i]);
    }
    return;
  }
  T block[kRows][kPanelWidth<T>];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    store(block[i], left[i]);
    store(block[i] + kLanes<T>, right[i]);
  }
  for (int i = 0; i < kRows; ++i, c += c_stride) {
    for (int j = 0; j < width; ++j) c[j] = add ? c[j] + block[i][j] : block[i][j];
  }
}

// c = a b, or c += a b with `add`. `a` is rows x depth, and `packed_b` comes from pack().
template <typename T>
void multiply(Strided<T> a, const T* packed_b, int64_t rows, int64_t depth, int64_t width, T* c,
              int64_t c_stride, bool add) {
  for (int64_t j = 0; j < width; j += kPanelWidth<T>) {
    for (int64_t k = 0; k < depth; k += kPanelDepth) {
      const int64_t part = lesser(kPanelDepth, depth - k);
      const T* panel = packed_b + j * depth + k * kPanelWidth<T>;
      const int64_t used = lesser<int64_t>(kPanelWidth<T>, width - j);
      const char* upcoming = reinterpret_cast<const char*>(panel + part * kPanelWidth<T>);
      int64_t i = 0;
      const auto run = [&](auto block, int height) {
        for (; i + height <= rows; i += height, upcoming += part * kPrefetchStep) {
          const T* corner = a.data + i * a.row_stride + k * a.column_stride;
          block(Strided<T>{corner, a.row_stride, a.column_stride}, panel, part, used,
                c + i * c_stride + j, c_stride, add || k > 0, upcoming);
        }
      };
      run(multiply_block<kBlockRows, T>, kBlockRows);
      run(multiply_block<4, T>, 4);
      run(multiply_block<2, T>, 2);
      run(multiply_block<1, T>, 1);
    }
  }
}

}  // namespace
}  // namespace mmext
