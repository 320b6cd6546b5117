#pragma once

#include "common/cpu.h"

namespace mmext::deform {

struct Shape {
  int64_t channels, height, width, filters, out_height, out_width;
  int64_t kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  int64_t groups, deform_groups;
};

// Some images of the batch. Maps are channels-last; a null gradient is not wanted.
template <typename T>
struct Slab {
  int64_t images;
  const T* input;   // [images, height, width, channels]
  const T* offset;  // [images, deform_groups, taps, 2 (y, x), out_height, out_width]
  const T* mask;    // [images, deform_groups, taps, out_height, out_width], or null
  T* output;        // [images, out_height, out_width, filters]
  const T* grad_output;
  T *grad_input, *grad_offset, *grad_mask;
};

// Hands a kernel the batch, a slab at a time, so that copies made for layout or type stay small.
template <typename T>
class Slabs {
 public:
  // Stores the results of the slab before, and fills in the next. False after the last.
  virtual bool next(Slab<T>& slab) = 0;

 protected:
  ~Slabs() = default;
};

// `weight` and its gradient are [filters, channels / groups, taps]. `bias` may be null.
template <Isa, typename T>
void cpu_forward(const Shape& shape, Slabs<T>& slabs, const T* weight, const T* bias);

// `weight` is null if the slabs want no gradient, and either gradient is null if it is not wanted.
template <Isa, typename T>
void cpu_backward(const Shape& shape, Slabs<T>& slabs, const T* weight, T* grad_weight,
                  T* grad_bias);

}  // namespace mmext::deform
