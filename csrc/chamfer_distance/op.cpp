#include "common/op.h"
#include "chamfer_distance/kernel.h"

namespace mmext::chamfer {
namespace {

constexpr const char* kOp = "chamfer_distance";

void check_points(const Tensor& xyz1, const Tensor& xyz2) {
  const auto is_sets = [](const Tensor& t) {
    return t.dim() == 3 && t.size(1) <= INT32_MAX && t.size(2) == 2;
  };
  MMEXT_EXPECT(is_sets(xyz1), kOp, "xyz1", "of shape [B, N, 2], with N below 2^31", xyz1.sizes());
  MMEXT_EXPECT(is_sets(xyz2) && xyz2.size(0) == xyz1.size(0), kOp, "xyz2",
               c10::str("of shape [", xyz1.size(0), ", M, 2], with M below 2^31"), xyz2.sizes());
  expect_floating(kOp, "xyz1", xyz1);
  expect_floating(kOp, "xyz2", xyz2);
}

void expect_one_per_point(const char* argument, const Tensor& tensor, const Tensor& points) {
  const at::IntArrayRef sizes = points.sizes().slice(0, 2);
  MMEXT_EXPECT(tensor.sizes() == sizes, kOp, argument, c10::str("of shape ", sizes),
               tensor.sizes());
}

// Runs the kernel of make(T{}), where T is the type of `like`.
template <typename Make>
void run(const Tensor& like, const Make& make) {
  with_compute_type(like.scalar_type(), [&](auto zero) {
    const auto problem = make(zero);
    if (run_on_gpu(like.device(), [&](auto stream) { cuda(problem, stream); })) return;
    with_isa([&](auto isa) { cpu<isa.value>(problem); });
  });
}

std::pair<Tensor, Tensor> nearest_of(const Tensor& points, const Tensor& others) {
  const Tensor distances = new_tensor(points.sizes().slice(0, 2), points.options());
  const Tensor nearest = new_tensor(distances.sizes(), points.options().dtype(at::kInt));
  run(points, [&](auto zero) {
    using T = decltype(zero);
    return Forward<T>{points.size(0),           points.size(1),     others.size(1),
                      reading<T>(points),       reading<T>(others), writing<T>(distances),
                      writing<int32_t>(nearest)};
  });
  return {distances, nearest};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> forward(const Tensor& xyz1, const Tensor& xyz2) {
  check_points(xyz1, xyz2);
  const auto type = compute_type(xyz1, xyz2);
  const Tensor first = dense(xyz1, type), second = dense(xyz2, type);
  const auto there = nearest_of(first, second), back = nearest_of(second, first);
  return {there.first, back.first, there.second, back.second};
}

struct SideTensors {
  template <typename T>
  Side<T> pointers() const {
    return {points.size(1), reading<T>(points), reading<T>(grad), reading<int32_t>(nearest)};
  }

  Tensor points, grad, nearest;
};

Tensor gradient_of(const SideTensors& own, const SideTensors& other) {
  const Tensor grad = new_tensor(own.points.sizes(), own.points.options());
  run(grad, [&](auto zero) {
    using T = decltype(zero);
    return Backward<T>{grad.size(0), own.pointers<T>(), other.pointers<T>(), writing<T>(grad)};
  });
  return grad;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad_dist1, const Tensor& grad_dist2,
                                    const Tensor& xyz1, const Tensor& xyz2, const Tensor& idx1,
                                    const Tensor& idx2) {
  check_points(xyz1, xyz2);
  const auto type = compute_type(xyz1, xyz2);
  const auto side = [&](const Tensor& points, const char* grad_name, const Tensor& grad,
                        const char* index_name, const Tensor& index) {
    expect_one_per_point(grad_name, grad, points);
    expect_floating(kOp, grad_name, grad);
    expect_one_per_point(index_name, index, points);
    MMEXT_EXPECT_TYPE(index.scalar_type() == at::kInt, kOp, index_name, "int32", index);
    return SideTensors{dense(points, type), dense(grad, type), index.contiguous()};
  };
  const SideTensors first = side(xyz1, "grad_dist1", grad_dist1, "idx1", idx1);
  const SideTensors second = side(xyz2, "grad_dist2", grad_dist2, "idx2", idx2);
  return {dense(gradient_of(first, second), xyz1.scalar_type()),
          dense(gradient_of(second, first), xyz2.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(forward), Gradient::kInPython,
            "chamfer_distance(Tensor xyz1, Tensor xyz2) -> (Tensor, Tensor, Tensor, Tensor)");
  define_op(m, TORCH_FN(backward), Gradient::kRefused,
            "chamfer_distance_backward(Tensor grad_dist1, Tensor grad_dist2, Tensor xyz1, "
            "Tensor xyz2, Tensor idx1, Tensor idx2) -> (Tensor, Tensor)");
}

}  // namespace mmext::chamfer
