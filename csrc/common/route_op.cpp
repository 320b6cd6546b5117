// The place that every call passes, after autograd, autocast and tracing. It checks the devices,
// has a GPU kernel prove itself before its first use, and hands calls to the observers.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "common/op.h"

#if defined(MMEXT_CUDA) && !defined(MMEXT_CUDA_ON_HOST)
// From torch's stable C interface, which needs none of the toolkit's headers.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
#endif

namespace mmext {
namespace {

using c10::DispatchKey;

std::atomic<bool> observing{false};
// Set while Python runs an operator on route()'s behalf, so that the call does not come round
// again.
thread_local bool observed = false, proving = false;

class Raised {
 public:
  explicit Raised(bool& flag) : flag_(flag) { flag_ = true; }
  ~Raised() { flag_ = false; }

 private:
  bool& flag_;
};

// Runs one of the operators that Python defines in torch.ops.mmext_python.
void call_python(const std::string& name, torch::jit::Stack* stack) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(("mmext_python::" + name).c_str(), "")
      .callBoxed(stack);
}

std::string short_name(const c10::OperatorHandle& op) {
  return op.schema().name().substr(sizeof("mmext::") - 1);
}

// The device that all of a call's tensors are on, or else its `device` argument.
at::Device device_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(stack, arguments.size());
  std::optional<at::Device> device;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isDevice()) return values[i].toDevice();
    if (!values[i].isTensor()) continue;
    TORCH_CHECK_TYPE(values[i].toTensor().defined(), short_name(op), ": ", arguments[i].name(),
                     " must be a tensor, got None");
    const at::Device own = values[i].toTensor().device();
    MMEXT_EXPECT(own == device.value_or(own), short_name(op), arguments[i].name(),
                 c10::str("on the same device as the tensors before it (", *device, ")"), own);
    device = own;
  }
  return device.value_or(at::kCPU);
}

// See mmext/ops/first_use.py. Python raises if the kernel fails, or if there is none.
void prove_once(const c10::OperatorHandle& op, at::Device device) {
  static std::mutex mutex;
  static std::set<std::tuple<const void*, c10::DeviceIndex, bool>> proved;
  if constexpr (kHasCuda) {
    if (!device.has_index()) device = c10::impl::getDeviceGuardImpl(device.type())->getDevice();
  }
  const auto key = std::make_tuple(static_cast<const void*>(&op.schema()), device.index(),
                                   at::globalContext().deterministicAlgorithms());
  if (const std::lock_guard lock(mutex); proved.count(key)) return;
  bool capturing = false;
  run_on_gpu(device, [&](auto stream) { capturing = is_capturing(stream); });
  if (capturing) return;

  const Raised guard(proving);
  torch::jit::Stack stack = {short_name(op), device};
  call_python("prove", &stack);
  const std::lock_guard lock(mutex);
  if (stack[0].toBool()) proved.insert(key);
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::Device device = device_of(op, *stack);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() == DispatchKey::Undefined) {
    keys = c10::DispatchKeySet(c10::computeDispatchKey(at::kFloat, at::kStrided, device));
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (device.type() == kGpu && !proving) prove_once(op, device);
  const DispatchKey backend = keys.highestPriorityTypeId();
  TORCH_CHECK_NOT_IMPLEMENTED(backend == DispatchKey::CPU || op.hasKernelForDispatchKey(backend),
                              short_name(op), " has no kernel for ", backend,
                              " tensors. Give it dense tensors on a CPU or a CUDA device.");
  if (!observing.load(std::memory_order_relaxed) || observed || proving || device.is_meta()) {
    return op.redispatchBoxed(keys, stack);
  }
  const Raised guard(observed);  // See mmext/ops/observers.py.
  call_python(short_name(op), stack);
}

// Stands before the formula that Python registers, which takes longer than a small kernel just to
// find that no gradient is wanted.
void track_if_wanted(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const auto wants = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
  };
  if (c10::GradMode::is_enabled() && std::any_of(values.begin(), values.end(), wants)) {
    return op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
  }
  const at::AutoDispatchBelowAutograd no_autograd;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

gpu::Stream current_stream([[maybe_unused]] at::Device device) {
  void* handle = nullptr;
#if defined(MMEXT_CUDA) && !defined(MMEXT_CUDA_ON_HOST)
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &handle) == 0,
              "mmext: torch has no stream for ", device);
#endif
  return {handle};
}

std::string define_schema(torch::Library& library, Gradient gradient, const char* schema) {
  using torch::CppFunction;
  const std::string text = schema, name = text.substr(0, text.find('('));
  library.def(schema, {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(DispatchKey::BackendSelect,
                                             CppFunction::makeFromBoxedFunction<route>()));
  if (gradient == Gradient::kInPython) {
    for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
      library.impl(name.c_str(),
                   torch::dispatch(key, CppFunction::makeFromBoxedFunction<track_if_wanted>()));
    }
    return name;
  }
  library.impl(name.c_str(),
               torch::dispatch(DispatchKey::Autograd,
                               gradient == Gradient::kNone
                                   ? CppFunction::makeFallthrough()
                                   : torch::autograd::autogradNotImplementedFallback()));
  return name;
}

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  m.def("has_cuda_kernels", [] { return kHasCuda; });
  m.def("set_observing", [](bool on) { observing = on; });
}

}  // namespace mmext
