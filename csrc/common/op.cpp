#include "common/op.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace mmext {
namespace {

constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};

// The widest variant that this CPU can run. The test is on the build's flags for that variant.
Isa widest_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
#ifndef MMEXT_AVX512_ON_AVX2
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kAvx512;
#else
  return Isa::kBaseline;
#endif
}

std::atomic<Isa>& chosen_isa() {
  static std::atomic<Isa> isa = [] {
    const std::string torch_choice = at::get_cpu_capability();
    const Isa wanted = torch_choice == "AVX512" ? Isa::kAvx512
                       : torch_choice == "AVX2" ? Isa::kAvx2
                                                : Isa::kBaseline;
    return std::min(wanted, widest_isa());
  }();
  return isa;
}

std::vector<std::string> instruction_sets() {
  return {kIsaNames, kIsaNames + int(widest_isa()) + 1};
}

std::string instruction_set() { return kIsaNames[int(current_isa())]; }

void set_instruction_set(std::string name) {
  const auto names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  MMEXT_EXPECT(found != names.end(), "use_instruction_set", "name",
               "one that this CPU has (" + c10::Join(", ", names) + ")", "'", name, "'");
  chosen_isa() = Isa(found - names.begin());
}

// A large block is often fresh from the system, and the faults at its small pages can take longer
// than the kernel that fills it. The system is free to refuse.
void* with_huge_pages(void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes >= 2 * kPage) {
    const auto start = reinterpret_cast<uintptr_t>(memory);
    const uintptr_t first = (start + kPage - 1) / kPage * kPage;
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
  return memory;
}

}  // namespace

Isa current_isa() { return chosen_isa().load(std::memory_order_relaxed); }

void run_parallel(int64_t count, int64_t grain, RangeFunction function, const void* context) {
  at::parallel_for(0, count, grain,
                   [=](int64_t begin, int64_t end) { function(context, begin, end); });
}

void* allocate(size_t bytes) { return with_huge_pages(c10::alloc_cpu(bytes), bytes); }
void release(void* memory) { c10::free_cpu(memory); }

Tensor new_tensor(at::IntArrayRef sizes, at::TensorOptions options,
                  std::optional<at::MemoryFormat> format) {
  Tensor tensor = at::empty(sizes, options, format);
  if (tensor.is_cpu()) with_huge_pages(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

const Tensor& copy_map(const Tensor& to, const Tensor& from) {
  const bool to_last = is_channels_last(to) && from.is_contiguous();
  const bool to_planar = to.is_contiguous() && is_channels_last(from);
  const auto type = from.scalar_type();
  if (!from.is_cpu() || !(to_last || to_planar) || to.scalar_type() != type ||
      type != compute_type(from)) {
    return to.copy_(from);
  }
  const int64_t channels = from.size(1), cells = from.size(2) * from.size(3);
  with_isa_and_type(type, [&](auto isa, auto zero) {
    using T = decltype(zero);
    cpu_transpose<isa.value>(reading<T>(from), from.size(0), to_last ? channels : cells,
                             to_last ? cells : channels, writing<T>(to));
  });
  return to;
}

std::string type_name(const Tensor& tensor) {
  return "torch." + std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

void expect_floating(const char* op, const char* argument, const Tensor& tensor) {
  const auto type = tensor.scalar_type();
  MMEXT_EXPECT_TYPE(
      type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16, op,
      argument, "float32, float64, float16 or bfloat16", tensor);
}

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  m.def("compiler_version", [] { return std::string(__VERSION__); });
  m.def("instruction_sets", instruction_sets);
  m.def("instruction_set", instruction_set);
  m.def("set_instruction_set", set_instruction_set);
}

}  // namespace mmext
