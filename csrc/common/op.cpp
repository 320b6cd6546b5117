// The library's build information, and the error handling, allocation and threading of its kernels.
#include "common/op.h"

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace mmext {
namespace {

thread_local char last_error[512];
// It is 0 in a worker thread, so a nested parallel loop runs serially.
thread_local int64_t threads = 0;

// The functions of the OpenMP runtime that torch has loaded. Linking one of our own would start a
// second pool, whose threads would spin while torch's work.
struct {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
} openmp;

struct Loop {
  int64_t count, grain;
  RangeFunction function;
  const void* context;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  std::exception_ptr error = nullptr;
};

void run_share(void* data) {
  Loop& loop = *static_cast<Loop*>(data);
  const int64_t shares = lesser<int64_t>(openmp.team_size(), ceil_div(loop.count, loop.grain));
  const int64_t share = ceil_div(loop.count, shares), begin = openmp.thread_number() * share;
  const int64_t before = threads;
  threads = 0;
  try {
    if (begin < loop.count) loop.function(loop.context, begin, lesser(begin + share, loop.count));
  } catch (...) {
    if (!loop.failed.test_and_set()) loop.error = std::current_exception();
  }
  threads = before;
}

void transpose(const Call& call, Data from, int64_t count, int64_t rows, int64_t columns, Data to) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    cpu_transpose<isa.value, decltype(zero)>(from, count, rows, columns, to);
  });
}

}  // namespace

MMEXT_ENTRY(transpose, transpose)

MMEXT_EXPORT void mmext_use_openmp(decltype(openmp.parallel) parallel, int (*thread_number)(),
                                   int (*team_size)()) {
  openmp = {parallel, thread_number, team_size};
}

MMEXT_EXPORT const char* mmext_last_error() { return last_error; }
MMEXT_EXPORT const char* mmext_compiler_version() { return __VERSION__; }

// The type of device whose tensors the GPU kernels take. Tests build them for the host.
MMEXT_EXPORT const char* mmext_gpu_device_type() {
#ifdef MMEXT_CUDA_ON_HOST
  return "cpu";
#else
  return kHasCuda ? "cuda" : "";
#endif
}

// The widest Isa that this CPU can run. The test is on the build's flags for that variant.
MMEXT_EXPORT int mmext_widest_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return int(Isa::kBaseline);
#ifndef MMEXT_AVX512_ON_AVX2
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) {
    return int(Isa::kAvx2);
  }
#endif
  return int(Isa::kAvx512);
#else
  return int(Isa::kBaseline);
#endif
}

// A large block is often fresh from the system, and its page faults can take longer than the kernel
// that fills it, so this asks for huge pages. The system may refuse.
MMEXT_EXPORT void mmext_advise_huge_pages([[maybe_unused]] void* memory,
                                          [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes < 2 * kPage) return;
  const auto start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

void begin_call(const Call& call) { threads = openmp.parallel ? call.threads : 0; }

void refuse(const char* format, ...) {
  char message[sizeof last_error];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

int64_t note_current_exception() {
  const auto note = [](const char* message, int64_t status) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
  };
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return note(error.what(), kBadArgument);
  } catch (const std::bad_alloc&) {
    return note("mmext: can't allocate memory for a CPU kernel", kFailed);
  } catch (const std::exception& error) {
    return note(error.what(), kFailed);
  }
}

void run_parallel(int64_t count, int64_t grain, RangeFunction function, const void* context) {
  if (count <= 0) return;
  if (threads <= 1 || count <= grain) return function(context, 0, count);
  // Always the whole team, as in torch: GNU OpenMP ends the threads that a smaller one leaves idle.
  Loop loop = {count, grain, function, context};
  openmp.parallel(run_share, &loop, unsigned(threads), 0);
  if (loop.error) std::rethrow_exception(loop.error);
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0 && posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
  mmext_advise_huge_pages(memory, bytes);
  return memory;
}

void release(void* memory) { std::free(memory); }

}  // namespace mmext
