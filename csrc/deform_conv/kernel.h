#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "common/scalar.h"

namespace mmext::deform {

struct Layout {
  int64_t channels, height, width, filters, out_height, out_width;
  int64_t kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  int64_t groups, deform_groups;
  // These follow from the above.
  int64_t taps = kernel_h * kernel_w, pixels = out_height * out_width;
  int64_t group_channels = channels / groups, group_filters = filters / groups;
  int64_t deform_channels = channels / deform_groups;
};

// A slab is some images of the batch. Maps are channels-last; a null gradient is not computed.
template <typename T>
struct Slab {
  int64_t images;
  const T* input;        // [images, height, width, channels]
  const Sum<T>* offset;  // [images, deform_groups, taps, 2 (y, x), out_height, out_width]
  const Sum<T>* mask;    // [images, deform_groups, taps, out_height, out_width], or null
  T* output;             // [images, out_height, out_width, filters]
  const T* grad_output;
  Sum<T>*grad_input, *grad_offset, *grad_mask;
};

// `weight` and its gradient are [filters, channels / groups, taps]. `bias` may be null.
template <Isa, typename T>
void cpu_forward(const Layout& layout, const Slab<T>& slab, const T* weight, const T* bias);

// `weight` is null if the slab wants no gradient. Those of the weight and the bias are added to
// their sums, unless these are null. The weight's are [taps, channels, filters / groups].
template <Isa, typename T>
void cpu_backward(const Layout& layout, const Slab<T>& slab, const T* weight, T* weight_sums,
                  double* bias_sums);

template <Isa, typename T>
void cpu_unpack_weight_gradient(const Layout& layout, const T* sums, T* grad_weight);

// Output pixels [first, first + count) of a slab, which are numbered through its images.
template <typename T>
struct Chunk {
  Layout layout;
  Slab<T> slab;
  int64_t first, count;
  T* columns;  // [count, groups, taps, channels / groups]: the samples, or their gradients
};

// A point is one tap of one pixel, in one deformable group.
template <typename T>
MMEXT_INLINE int64_t points_of(const Chunk<T>& c) {
  return c.count * c.layout.taps * c.layout.deform_groups;
}

// Four for each point of a chunk.
template <typename A>
struct Corners {
  int64_t* targets;  // The cell and deformable group that a corner adds to, or -1.
  A* weights;
  const int64_t* order;  // Once `targets` is sorted, the corner that each one belongs to.
};

template <typename T>
struct Cuda {
  // Fills the columns with masked samples.
  static void gather(const Chunk<T>& chunk, gpu::Stream stream);
  // From the columns' gradient, those that the slab wants. It adds to the input's with atomics.
  static void differentiate(const Chunk<T>& chunk, gpu::Stream stream);
  // With a stable sort of the targets in between, these add to the input's gradient in a fixed
  // order.
  static void list_corners(const Chunk<T>& chunk, const Corners<Sum<T>>& corners,
                           gpu::Stream stream);
  static void add_corners(const Chunk<T>& chunk, const Corners<Sum<T>>& corners,
                          gpu::Stream stream);
};

}  // namespace mmext::deform
