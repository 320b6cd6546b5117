// What every operator's checks and registration share. Only the op.cpp files include torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <type_traits>

#include "common/cpu.h"
#include "common/cuda.h"

// Raises ValueError: "<op>: <argument> must be <expected>, got <what came>".
#define MMEXT_EXPECT(condition, op, argument, expected, ...) \
  TORCH_CHECK_VALUE(condition, op, ": ", argument, " must be ", expected, ", got ", __VA_ARGS__)

#define MMEXT_EXPECT_TYPE(condition, op, argument, expected, tensor)               \
  TORCH_CHECK_TYPE(condition, op, ": ", argument, " must be ", expected, ", got ", \
                   ::mmext::type_name(tensor))

namespace mmext {

using at::Tensor;

std::string type_name(const Tensor& tensor);
void expect_floating(const char* op, const char* argument, const Tensor& tensor);

// float64 if any of the tensors is, else float32.
template <typename... Tensors>
at::ScalarType compute_type(const Tensors&... tensors) {
  return ((tensors.scalar_type() == at::kDouble) || ...) ? at::kDouble : at::kFloat;
}

// The tensor itself if it is already dense and of this type.
inline Tensor dense(const Tensor& tensor, at::ScalarType type) {
  return (tensor.scalar_type() == type ? tensor : tensor.to(type)).contiguous();
}

constexpr auto kPlanar = at::MemoryFormat::Contiguous;
constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// As at::empty. On a CPU, a large one asks for huge pages.
Tensor new_tensor(at::IntArrayRef sizes, at::TensorOptions options,
                  std::optional<at::MemoryFormat> format = std::nullopt);

// An undefined tensor gives a null pointer.
template <typename T>
const T* reading(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}
template <typename T>
T* writing(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// A map that is both channels-last and planar counts as planar.
inline bool is_channels_last(const Tensor& map) {
  return map.is_contiguous(kChannelsLast) && !map.is_contiguous();
}

// As to.copy_(from), for two maps of one shape, and faster where only their layouts differ.
const Tensor& copy_map(const Tensor& to, const Tensor& from);

enum class Gradient {
  kNone,      // Results never require one.
  kInPython,  // mmext.ops registers the formula.
  kRefused,   // Asking for one is an error. This is for backward passes.
};

#ifdef MMEXT_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// Tests run the CUDA back end on the host, where it takes the CPU's tensors. Its buffers are then
// small, so that small calls cross their limits.
#ifdef MMEXT_CUDA_ON_HOST
constexpr at::DeviceType kGpu = at::kCPU;
constexpr int64_t kGpuBufferElements = 1 << 11;
#else
constexpr at::DeviceType kGpu = at::kCUDA;
constexpr int64_t kGpuBufferElements = 1 << 25;
#endif

// Defines an operator, sends its calls through route(), and returns its name.
std::string define_schema(torch::Library& library, Gradient gradient, const char* schema);

// `function` serves every device, and chooses the kernel with run_on_gpu().
template <typename Function>
void define_op(torch::Library& library, Function function, Gradient gradient, const char* schema) {
  const std::string name = define_schema(library, gradient, schema);
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, Function(function)));
  if (kHasCuda)
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CUDA, Function(function)));
}

gpu::Stream current_stream(at::Device device);

// For a GPU, makes it the current device, calls body(stream) and returns true. `body` must be a
// generic lambda, so that a build without CUDA never refers to its kernels.
template <typename Body>
bool run_on_gpu(at::Device device, const Body& body) {
  if constexpr (kHasCuda) {
    if (device.type() == kGpu) {
      const c10::DeviceGuard guard(device);
      body(current_stream(device));
      return true;
    }
  }
  return false;
}

// Calls body(T{}), where T is `type`: float or double.
template <typename Body>
void with_compute_type(at::ScalarType type, const Body& body) {
  type == at::kDouble ? body(double{}) : body(float{});
}

// The same for any of the four floating types.
template <typename Body>
void with_floating_type(at::ScalarType type, const Body& body) {
  if (type == at::kHalf) return body(c10::Half{});
  if (type == at::kBFloat16) return body(c10::BFloat16{});
  with_compute_type(type, body);
}

Isa current_isa();

// Calls body(isa) with the current instruction set as a constant.
template <typename Body>
void with_isa(const Body& body) {
#ifdef __x86_64__
  const Isa isa = current_isa();
  if (isa == Isa::kAvx512) return body(std::integral_constant<Isa, Isa::kAvx512>{});
  if (isa == Isa::kAvx2) return body(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  body(std::integral_constant<Isa, Isa::kBaseline>{});
}

// Calls body(isa, T{}), where T is `type`: float or double.
template <typename Body>
void with_isa_and_type(at::ScalarType type, const Body& body) {
  with_isa([&](auto isa) { with_compute_type(type, [&](auto zero) { body(isa, zero); }); });
}

}  // namespace mmext
