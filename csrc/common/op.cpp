#include "common/op.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <atomic>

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

std::atomic<bool> observing{false};
thread_local bool inside_twin = false;

// An operator that makes its result from nothing runs where its `device` argument says.
c10::DispatchKeySet keys_of_device(const c10::IValue& device) {
  const c10::Device where = device.isDevice() ? device.toDevice() : c10::Device(c10::kCPU);
  return c10::DispatchKeySet(c10::computeDispatchKey(at::kFloat, at::kStrided, where));
}

// Every call passes here, after autograd, autocast and tracing. See mmext/ops/observers.py.
void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  using c10::DispatchKey;
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() == DispatchKey::Undefined) keys = keys_of_device(stack->back());
  const DispatchKey backend = keys.highestPriorityTypeId();
  TORCH_CHECK_NOT_IMPLEMENTED(backend == DispatchKey::CPU || op.hasKernelForDispatchKey(backend),
                              op.schema().name(), " has no kernel for ", backend,
                              " tensors. Move its arguments to the CPU, as dense tensors.");
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (!observing.load(std::memory_order_relaxed) || inside_twin || backend == DispatchKey::Meta) {
    return op.redispatchBoxed(keys, stack);
  }
  struct Inside {
    Inside() { inside_twin = true; }
    ~Inside() { inside_twin = false; }
  } const inside;
  const std::string twin = "mmext_observed" + op.schema().name().substr(sizeof("mmext") - 1);
  c10::Dispatcher::singleton().findSchemaOrThrow(twin.c_str(), "").callBoxed(stack);
}

}  // namespace

Isa current_isa() { return chosen_isa().load(std::memory_order_relaxed); }

void run_parallel(int64_t count, int64_t grain, RangeFunction function, const void* context) {
  at::parallel_for(0, count, grain,
                   [=](int64_t begin, int64_t end) { function(context, begin, end); });
}

void* allocate(size_t bytes) { return c10::alloc_cpu(bytes); }
void release(void* memory) { c10::free_cpu(memory); }

std::string type_name(const Tensor& tensor) {
  return "torch." + std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

void expect_floating(const char* op, const char* argument, const Tensor& tensor) {
  const auto type = tensor.scalar_type();
  MMEXT_EXPECT_TYPE(
      type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16, op,
      argument, "float32, float64, float16 or bfloat16", tensor);
}

void define_op(torch::Library& library, Gradient gradient, const char* schema) {
  using c10::DispatchKey;
  using torch::CppFunction;
  const std::string text = schema, name = text.substr(0, text.find('('));
  library.def(schema, {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(DispatchKey::BackendSelect,
                                             CppFunction::makeFromBoxedFunction<route>()));
  if (gradient == Gradient::kInPython) return;
  library.impl(name.c_str(),
               torch::dispatch(DispatchKey::Autograd,
                               gradient == Gradient::kNone
                                   ? CppFunction::makeFallthrough()
                                   : torch::autograd::autogradNotImplementedFallback()));
}

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  m.def("compiler_version", [] { return std::string(__VERSION__); });
  m.def("instruction_sets", instruction_sets);
  m.def("instruction_set", instruction_set);
  m.def("set_instruction_set", set_instruction_set);
  m.def("set_observing", [](bool on) { observing = on; });
}

}  // namespace mmext
