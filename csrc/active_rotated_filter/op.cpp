#include <vector>

#include "active_rotated_filter/kernel.h"
#include "common/op.h"

namespace mmext::arf {
namespace {

constexpr const char* kOp = "active_rotated_filter";

// The index table, counted from 0 and laid out as [rotations, entries].
struct Table {
  int64_t orientations, size, rotations, entries;
  std::vector<int32_t> targets;  // where each entry of a filter goes
  std::vector<int32_t> sources;  // the inverse
};

bool is_power_of_two_up_to(int64_t n, int64_t most) { return n > 0 && n <= most && !(n & (n - 1)); }

Table read_table(const Tensor& indices) {
  MMEXT_EXPECT(indices.dim() == 4, kOp, "indices", "of shape [orientations, k, k, rotations]",
               indices.sizes());
  MMEXT_EXPECT_TYPE(indices.scalar_type() == at::kInt, kOp, "indices", "int32", indices);
  const int64_t orientations = indices.size(0), size = indices.size(1), rotations = indices.size(3);
  MMEXT_EXPECT(size == indices.size(2), kOp, "indices", "for a square filter", indices.sizes());
  MMEXT_EXPECT(size == 1 || size == 3, kOp, "the kernel size of indices", "1 or 3", size);
  MMEXT_EXPECT(is_power_of_two_up_to(orientations, 128), kOp, "the orientations of indices",
               "a power of two up to 128", orientations);
  MMEXT_EXPECT(is_power_of_two_up_to(rotations, 8), kOp, "the rotations of indices", "1, 2, 4 or 8",
               rotations);

  const int64_t entries = orientations * size * size;
  const std::vector<int32_t> unset(rotations * entries, -1);
  Table table = {orientations, size, rotations, entries, unset, unset};
  const Tensor given = indices.contiguous();
  const int32_t* value = given.const_data_ptr<int32_t>();
  for (int32_t entry = 0; entry < entries; ++entry) {
    for (int64_t r = 0; r < rotations; ++r, ++value) {
      const bool in_range = *value >= 1 && *value <= entries;
      MMEXT_EXPECT(in_range && table.sources[r * entries + *value - 1] < 0, kOp,
                   "each column of indices", c10::str("a permutation of 1..", entries), *value,
                   in_range ? " twice" : "", " in column ", r, ". rotation_indices() builds one.");
      table.sources[r * entries + *value - 1] = entry;
      table.targets[r * entries + entry] = *value - 1;
    }
  }
  return table;
}

Tensor forward(const Tensor& input, const Tensor& indices) {
  MMEXT_EXPECT(input.dim() == 5, kOp, "input", "of shape [outputs, inputs, orientations, k, k]",
               input.sizes());
  expect_floating(kOp, "input", input);
  MMEXT_EXPECT(input.size(3) == input.size(4), kOp, "input", "a square filter", input.sizes());
  MMEXT_EXPECT(input.numel() > 0, kOp, "input", "not empty", input.sizes());
  const Table t = read_table(indices);
  MMEXT_EXPECT(input.sizes().slice(2) == indices.sizes().slice(0, 3), kOp,
               "the last three sizes of input",
               c10::str("the first three of indices, ", indices.sizes().slice(0, 3)),
               input.sizes().slice(2));

  const int64_t outputs = input.size(0), inputs = input.size(1);
  const Tensor filters = input.contiguous();
  Tensor result =
      at::empty({outputs * t.rotations, inputs * t.orientations, t.size, t.size}, input.options());
  const auto move = [&](auto zero) {
    using T = decltype(zero);
    with_isa([&](auto isa) {
      cpu_forward<isa.value, T>({static_cast<const T*>(filters.const_data_ptr()),
                                 static_cast<T*>(result.data_ptr()), outputs, inputs, t.entries,
                                 t.rotations, t.sources.data()});
    });
  };
  const auto bytes = input.element_size();
  bytes == 2 ? move(uint16_t{}) : bytes == 4 ? move(uint32_t{}) : move(uint64_t{});
  return result;
}

Tensor backward(const Tensor& grad_output, const Tensor& indices) {
  const Table t = read_table(indices);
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
  const Tensor copies = dense(grad_output, compute_type(grad_output));
  Tensor result = at::empty({outputs, inputs, t.orientations, t.size, t.size}, copies.options());
  with_isa_and_type(copies.scalar_type(), [&](auto isa, auto zero) {
    using T = decltype(zero);
    cpu_backward<isa.value, T>({copies.const_data_ptr<T>(), result.data_ptr<T>(), outputs, inputs,
                                t.entries, t.rotations, t.targets.data()});
  });
  return dense(result, grad_output.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmext, m) {
  define_op(m, Gradient::kInPython,
            "active_rotated_filter(Tensor input, Tensor indices) -> Tensor");
  define_op(m, Gradient::kRefused,
            "active_rotated_filter_backward(Tensor grad_output, Tensor indices) -> Tensor");
}

TORCH_LIBRARY_IMPL(mmext, CPU, m) {
  m.impl("active_rotated_filter", TORCH_FN(forward));
  m.impl("active_rotated_filter_backward", TORCH_FN(backward));
}

}  // namespace mmext::arf
