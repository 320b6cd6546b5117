#include <numeric>
#include <vector>

#include "common/op.h"
#include "feature_align/kernel.h"

namespace mmext::feature_align {
namespace {

constexpr const char* kOp = "rotated_feature_align";

Grid checked_grid(const char* name, const Tensor& map, const Tensor& boxes, double scale,
                  int64_t points) {
  constexpr int64_t kMostRows = 1 << 26;  // Links are then counted in 32 bits.
  MMEXT_EXPECT(map.dim() == 4 && map.size(0) * map.size(2) * map.size(3) <= kMostRows, kOp, name,
               c10::str("of shape [N, C, H, W], with N * H * W at most ", kMostRows), map.sizes());
  expect_floating(kOp, name, map);
  const Grid g = {map.size(0), map.size(1), map.size(2), map.size(3), !is_channels_last(map)};
  const auto has = [&](at::IntArrayRef sizes) { return boxes.sizes() == sizes; };
  MMEXT_EXPECT(
      has({g.images, g.height, g.width, 5}) || has({g.images, g.cells, 5}) || has({g.rows, 5}), kOp,
      "best_rbboxes",
      c10::str("of shape [", g.images, ", ", g.height, ", ", g.width, ", 5], [", g.images, ", ",
               g.cells, ", 5] or [", g.rows, ", 5], a box for each cell"),
      boxes.sizes());
  expect_floating(kOp, "best_rbboxes", boxes);
  MMEXT_EXPECT(scale > 0 && is_finite(scale), kOp, "spatial_scale", "positive and finite", scale);
  MMEXT_EXPECT(points == 1 || points == 5, kOp, "points", "1 or 5", points);
  return g;
}

struct LinkTensors {
  LinkTensors(const Grid& g, const Boxes& boxes, const Tensor& map)
      : starts(new_tensor({g.rows + 1}, map.options().dtype(at::kInt))),
        sources(new_tensor({g.rows * boxes.links}, starts.options())),
        weights(new_tensor({g.rows * boxes.links}, map.options().dtype(compute_type(map)))) {}

  template <typename A>
  Links<A> pointers() const {
    return {starts.data_ptr<int32_t>(), sources.data_ptr<int32_t>(), weights.data_ptr<A>()};
  }

  Tensor starts, sources, weights;
};

// A counting sort by source, which keeps the links of each in the order of their rows.
template <typename A>
void reverse_on_cpu(int64_t rows, int per_row, const Links<A>& links, const Links<A>& reversed) {
  std::vector<int32_t> next(rows + 2);
  for (int64_t i = 0; i < rows * per_row; ++i) ++next[links.sources[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy_n(next.begin(), rows + 1, reversed.starts);
  for (int32_t i = 0; i < rows * per_row; ++i) {
    const int32_t place = next[links.sources[i]]++;
    reversed.sources[place] = i / per_row;
    reversed.weights[place] = links.weights[i];
  }
}

LinkTensors links_of(const Grid& g, const Boxes& boxes, const Tensor& map, bool backward) {
  const LinkTensors links(g, boxes, map);
  const LinkTensors result = backward ? LinkTensors(g, boxes, map) : links;
  with_compute_type(compute_type(map), [&](auto zero) {
    using A = decltype(zero);
    const Links<A> listed = links.pointers<A>(), reversed = result.pointers<A>();
    const auto on_gpu = [&](auto stream) {
      CudaLinks<A>::list(g, boxes, listed, stream);
      if (!backward) return;
      const std::tuple<Tensor, Tensor> sorted =
          links.sources.sort(/*stable=*/std::optional(true), /*dim=*/0, /*descending=*/false);
      CudaLinks<A>::reverse({g.rows, boxes.links, reading<int32_t>(std::get<0>(sorted)),
                             reading<int64_t>(std::get<1>(sorted)), listed.weights, reversed},
                            stream);
    };
    if (run_on_gpu(map.device(), on_gpu)) return;
    for (int64_t row = 0; row < g.rows; ++row) link_row(g, boxes, row, listed);
    if (backward) reverse_on_cpu(g.rows, boxes.links, listed, reversed);
  });
  return result;
}

Tensor run(const Tensor& map, const Tensor& best_rbboxes, double scale, int64_t points,
           bool backward) {
  const Grid g =
      checked_grid(backward ? "grad_output" : "features", map, best_rbboxes, scale, points);
  const auto format = g.planar ? kPlanar : kChannelsLast;
  if (map.numel() == 0) return new_tensor(map.sizes(), map.options(), format);
  const bool is_gpu = kHasCuda && map.device().type() == kGpu;
  const Tensor input = (is_gpu ? map : map.to(compute_type(map))).contiguous(format);
  const Tensor output = new_tensor(map.sizes(), input.options(), format);
  const Tensor fields = dense(best_rbboxes, at::kDouble);
  const LinkTensors links =
      links_of(g, {reading<double>(fields), scale, int(points)}, input, backward);

  const auto problem = [&](auto zero) {
    using T = decltype(zero);
    return Problem<T>{g, links.pointers<Sum<T>>(), reading<T>(input), writing<T>(output)};
  };
  const auto on_gpu = [&](auto stream) {
    with_floating_type(input.scalar_type(), [&](auto zero) { cuda(problem(zero), stream); });
  };
  if (!run_on_gpu(map.device(), on_gpu)) {
    with_isa_and_type(input.scalar_type(),
                      [&](auto isa, auto zero) { cpu<isa.value>(problem(zero)); });
  }
  return output.to(map.scalar_type());
}

Tensor forward(const Tensor& features, const Tensor& boxes, double scale, int64_t points) {
  return run(features, boxes, scale, points, /*backward=*/false);
}

Tensor backward(const Tensor& grad_output, const Tensor& boxes, double scale, int64_t points) {
  return run(grad_output, boxes, scale, points, /*backward=*/true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(forward), Gradient::kInPython,
            "rotated_feature_align(Tensor features, Tensor best_rbboxes, float spatial_scale, "
            "int points) -> Tensor");
  define_op(m, TORCH_FN(backward), Gradient::kRefused,
            "rotated_feature_align_backward(Tensor grad_output, Tensor best_rbboxes, "
            "float spatial_scale, int points) -> Tensor");
}

}  // namespace mmext::feature_align
