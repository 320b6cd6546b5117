// Walking a batch a few images at a time, in the layout and types that the kernels take.
#pragma once

#include <vector>

#include "common/op.h"
#include "deform_conv/kernel.h"

namespace mmext::deform {

// A call's tensors that have a batch. Those that it lacks or does not want are undefined.
struct Maps {
  Tensor input, offset, mask, output, grad_output, grad_input, grad_offset, grad_mask;
};

// Gives kernels the tensors' own memory where its type and layout suit them, and else a copy.
template <typename T>
class TensorSlabs final : public Slabs<T> {
 public:
  // A slab has as many images as keep each of its tensors to `elements`, and at least one.
  TensorSlabs(const Layout& l, const Maps& whole, int64_t elements) : whole_(whole) {
    const int64_t per_image = std::max(l.channels * l.height * l.width,
                                       std::max(l.filters, whole.offset.size(1)) * l.pixels);
    step_ = std::max<int64_t>(1, elements / per_image);
  }

  bool next(Slab<T>& slab) override {
    using A = Sum<T>;
    for (auto& [part, copy] : pending_) copy_map(part, copy);
    pending_.clear();
    current_ = {};
    first_ += images_;
    images_ = std::min(step_, whole_.input.size(0) - first_);
    if (images_ == 0) return false;
    slab = {images_,
            reading<T>(stage<T>(&Maps::input, kChannelsLast, false)),
            reading<A>(stage<A>(&Maps::offset, kPlanar, false)),
            reading<A>(stage<A>(&Maps::mask, kPlanar, false)),
            writing<T>(stage<T>(&Maps::output, kChannelsLast, true)),
            reading<T>(stage<T>(&Maps::grad_output, kChannelsLast, false)),
            writing<A>(stage<A>(&Maps::grad_input, kChannelsLast, true)),
            writing<A>(stage<A>(&Maps::grad_offset, kPlanar, true)),
            writing<A>(stage<A>(&Maps::grad_mask, kPlanar, true))};
    return true;
  }

  // The tensors behind the latest slab.
  const Maps& current() const { return current_; }

 private:
  template <typename U>
  const Tensor& stage(Tensor Maps::* which, at::MemoryFormat format, bool is_result) {
    constexpr auto kType = c10::CppTypeToScalarType<U>::value;
    Tensor& staged = current_.*which;
    if (!(whole_.*which).defined()) return staged;
    const Tensor part = (whole_.*which).narrow(0, first_, images_);
    if (part.scalar_type() == kType && part.is_contiguous(format)) return staged = part;
    // The first slab is the largest. New copies for each would leave holes in malloc's heap.
    Tensor& copy = copies_.*which;
    if (!copy.defined()) copy = new_tensor(part.sizes(), part.options().dtype(kType), format);
    staged = copy.narrow(0, 0, images_);
    if (!is_result) return copy_map(staged, part);
    pending_.emplace_back(part, staged);
    return staged;
  }

  const Maps whole_;
  Maps current_, copies_;
  int64_t step_, first_ = 0, images_ = 0;
  std::vector<std::pair<Tensor, Tensor>> pending_;
};

}  // namespace mmext::deform
