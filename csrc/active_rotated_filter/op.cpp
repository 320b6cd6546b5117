#include "active_rotated_filter/kernel.h"
#include "active_rotated_filter/table.h"

namespace mmext::arf {
namespace {

Tensor forward(const Tensor& input, const Tensor& indices) {
  MMEXT_EXPECT(input.dim() == 5, kOp, "input", "of shape [outputs, inputs, orientations, k, k]",
               input.sizes());
  expect_floating(kOp, "input", input);
  MMEXT_EXPECT(input.size(3) == input.size(4), kOp, "input", "a square filter", input.sizes());
  MMEXT_EXPECT(input.numel() > 0, kOp, "input", "not empty", input.sizes());
  const TableShape t = shape_of(indices);
  MMEXT_EXPECT(input.sizes().slice(2) == indices.sizes().slice(0, 3), kOp,
               "the last three sizes of input",
               c10::str("the first three of indices, ", indices.sizes().slice(0, 3)),
               input.sizes().slice(2));

  const int64_t outputs = input.size(0), inputs = input.size(1);
  const Tensor filters = input.contiguous();
  Tensor result =
      new_tensor({outputs * t.rotations, inputs * t.orientations, t.size, t.size}, input.options());
  const auto move = [&](auto zero) {
    using T = decltype(zero);
    const auto problem = [&](const int32_t* table) -> Problem<T> {
      return {static_cast<const T*>(filters.const_data_ptr()),
              static_cast<T*>(result.data_ptr()),
              outputs,
              inputs,
              t.entries,
              t.rotations,
              table};
    };
    const auto on_gpu = [&](auto stream) {
      const Tensor table = checked_on_gpu(indices, stream);
      cuda_forward(problem(table.const_data_ptr<int32_t>()), stream);
    };
    if (run_on_gpu(input.device(), on_gpu)) return;
    const Table table = read_table(indices);
    with_isa([&](auto isa) { cpu_forward<isa.value>(problem(table.sources.data())); });
  };
  const auto bytes = input.element_size();
  bytes == 2 ? move(uint16_t{}) : bytes == 4 ? move(uint32_t{}) : move(uint64_t{});
  return result;
}

Tensor backward(const Tensor& grad_output, const Tensor& indices) {
  const TableShape t = shape_of(indices);
  expect_floating(kOp, "grad_output", grad_output);
  MMEXT_EXPECT(grad_output.dim() == 4 && grad_output.numel() > 0 &&
                   grad_output.size(0) % t.rotations == 0 &&
                   grad_output.size(1) % t.orientations == 0 && grad_output.size(2) == t.size &&
                   grad_output.size(3) == t.size,
               kOp, "grad_output",
               c10::str("of shape [outputs * ", t.rotations, ", inputs * ", t.orientations, ", ",
                        t.size, ", ", t.size, "] and not empty"),
               grad_output.sizes());

  const int64_t outputs = grad_output.size(0) / t.rotations;
  const int64_t inputs = grad_output.size(1) / t.orientations;
  Tensor result;
  // Sums the copies in T, with run(problem).
  const auto sum_as = [&](auto zero, const int32_t* table, const auto& run) {
    using T = decltype(zero);
    const Tensor copies = dense(grad_output, c10::CppTypeToScalarType<T>::value);
    result = new_tensor({outputs, inputs, t.orientations, t.size, t.size}, copies.options());
    run(Problem<T>{copies.const_data_ptr<T>(), result.data_ptr<T>(), outputs, inputs, t.entries,
                   t.rotations, table});
  };
  const auto on_gpu = [&](auto stream) {
    const Tensor table = checked_on_gpu(indices, stream);
    with_floating_type(grad_output.scalar_type(), [&](auto zero) {
      sum_as(zero, table.const_data_ptr<int32_t>(),
             [&](const auto& p) { cuda_backward(p, stream); });
    });
  };
  if (run_on_gpu(grad_output.device(), on_gpu)) return result;
  const Table table = read_table(indices);
  with_isa_and_type(compute_type(grad_output), [&](auto isa, auto zero) {
    sum_as(zero, table.targets.data(), cpu_backward<isa.value, decltype(zero)>);
  });
  return dense(result, grad_output.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, TORCH_FN(forward), Gradient::kInPython,
            "active_rotated_filter(Tensor input, Tensor indices) -> Tensor");
  define_op(m, TORCH_FN(backward), Gradient::kRefused,
            "active_rotated_filter_backward(Tensor grad_output, Tensor indices) -> Tensor");
}

}  // namespace mmext::arf
