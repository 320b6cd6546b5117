// What every operator's checks and registration share. Only the op.cpp files include torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <type_traits>

#include "common/cpu.h"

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

enum class Gradient {
  kNone,      // Results never require one.
  kInPython,  // mmext.ops registers the formula.
  kRefused,   // Asking for one is an error. This is for backward passes.
};

// Defines an operator and sends its calls past the observers.
void define_op(torch::Library& library, Gradient gradient, const char* schema);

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
  with_isa([&](auto isa) { type == at::kDouble ? body(isa, double{}) : body(isa, float{}); });
}

}  // namespace mmext
