// Runs a grid on the host, with a fiber for each CUDA thread, in ways that a GPU is free to:
//
// - blocks run in shuffled order, and there are often fewer than were asked for;
// - a thread, picked at random, runs as far as it can before any other moves;
// - shared memory starts as all ones (NaN in every floating type), in an allocation of its exact
//   size, so that AddressSanitizer sees a step past it.
//
// A barrier that only part of a block or warp reaches ends the process with a message.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace mmext::gpu {
unsigned char (*block_memory)[];
}

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10, kStackBytes = 256 << 10;

// Switches use the compiler's own setjmp: swapcontext makes a system call, 50 times as slow.
struct Context {
  void* registers[5];
};

struct Warp {
  unsigned arrived = 0, round = 0;
  // A lane can be one exchange ahead of another, but not two.
  uint64_t values[2][kWarp];
};

Context scheduler, fibers[kMostThreads];
unsigned fiber_count = 0, at_barrier, finished;
std::vector<unsigned> runnable;
std::vector<Warp> warps;
const std::function<void()>* current_body;
std::mt19937 random_bits(0);
std::mutex device;
int64_t launches = 0;
bool capturing = false;

__attribute__((noinline)) void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

__attribute__((noinline)) void swap(Context& from, Context& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

void wait() { swap(fibers[threadIdx.x], scheduler); }

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "CUDA on the host: %s, in block %u\n", what, blockIdx.x);
  std::abort();
}

void fiber_main() {
  for (;;) {
    wait();
    (*current_body)();
    ++finished;
  }
}

__attribute__((noinline)) void add_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = fiber_count++;
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

void release(unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; ++i) runnable.push_back(i);
}

void run_block(size_t shared_bytes) {
  std::vector<unsigned char> memory(shared_bytes, 0xff);
  mmext::gpu::block_memory = reinterpret_cast<unsigned char (*)[]>(memory.data());
  warps.assign(blockDim.x / kWarp, {});
  at_barrier = finished = 0;
  release(0, blockDim.x);
  while (!runnable.empty()) {
    std::swap(runnable[random_bits() % runnable.size()], runnable.back());
    threadIdx.x = runnable.back();
    runnable.pop_back();
    swap(scheduler, fibers[threadIdx.x]);
  }
  if (finished != blockDim.x) fail("some threads wait at a barrier that others never reach");
}

}  // namespace

cudaError_t run_grid(dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& body) {
  if (grid.x == 0 || block.x == 0 || block.x > kMostThreads || block.x % kWarp != 0 ||
      shared_bytes > kMostSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard lock(device);
  ++launches;
  while (fiber_count < block.x) add_fiber();
  current_body = &body;
  blockDim = block;
  const unsigned sizes[] = {grid.x, 1, unsigned(1 + random_bits() % grid.x)};
  gridDim.x = sizes[random_bits() % 3];
  std::vector<unsigned> order(gridDim.x);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_bits);
  for (const unsigned index : order) {
    blockIdx.x = index;
    run_block(shared_bytes);
  }
  return cudaSuccess;
}

const uint64_t* exchange(unsigned mask, uint64_t mine) {
  if (mask != 0xffffffffu) fail("only whole warps are modelled");
  Warp& warp = warps[threadIdx.x / kWarp];
  uint64_t* const values = warp.values[warp.round % 2];
  values[threadIdx.x % kWarp] = mine;
  if (++warp.arrived == kWarp) {
    warp.arrived = 0;
    ++warp.round;
    release(threadIdx.x / kWarp * kWarp, kWarp);
  }
  wait();
  return values;
}

}  // namespace shim

void __syncthreads() {
  if (++shim::at_barrier == blockDim.x) {
    shim::at_barrier = 0;
    shim::release(0, blockDim.x);
  }
  shim::wait();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = shim::capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// For tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" int64_t shim_launches() { return shim::launches; }
extern "C" void shim_set_capturing(bool on) { shim::capturing = on; }
#pragma GCC visibility pop
