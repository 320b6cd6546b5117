// F(4x4, 3x3) of Lavin and Gray (2016). A tile of 6x6 input cells and a filter are evaluated at 6x6
// points, multiplied there, and turned into 4x4 output cells: 36 products in place of 144.
#pragma once

#include "common/scalar.h"

namespace mmext::winograd {
namespace {

constexpr int kOut = 4, kIn = 6, kPoints = kIn * kIn;
// The interpolation points, with infinity as the sixth. Their powers stay small, and so does the
// rounding.
constexpr double kAt[kIn - 1] = {0, 1, -1, 0.5, -2};

// Takes kTerms values along one axis to the six points.
template <int kTerms>
struct Matrix {
  double at[kIn][kTerms];
};

// Row i has the powers of point i; with `divided`, over its distances from the other points.
template <int kTerms>
constexpr Matrix<kTerms> powers(bool divided) {
  Matrix<kTerms> matrix{};
  for (int i = 0; i < kIn - 1; ++i) {
    double value = 1;
    for (int j = 0; j < kIn - 1; ++j) value /= divided && j != i ? kAt[i] - kAt[j] : 1;
    for (int term = 0; term < kTerms; ++term, value *= kAt[i]) matrix.at[i][term] = value;
  }
  matrix.at[kIn - 1][kTerms - 1] = 1;
  return matrix;
}

// Row i has the coefficients of the polynomial whose roots are the finite points but i.
constexpr Matrix<kIn> vanishing() {
  Matrix<kIn> matrix{};
  for (int i = 0; i < kIn; ++i) {
    double* row = matrix.at[i];
    row[0] = 1;
    for (int j = 0; j < kIn - 1; ++j) {
      if (j == i) continue;
      for (int term = kIn - 1; term >= 0; --term) {
        row[term] = (term ? row[term - 1] : 0) - kAt[j] * row[term];
      }
    }
  }
  return matrix;
}

constexpr Matrix<kIn> kOfInput = vanishing();
constexpr Matrix<3> kOfFilter = powers<3>(true);
constexpr Matrix<kOut> kOfOutput = powers<kOut>(false);

// Applies weight(row, column) along both axes of the square that read(y, x) gives, and hands the
// result to write(y, x, value). Unrolled, the weights are constants and the zeros cost nothing.
template <int kRows, int kColumns, typename T, typename Weight, typename Read, typename Write>
MMEXT_INLINE void transform(const Weight& weight, const Read& read, const Write& write) {
  using V = decltype(read(0, 0));
  const auto dot = [&](int row, const V* values) __attribute__((always_inline)) {
    V sum = -V{};  // Adding to minus zero changes nothing, so the compiler leaves it out.
#pragma GCC unroll 6
    for (int i = 0; i < kColumns; ++i) {
      if (weight(row, i) != 0) sum += T(weight(row, i)) * values[i];
    }
    return sum;
  };
  V half[kRows][kColumns];
  for (int y = 0; y < kColumns; ++y) {
    V line[kColumns];
#pragma GCC unroll 6
    for (int x = 0; x < kColumns; ++x) line[x] = read(y, x);
#pragma GCC unroll 6
    for (int x = 0; x < kRows; ++x) half[x][y] = dot(x, line);
  }
  for (int x = 0; x < kRows; ++x) {
#pragma GCC unroll 6
    for (int y = 0; y < kRows; ++y) write(y, x, dot(y, half[x]));
  }
}

template <typename T, int kTerms, typename Read, typename Write>
MMEXT_INLINE void to_points(const Matrix<kTerms>& matrix, const Read& read, const Write& write) {
  transform<kIn, kTerms, T>([&](int point, int term) { return matrix.at[point][term]; }, read,
                            [&](int y, int x, auto value) { write(y * kIn + x, value); });
}

template <typename T, int kTerms, typename Read, typename Write>
MMEXT_INLINE void from_points(const Matrix<kTerms>& matrix, const Read& read, const Write& write) {
  transform<kTerms, kIn, T>([&](int term, int point) { return matrix.at[point][term]; },
                            [&](int y, int x) { return read(y * kIn + x); }, write);
}

}  // namespace
}  // namespace mmext::winograd
