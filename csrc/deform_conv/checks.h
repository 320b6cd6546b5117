// The arguments that both deformable convolutions share, and their validation.
#pragma once

#include "common/op.h"
#include "deform_conv/kernel.h"

namespace mmext::deform {

struct Call {
  const char* op;
  Tensor input, offset, mask, weight;  // `mask` is undefined for the plain convolution.
  at::IntArrayRef stride, padding, dilation;
  int64_t groups, deform_groups;
};

inline void expect_shape(const Call& c, const char* argument, const Tensor& tensor,
                         at::IntArrayRef sizes, const char* meaning) {
  MMEXT_EXPECT(tensor.sizes() == sizes, c.op, argument,
               c10::str("of shape ", sizes, " (", meaning, ")"), tensor.sizes());
  expect_floating(c.op, argument, tensor);
}

inline void expect_type_of_input(const Call& c, const char* argument, const Tensor& tensor) {
  MMEXT_EXPECT_TYPE(tensor.scalar_type() == c.input.scalar_type(), c.op, argument,
                    "of the type of input, " + type_name(c.input), tensor);
}

inline Layout check(const Call& c) {
  // Within this limit no product of a setting and a size overflows.
  constexpr int64_t kLimit = INT32_MAX;
  MMEXT_EXPECT(c.input.dim() == 4, c.op, "input", "of shape [N, C, H, W]", c.input.sizes());
  expect_floating(c.op, "input", c.input);
  MMEXT_EXPECT(c.weight.dim() == 4 && c.weight.numel() > 0, c.op, "weight",
               "of shape [filters, C / groups, kH, kW] and not empty", c.weight.sizes());
  expect_type_of_input(c, "weight", c.weight);
  const auto expect_pair = [&](const char* argument, at::IntArrayRef pair, int64_t least) {
    MMEXT_EXPECT(pair.size() == 2 && std::min(pair[0], pair[1]) >= least &&
                     std::max(pair[0], pair[1]) <= kLimit,
                 c.op, argument, c10::str("two integers from ", least, " to ", kLimit), pair);
  };
  expect_pair("stride", c.stride, 1);
  expect_pair("padding", c.padding, 0);
  expect_pair("dilation", c.dilation, 1);
  expect_pair("the kernel size of weight", c.weight.sizes().slice(2), 1);

  const int64_t batch = c.input.size(0), channels = c.input.size(1), filters = c.weight.size(0);
  const int64_t height = c.input.size(2), width = c.input.size(3);
  MMEXT_EXPECT(
      channels > 0 && channels <= kLimit && height > 0 && width > 0 && height <= kLimit / width,
      c.op, "input", c10::str("a map with 1 to ", kLimit, " channels, and as many cells"),
      c.input.sizes());
  MMEXT_EXPECT(c.groups > 0 && channels % c.groups == 0 && filters % c.groups == 0, c.op, "groups",
               c10::str("a divisor of the ", channels, " channels and the ", filters, " filters"),
               c.groups);
  MMEXT_EXPECT(c.deform_groups > 0 && channels % c.deform_groups == 0, c.op, "deform_groups",
               c10::str("a divisor of the ", channels, " channels"), c.deform_groups);
  MMEXT_EXPECT(c.weight.size(1) == channels / c.groups, c.op, "weight",
               c10::str("for ", channels / c.groups, " channels (those of input over groups)"),
               c.weight.sizes());

  const auto out_size = [&](int axis) {
    const int64_t span = (c.weight.size(2 + axis) - 1) * c.dilation[axis] + 1;
    const int64_t slack = c.input.size(2 + axis) + 2 * c.padding[axis] - span;
    MMEXT_EXPECT(slack >= 0, c.op, "input",
                 c10::str("with its padding at least as large as the dilated kernel (", span, ")"),
                 c.input.sizes(), " and padding ", c.padding);
    return slack / c.stride[axis] + 1;
  };
  const int64_t out_h = out_size(0), out_w = out_size(1);
  const int64_t points = c.deform_groups * c.weight.size(2) * c.weight.size(3);
  expect_shape(c, "offset", c.offset, {batch, 2 * points, out_h, out_w},
               "N, 2 * deform_groups * kH * kW, and the output's size");
  if (c.mask.defined()) {
    expect_shape(c, "mask", c.mask, {batch, points, out_h, out_w},
                 "N, deform_groups * kH * kW, and the output's size");
  }
  return {
      channels,         height,           width,       filters,        out_h,        out_w,
      c.weight.size(2), c.weight.size(3), c.stride[0], c.stride[1],    c.padding[0], c.padding[1],
      c.dilation[0],    c.dilation[1],    c.groups,    c.deform_groups};
}

}  // namespace mmext::deform
