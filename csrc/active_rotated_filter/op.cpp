#include "common/op.h"

#include <vector>

#include "active_rotated_filter/kernel.h"

namespace mmext::arf {
namespace {

// Counted from 0 and laid out as [rotations, entries].
struct Table {
  std::vector<int32_t> targets;  // where each entry of a filter goes
  std::vector<int32_t> sources;  // the inverse
};

// From `indices` in the host's memory. Each column must be a permutation.
Table read_table(const int32_t* value, int64_t entries, int64_t rotations) {
  const std::vector<int32_t> unset(rotations * entries, -1);
  Table table = {unset, unset};
  for (int32_t entry = 0; entry < entries; ++entry) {
    for (int r = 0; r < rotations; ++r, ++value) {
      const bool in_range = *value >= 1 && *value <= entries;
      if (!in_range || table.sources[r * entries + *value - 1] >= 0) {
        refuse(
            "each column of indices must be a permutation of 1..%d, got %d%s in column %d. "
            "rotation_indices() builds one.",
            int(entries), *value, in_range ? " twice" : "", r);
      }
      table.sources[r * entries + *value - 1] = entry;
      table.targets[r * entries + entry] = *value - 1;
    }
  }
  return table;
}

void check_table(const Call&, Data indices, int64_t entries, int64_t rotations) {
  read_table(indices, entries, rotations);
}

void forward(const Call& call, Data filters, Data copies, int64_t outputs, int64_t inputs,
             int64_t entries, int64_t rotations, Data indices) {
  const auto move = [&](auto zero) {
    Problem<decltype(zero)> problem = {filters, copies,    outputs, inputs,
                                       entries, rotations, indices};
    if (run_on_gpu(call, [&](auto stream) { cuda_forward(problem, stream); })) return;
    const Table table = read_table(indices, entries, rotations);
    problem.table = table.sources.data();
    with_isa(call, [&](auto isa) { cpu_forward<isa.value>(problem); });
  };
  if (call.type == Type::kFloat) return move(uint32_t{});
  call.type == Type::kDouble ? move(uint64_t{}) : move(uint16_t{});
}

void backward(const Call& call, Data copies, Data filters, int64_t outputs, int64_t inputs,
              int64_t entries, int64_t rotations, Data indices) {
  const auto problem = [&](auto zero, const int32_t* table) {
    return Problem<decltype(zero)>{copies, filters, outputs, inputs, entries, rotations, table};
  };
  dispatch(
      call,
      [&](auto isa, auto zero) {
        const Table table = read_table(indices, entries, rotations);
        cpu_backward<isa.value>(problem(zero, table.targets.data()));
      },
      [&](auto stream, auto zero) { cuda_backward(problem(zero, indices), stream); });
}

}  // namespace

MMEXT_ENTRY(check_rotation_table, check_table)
MMEXT_ENTRY(active_rotated_filter, forward)
MMEXT_ENTRY(active_rotated_filter_backward, backward)

}  // namespace mmext::arf
