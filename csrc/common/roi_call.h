// The checks, layouts and types that all RoI operators have in common.
#pragma once

#include <ATen/Context.h>

#include "common/op.h"
#include "common/roi.h"

namespace mmext::roi {

template <typename Problem>
using TypeOf = typename std::decay_t<Problem>::Type;

class Call {
 public:
  // `channels_last` is the layout of the features, which their gradient and the results share.
  Call(const char* op, int columns, at::IntArrayRef map, bool channels_last, const Tensor& rois,
       at::IntArrayRef bins)
      : op_(op), map_(map.vec()), format_(channels_last ? kChannelsLast : kPlanar) {
    constexpr int64_t kLimit = INT32_MAX, kMostBins = 1 << 15;
    MMEXT_EXPECT(map.size() == 4 && map[0] >= 0 && map[1] > 0 && map[2] > 0 && map[3] > 0 &&
                     map[2] <= kLimit / map[3],
                 op, "input",
                 c10::str("of shape [N, C, H, W], with channels and 1 to ", kLimit, " cells"), map);
    MMEXT_EXPECT(rois.dim() == 2 && rois.size(1) == columns, op, "rois",
                 columns == 5 ? "of shape [K, 5] (batch, x1, y1, x2, y2)"
                              : "of shape [K, 6] (batch, cx, cy, w, h, angle)",
                 rois.sizes());
    expect_floating(op, "rois", rois);
    MMEXT_EXPECT(bins.size() == 2 && std::min(bins[0], bins[1]) > 0 &&
                     std::max(bins[0], bins[1]) <= kMostBins,
                 op, "output_size", c10::str("two integers from 1 to ", kMostBins), bins);
    rois_ = dense(rois, at::kDouble);
    on_gpu_ = kHasCuda && rois.device().type() == kGpu;
    s_ = {map[0],  map[1],       map[2],
          map[3],  rois.size(0), bins[0],
          bins[1], columns,      !channels_last && !on_gpu_};
    // A GPU would need a synchronise to look. There such a RoI gives zeros.
    for (int64_t i = 0; !on_gpu_ && i < s_.rois; ++i) {
      const double* const roi = rois_.const_data_ptr<double>() + i * columns;
      MMEXT_EXPECT(image_of(s_, roi) >= 0 ||
                       !std::all_of(roi, roi + columns, [](double v) { return is_finite(v); }),
                   op, "the batch index of each of rois",
                   c10::str("0 or more and below the batch size, ", s_.images), roi[0], " in row ",
                   i);
    }
  }

  static Call for_forward(const char* op, int columns, const Tensor& input, const Tensor& rois,
                          at::IntArrayRef bins) {
    expect_floating(op, "input", input);
    return {op, columns, input.sizes(), is_channels_last(input), rois, bins};
  }

  static Call for_backward(const char* op, int columns, const Tensor& grad_output,
                           const Tensor& rois, at::IntArrayRef map, bool channels_last) {
    MMEXT_EXPECT(grad_output.dim() == 4, op, "grad_output", "of shape [K, C, height, width]",
                 grad_output.sizes());
    expect_floating(op, "grad_output", grad_output);
    const Call call(op, columns, map, channels_last, rois, grad_output.sizes().slice(2));
    call.expect_pooled("grad_output", grad_output, call.s_.channels);
    return call;
  }

  const Shape& shape() const { return s_; }

  void expect_scale(double scale) const {
    MMEXT_EXPECT(scale > 0 && is_finite(scale), op_, "spatial_scale", "positive and finite", scale);
  }

  void expect_pooled(const char* argument, const Tensor& tensor, int64_t channels) const {
    const std::array<int64_t, 4> sizes = {s_.rois, channels, s_.bins_h, s_.bins_w};
    MMEXT_EXPECT(tensor.sizes() == at::IntArrayRef(sizes), op_, argument,
                 c10::str("of shape ", at::IntArrayRef(sizes)), tensor.sizes());
  }

  // A pooled tensor in the kernels' layout, new or from a given one; and one of those as a result.
  Tensor new_pooled(int64_t channels, at::ScalarType type) const {
    return new_tensor({s_.rois, channels, s_.bins_h, s_.bins_w}, rois_.options().dtype(type),
                      kernel_format());
  }
  Tensor staged(const Tensor& pooled, at::ScalarType type) const {
    return converted(pooled, type, kernel_format());
  }
  Tensor result(const Tensor& tensor, at::ScalarType type) const {
    return converted(tensor, type, format_);
  }

  // Runs cpu(isa, problem) or gpu(problem, stream), and returns the output.
  template <typename OnCpu, typename OnGpu>
  Tensor forward(const Tensor& input, const OnCpu& cpu, const OnGpu& gpu) const {
    const Tensor output = new_pooled(s_.channels, kernel_type(input));
    if (s_.rois > 0) {
      const Tensor map = converted(input, output.scalar_type(), kChannelsLast);
      run(map, cpu, gpu, [&](auto zero) {
        using T = decltype(zero);
        return Forward<T>{s_, rois_.const_data_ptr<double>(), map.const_data_ptr<T>(),
                          output.data_ptr<T>()};
      });
    }
    return result(output, input.scalar_type());
  }

  // The same for the gradient of the features. That of a maximum is summed in the pooled layout.
  template <typename OnCpu, typename OnGpu>
  Tensor backward(const Tensor& grad_output, bool of_maximum, const OnCpu& cpu,
                  const OnGpu& gpu) const {
    const auto options = grad_output.options().dtype(compute_type(grad_output));
    const Tensor sums =
        new_tensor(map_, options, of_maximum ? kernel_format() : kChannelsLast).zero_();
    if (s_.rois > 0) {
      const Tensor grad = staged(grad_output, kernel_type(grad_output));
      run(grad, cpu, gpu, [&](auto zero) {
        using T = decltype(zero);
        return Backward<T>{s_, rois_.const_data_ptr<double>(), grad.const_data_ptr<T>(),
                           sums.data_ptr<Sum<T>>(), at::globalContext().deterministicAlgorithms()};
      });
    }
    return result(sums, grad_output.scalar_type());
  }

 private:
  at::MemoryFormat kernel_format() const { return s_.planar ? kPlanar : kChannelsLast; }
  at::ScalarType kernel_type(const Tensor& tensor) const {
    return on_gpu_ ? tensor.scalar_type() : compute_type(tensor);
  }

  static Tensor converted(const Tensor& tensor, at::ScalarType type, at::MemoryFormat format) {
    if (tensor.scalar_type() == type && tensor.is_contiguous(format)) return tensor;
    return copy_map(new_tensor(tensor.sizes(), tensor.options().dtype(type), format), tensor);
  }

  template <typename OnCpu, typename OnGpu, typename Make>
  static void run(const Tensor& like, const OnCpu& cpu, const OnGpu& gpu, const Make& problem) {
    const auto on_gpu = [&](auto stream) {
      with_floating_type(like.scalar_type(), [&](auto zero) { gpu(problem(zero), stream); });
    };
    if (run_on_gpu(like.device(), on_gpu)) return;
    with_isa_and_type(like.scalar_type(), [&](auto isa, auto zero) { cpu(isa, problem(zero)); });
  }

  const char* op_;
  std::vector<int64_t> map_;
  at::MemoryFormat format_;
  Tensor rois_;
  bool on_gpu_;
  Shape s_ = {};
};

}  // namespace mmext::roi
