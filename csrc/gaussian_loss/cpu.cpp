// The rows that have a weight are packed, field by field, so that vectors are full however few
// those are.
#include "common/series.h"
#include "gaussian_loss/math.h"

namespace mmext::gaussian {
namespace {

constexpr int kPacked = 64;
constexpr int64_t kRowsPerThread = 4096;

// Both types share this, which is most of the code. `packed` is [kFields, kPacked].
template <bool kBackward>
__attribute__((noinline)) void compute_packed(const Rule rule, double* packed, int count) {
  using V = Vec<double>;
  for (int first = 0; first < count; first += kLanes<double>) {
    V fields[kFields];
    for (int i = 0; i < kFields; ++i) fields[i] = load<V>(packed + i * kPacked + first);
    compute<Series<double>, kBackward>(rule, fields);
    for (int i = 0; i < (kBackward ? kFields : 1); ++i) {
      store(packed + i * kPacked + first, fields[i]);
    }
  }
}

template <bool kBackward, typename T>
void compute_rows(const Problem<T>& p, int64_t row, int64_t end) {
  alignas(kVectorBytes) double packed[kFields * kPacked] = {};
  int64_t rows[kPacked];
  while (row < end) {
    int count = 0;
    const int64_t first = row;
    // Positives are scattered, so a branch here would be mispredicted at each.
    for (; row < end && count < kPacked; ++row) rows[count] = row, count += !is_masked(p, row);
    if (count < row - first) write_zeros<kBackward>(p, first, row);
    for (int i = 0; i < count; ++i) read_row(p, rows[i], packed + i, kPacked);
    compute_packed<kBackward>(p.rule, packed, count);
    for (int i = 0; i < count; ++i) write_row<kBackward>(p, rows[i], packed + i, kPacked);
  }
}

}  // namespace

template <Isa, typename T>
void cpu(const Problem<T>& p) {
  parallel_for(p.count, kRowsPerThread, [&](int64_t begin, int64_t end) {
    p.grad_loss ? compute_rows<true>(p, begin, end) : compute_rows<false>(p, begin, end);
  });
}

template void cpu<kIsa>(const Problem<float>&);
template void cpu<kIsa>(const Problem<double>&);

}  // namespace mmext::gaussian
