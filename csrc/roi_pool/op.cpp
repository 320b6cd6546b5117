#include "common/roi_call.h"
#include "roi_pool/kernel.h"

namespace mmext::roi::pool {
namespace {

constexpr const char* kOp = "roi_pool";

std::tuple<Tensor, Tensor> forward(const Tensor& input, const Tensor& rois,
                                   at::IntArrayRef output_size, double spatial_scale,
                                   c10::string_view convention) {
  const Call call = Call::for_forward(kOp, 5, input, rois, output_size);
  call.expect_scale(spatial_scale);
  MMEXT_EXPECT(convention == "mmcv" || convention == "torchvision", kOp, "convention",
               "'mmcv' or 'torchvision'", "'", convention, "'");
  const Settings settings = {spatial_scale, convention == "torchvision"};
  const Tensor indices = call.new_pooled(input.size(1), at::kInt);
  int32_t* const cells = indices.data_ptr<int32_t>();
  const Tensor output = call.forward(
      input, [&](auto isa, const auto& p) { cpu_forward<isa.value>(p, settings, cells); },
      [&](const auto& p, auto stream) {
        Cuda<TypeOf<decltype(p)>>::forward(p, settings, cells, stream);
      });
  return {output, call.result(indices, at::kInt)};
}

Tensor backward(const Tensor& grad_output, const Tensor& rois, const Tensor& indices,
                at::IntArrayRef input_size, bool channels_last) {
  const Call call = Call::for_backward(kOp, 5, grad_output, rois, input_size, channels_last);
  call.expect_pooled("indices", indices, grad_output.size(1));
  MMEXT_EXPECT_TYPE(indices.scalar_type() == at::kInt, kOp, "indices", "int32", indices);
  const Tensor staged = call.staged(indices, at::kInt);
  const int32_t* const cells = staged.const_data_ptr<int32_t>();
  return call.backward(
      grad_output, /*of_maximum=*/true,
      [&](auto isa, const auto& p) { cpu_backward<isa.value>(p, cells); },
      [&](const auto& p, auto stream) { Cuda<TypeOf<decltype(p)>>::backward(p, cells, stream); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(forward), Gradient::kInPython,
            "roi_pool(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, "
            "str convention) -> (Tensor, Tensor)");
  define_op(m, TORCH_FN(backward), Gradient::kRefused,
            "roi_pool_backward(Tensor grad_output, Tensor rois, Tensor indices, "
            "SymInt[] input_size, bool channels_last) -> Tensor");
}

}  // namespace mmext::roi::pool
