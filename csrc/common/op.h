// Dispatch, for the op.cpp files: choosing the kernel for a call's device, type and instruction
// set. mmext/ops/kernels ensures that arguments are validated, dense and of the kernels' types.
#pragma once

#include "common/entry.h"
#include "common/scalar.h"

namespace mmext {

#ifdef MMEXT_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// For a GPU, calls body(stream) and returns true. `body` must be a generic lambda, so that a build
// without CUDA never refers to its kernels.
template <typename Body>
bool run_on_gpu(const Call& call, const Body& body) {
  if constexpr (kHasCuda) {
    if (call.isa < 0) {
      body(call.stream);
      return true;
    }
  }
  return false;
}

// Calls body(T{}), where T is the type that the call computes in: float or double.
template <typename Body>
void with_compute_type(const Call& call, const Body& body) {
  call.type == Type::kDouble ? body(double{}) : body(float{});
}

// The same for the call's own type, which only on a GPU may be a half-precision one.
template <typename Body>
void with_floating_type(const Call& call, const Body& body) {
  if (call.type == Type::kHalf) return body(Half{});
  if (call.type == Type::kBFloat16) return body(BFloat16{});
  with_compute_type(call, body);
}

// Calls body(isa) with the call's instruction set as a constant.
template <typename Body>
void with_isa([[maybe_unused]] const Call& call, const Body& body) {
#ifdef __x86_64__
  if (Isa(call.isa) == Isa::kAvx512) return body(std::integral_constant<Isa, Isa::kAvx512>{});
  if (Isa(call.isa) == Isa::kAvx2) return body(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  body(std::integral_constant<Isa, Isa::kBaseline>{});
}

// Calls body(isa, T{}), where T is float or double.
template <typename Body>
void with_isa_and_type(const Call& call, const Body& body) {
  with_isa(call, [&](auto isa) { with_compute_type(call, [&](auto zero) { body(isa, zero); }); });
}

// Calls on_cpu(isa, T{}), or on_gpu(stream, T{}) with any of the four types. Both are generic.
template <typename OnCpu, typename OnGpu>
void dispatch(const Call& call, const OnCpu& on_cpu, const OnGpu& on_gpu) {
  const auto typed = [&](auto stream) {
    with_floating_type(call, [&](auto zero) { on_gpu(stream, zero); });
  };
  if (!run_on_gpu(call, typed)) with_isa_and_type(call, on_cpu);
}

}  // namespace mmext
