// Both passes on a GPU: our kernels fill or empty a bounded chunk of columns, and torch's batched
// product, which is cuBLAS, multiplies it with each group's filters.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/bmm.h>

#include "deform_conv/slabs.h"

namespace mmext::deform {

template <typename T>
class GpuConvolution {
 public:
  GpuConvolution(const Layout& l, const Maps& maps, gpu::Stream stream)
      : l_(l),
        slabs_(l, maps, kGpuBufferElements),
        stream_(stream),
        options_(maps.input.options()) {
    // The list of corners, with its sort, takes up to this many elements' room for each point.
    constexpr int64_t kRoomPerPoint = 32;
    const int64_t per_pixel = l.taps * std::max(l.channels, kRoomPerPoint * l.deform_groups);
    const int64_t pixels = maps.input.size(0) * l.pixels;
    const int64_t rows = std::min(pixels, std::max<int64_t>(1, kGpuBufferElements / per_pixel));
    columns_ = new_tensor({rows, l.groups, l.taps * l.group_channels}, options_);
  }

  void forward(const Tensor& weight, const Tensor& bias) {
    const Tensor filters = by_group(weight).transpose(1, 2);
    for (Slab<T> slab; slabs_.next(slab);) {
      const Tensor& output = slabs_.current().output;
      for_chunks(slab, output, [&](const Chunk<T>& chunk, Tensor columns, Tensor rows) {
        Cuda<T>::gather(chunk, stream_);
        at::bmm_out(rows, columns, filters);
      });
      if (bias.defined()) output.add_(bias.view({-1, 1, 1}));
    }
  }

  // `weight` is undefined if the maps want no gradient. The other two are in the type of the sums.
  void backward(const Tensor& weight, const Tensor& grad_weight, const Tensor& grad_bias) {
    const Tensor filters = weight.defined() ? by_group(weight) : weight;
    const Tensor sums = grad_weight.defined()
                            ? grad_weight.new_zeros({l_.groups, l_.group_filters, columns_.size(2)})
                            : Tensor();
    Tensor product = sums.defined() ? new_tensor(sums.sizes(), options_) : Tensor();
    if (grad_bias.defined()) grad_bias.zero_();
    for (Slab<T> slab; slabs_.next(slab);) {
      const Maps& maps = slabs_.current();
      if (slab.grad_input) maps.grad_input.zero_();
      for_chunks(slab, maps.grad_output, [&](const Chunk<T>& chunk, Tensor columns, Tensor rows) {
        if (filters.defined()) {
          at::bmm_out(columns, rows, filters);
          empty_columns(chunk);
        }
        if (sums.defined()) {
          Cuda<T>::gather(chunk, stream_);
          at::bmm_out(product, rows.transpose(1, 2), columns);
          sums.add_(product);
        }
      });
      if (grad_bias.defined()) {
        grad_bias.add_(maps.grad_output.sum({0, 2, 3}, false, grad_bias.scalar_type()));
      }
    }
    if (!sums.defined()) return;
    grad_weight.copy_(
        sums.view({l_.filters, l_.kernel_h, l_.kernel_w, l_.group_channels}).permute({0, 3, 1, 2}));
  }

 private:
  // [groups, filters / groups, taps * channels / groups], in the order of the columns.
  Tensor by_group(const Tensor& weight) const {
    return weight.permute({0, 2, 3, 1})
        .contiguous()
        .view({l_.groups, l_.group_filters, columns_.size(2)});
  }

  // Calls body(chunk, columns, rows of `map`), with both as [groups, pixels, a group's part].
  template <typename Body>
  void for_chunks(const Slab<T>& slab, const Tensor& map, const Body& body) const {
    const int64_t pixels = slab.images * l_.pixels;
    const Tensor rows = map.permute({0, 2, 3, 1}).view({pixels, l_.groups, l_.group_filters});
    for (int64_t first = 0; first < pixels; first += columns_.size(0)) {
      const int64_t count = std::min(columns_.size(0), pixels - first);
      body({l_, slab, first, count, columns_.data_ptr<T>()},
           columns_.narrow(0, 0, count).transpose(0, 1),
           rows.narrow(0, first, count).transpose(0, 1));
    }
  }

  // Passes the gradient in the columns on to the maps.
  void empty_columns(Chunk<T> chunk) const {
    using A = Sum<T>;
    if (chunk.slab.grad_input && at::globalContext().deterministicAlgorithms()) {
      const int64_t count = 4 * points_of(chunk);
      const Tensor targets = new_tensor({count}, options_.dtype(at::kLong));
      const Tensor weights =
          new_tensor({count}, options_.dtype(c10::CppTypeToScalarType<A>::value));
      Cuda<T>::list_corners(chunk, {writing<int64_t>(targets), writing<A>(weights), nullptr},
                            stream_);
      const auto [sorted, order] = targets.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
      Cuda<T>::add_corners(
          chunk, {writing<int64_t>(sorted), writing<A>(weights), reading<int64_t>(order)}, stream_);
      chunk.slab.grad_input = nullptr;
    }
    if (chunk.slab.grad_input || chunk.slab.grad_offset || chunk.slab.grad_mask) {
      Cuda<T>::differentiate(chunk, stream_);
    }
  }

  // TF32 has the precision of float16, far from the 1e-5 that float32 results are held to.
  const at::NoTF32Guard full_precision_;
  const Layout l_;
  TensorSlabs<T> slabs_;
  const gpu::Stream stream_;
  const at::TensorOptions options_;
  Tensor columns_;
};

}  // namespace mmext::deform
