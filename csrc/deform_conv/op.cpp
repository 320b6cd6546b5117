// mmext/ops/kernels/deform_conv loops over the batch, and calls these for each slab of it.
#include "common/op.h"

#include "deform_conv/kernel.h"

namespace mmext::deform {
namespace {

// Layout's first fields, and Slab's, in their order.
using LayoutWords = Sizes<16>;
struct SlabWords {
  static constexpr const char* kLetters = "qQQQQQQQQ";

  template <typename T>
  Slab<T> as() const {
    return {images, input, offset, mask, output, grad_output, grad_input, grad_offset, grad_mask};
  }

  int64_t images;
  Data input, offset, mask, output, grad_output, grad_input, grad_offset, grad_mask;
};

Layout layout_of(const LayoutWords& words) {
  return std::apply([](auto... fields) { return Layout{fields...}; }, words);
}

void forward(const Call& call, LayoutWords l, SlabWords slab, Data weight, Data bias) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    using T = decltype(zero);
    cpu_forward<isa.value, T>(layout_of(l), slab.as<T>(), weight, bias);
  });
}

void backward(const Call& call, LayoutWords l, SlabWords slab, Data weight, Data weight_sums,
              Data bias_sums) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    using T = decltype(zero);
    cpu_backward<isa.value, T>(layout_of(l), slab.as<T>(), weight, weight_sums, bias_sums);
  });
}

void unpack(const Call& call, LayoutWords l, Data sums, Data grad_weight) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    cpu_unpack_weight_gradient<isa.value, decltype(zero)>(layout_of(l), sums, grad_weight);
  });
}

enum Step { kGather, kDifferentiate, kListCorners, kAddCorners };

// One of the GPU's kernels, on one chunk. The first two take no corners.
void step(const Call& call, int64_t which, LayoutWords l, SlabWords slab, int64_t first,
          int64_t count, Data columns, Data targets, Data weights, Data order) {
  run_on_gpu(call, [&](auto stream) {
    with_floating_type(call, [&](auto zero) {
      using T = decltype(zero);
      const Chunk<T> chunk = {layout_of(l), slab.as<T>(), first, count, columns};
      const Corners<Sum<T>> corners = {targets, weights, order};
      if (which == kGather) Cuda<T>::gather(chunk, stream);
      if (which == kDifferentiate) Cuda<T>::differentiate(chunk, stream);
      if (which == kListCorners) Cuda<T>::list_corners(chunk, corners, stream);
      if (which == kAddCorners) Cuda<T>::add_corners(chunk, corners, stream);
    });
  });
}

}  // namespace

MMEXT_ENTRY(deform_conv_cpu, forward)
MMEXT_ENTRY(deform_conv_cpu_backward, backward)
MMEXT_ENTRY(deform_conv_cpu_unpack, unpack)
MMEXT_ENTRY(deform_conv_gpu_step, step)

}  // namespace mmext::deform
