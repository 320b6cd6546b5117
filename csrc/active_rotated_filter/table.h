// Checking and reading the table of indices.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "common/op.h"

namespace mmext::arf {

constexpr const char* kOp = "active_rotated_filter";

struct TableShape {
  int64_t orientations, size, rotations, entries;
};

inline bool is_power_of_two_up_to(int64_t n, int64_t most) {
  return n > 0 && n <= most && !(n & (n - 1));
}

inline TableShape shape_of(const Tensor& indices) {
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
  return {orientations, size, rotations, orientations * size * size};
}

// Counted from 0 and laid out as [rotations, entries].
struct Table {
  std::vector<int32_t> targets;  // where each entry of a filter goes
  std::vector<int32_t> sources;  // the inverse
};

// For `indices` on the CPU. Raises unless each column is a permutation.
inline Table read_table(const Tensor& indices) {
  const TableShape shape = shape_of(indices);
  const int64_t entries = shape.entries;
  const std::vector<int32_t> unset(shape.rotations * entries, -1);
  Table table = {unset, unset};
  const Tensor given = indices.contiguous();
  const int32_t* value = given.const_data_ptr<int32_t>();
  for (int32_t entry = 0; entry < entries; ++entry) {
    for (int64_t r = 0; r < shape.rotations; ++r, ++value) {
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

// The tables on a GPU that have passed. Reading one synchronises, so it is done once for each
// version of a tensor. The kernels turn what a later, unversioned write breaks into NaN.
class CheckedTables {
 public:
  void check(const Tensor& indices, bool may_synchronise) {
    Key key = {indices.storage().getWeakStorageImpl(), indices.const_data_ptr(),
               indices.is_inference() ? 0 : indices._version(), indices.sizes().vec(),
               indices.strides().vec()};
    if (const std::lock_guard lock(mutex_); std::count(keys_.begin(), keys_.end(), key)) return;
    if (!may_synchronise) return;
    read_table(indices.cpu());
    const std::lock_guard lock(mutex_);
    const auto outdated = [&](const Key& old) {
      return std::get<0>(old).expired() ||
             (std::get<1>(old) == std::get<1>(key) && std::get<2>(old) != std::get<2>(key));
    };
    keys_.erase(std::remove_if(keys_.begin(), keys_.end(), outdated), keys_.end());
    keys_.push_back(std::move(key));
  }

 private:
  // The weak reference holds no memory, but keeps a new storage from passing for a dead one.
  using Key = std::tuple<c10::weak_intrusive_ptr<c10::StorageImpl>, const void*, int64_t,
                         std::vector<int64_t>, std::vector<int64_t>>;
  std::mutex mutex_;
  std::vector<Key> keys_;
};

template <typename Stream>
Tensor checked_on_gpu(const Tensor& indices, Stream stream) {
  static auto& tables = *new CheckedTables;  // Never destroyed: torch may be gone by then.
  tables.check(indices, /*may_synchronise=*/!is_capturing(stream));
  return indices.contiguous();
}

}  // namespace mmext::arf
