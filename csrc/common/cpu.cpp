#include "common/transpose.h"

namespace mmext {

template <Isa, typename T>
void cpu_transpose(const T* from, int64_t count, int64_t rows, int64_t columns, T* to) {
  // A tile is long on the side that is written, and reads few enough rows to be prefetched.
  constexpr int64_t kTileRows = 32, kTileColumns = 256, kTilesPerThread = 4;
  const int64_t down = ceil_div(rows, kTileRows), across = ceil_div(columns, kTileColumns);
  parallel_for(count * across * down, kTilesPerThread, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t top = tile % down * kTileRows, left = tile / down % across * kTileColumns;
      const int64_t start = tile / (down * across) * rows * columns;
      transpose(from + start + top * columns + left, columns, lesser(kTileRows, rows - top),
                lesser(kTileColumns, columns - left), to + start + left * rows + top, rows);
    }
  });
}

template void cpu_transpose<kIsa>(const float*, int64_t, int64_t, int64_t, float*);
template void cpu_transpose<kIsa>(const double*, int64_t, int64_t, int64_t, double*);

}  // namespace mmext
