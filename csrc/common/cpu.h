// Helpers shared by the CPU kernels of every instruction set. common/op.cpp defines it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mmext {

enum class Isa { kBaseline, kAvx2, kAvx512 };

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end);

// Splits [0, count) among torch's threads, in ranges of at least `grain`.
void run_parallel(int64_t count, int64_t grain, RangeFunction function, const void* context);

// Transposes each of `count` dense matrices.
template <Isa, typename T>
void cpu_transpose(const T* from, int64_t count, int64_t rows, int64_t columns, T* to);

// Memory aligned for any vector. Throws when there is none.
void* allocate(size_t bytes);
void release(void* memory);

}  // namespace mmext
