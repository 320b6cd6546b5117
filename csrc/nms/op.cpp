#include "common/op.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "nms/kernel.h"

namespace mmext::nms {
namespace {

// Rows by descending score, ties by index, NaN last. A radix sort: a comparison sort would take
// longer than the suppression itself.
template <typename T>
std::vector<int64_t> rank(const T* scores, int64_t count) {
  std::vector<Key<T>> keys(count);
  for (int64_t i = 0; i < count; ++i) keys[i] = rank_key(scores[i]);
  std::vector<int64_t> order(count), next(count);
  std::iota(order.begin(), order.end(), 0);
  for (size_t shift = 0; shift < 8 * sizeof(T); shift += 8) {
    std::array<int64_t, 257> start{};
    for (const Key<T> key : keys) ++start[(key >> shift & 255) + 1];
    std::partial_sum(start.begin(), start.end(), start.begin());
    for (const int64_t row : order) next[start[keys[row] >> shift & 255]++] = row;
    order.swap(next);
  }
  return order;
}

// Writes the kept rows, best first, and returns their number. `label_data` may be null.
int64_t suppress_on_cpu(const Call& call, Data boxes, int64_t count, int64_t columns,
                        Data label_data, bool clockwise, int64_t offset, double threshold,
                        Data scores, bool wide_scores, Data kept) {
  const std::vector<int64_t> order =
      wide_scores ? rank<double>(scores, count) : rank<float>(scores, count);

  // Labels are run one by one. Shifting their boxes apart instead would cost precision.
  const int64_t* const labels = label_data;
  const auto by_label = [&](int64_t a, int64_t b) { return labels && labels[a] < labels[b]; };
  std::vector<int64_t> grouped = order;
  if (labels) std::stable_sort(grouped.begin(), grouped.end(), by_label);

  const auto keep = std::make_unique<bool[]>(count);
  for (auto begin = grouped.begin(); begin != grouped.end();) {
    const auto end = std::upper_bound(begin, grouped.end(), *begin, by_label);
    with_isa_and_type(call, [&](auto isa, auto zero) {
      using T = decltype(zero);
      cpu<isa.value, T>({boxes, &*begin, end - begin, Kind(columns), T(clockwise ? 1 : -1),
                         T(offset), T(threshold), keep.get()});
    });
    begin = end;
  }
  int64_t* const rows = kept;
  return std::copy_if(order.begin(), order.end(), rows, [&](int64_t row) { return keep[row]; }) -
         rows;
}

void rank_keys(const Call& call, Data scores, int64_t count, Data keys) {
  run_on_gpu(call, [&](auto stream) {
    with_compute_type(
        call, [&](auto zero) { cuda_rank_keys<decltype(zero)>(scores, count, keys, stream); });
  });
}

int64_t workspace_bytes(const Call& call, int64_t count, int64_t columns) {
  int64_t bytes = 0;
  run_on_gpu(call, [&](auto) {
    with_compute_type(call, [&](auto zero) {
      bytes = cuda_workspace_bytes<decltype(zero)>(count, Kind(columns));
    });
  });
  return bytes;
}

void suppress_on_gpu(const Call& call, Data boxes, int64_t count, int64_t columns, Data labels,
                     bool clockwise, int64_t offset, double threshold, Data order, Data workspace,
                     Data kept, Data kept_count) {
  run_on_gpu(call, [&](auto stream) {
    with_compute_type(call, [&](auto zero) {
      using T = decltype(zero);
      cuda(DeviceProblem<T>{boxes, order, labels, count, Kind(columns), T(clockwise ? 1 : -1),
                            T(offset), T(threshold), workspace.address, kept, kept_count},
           stream);
    });
  });
}

}  // namespace

MMEXT_ENTRY(nms_cpu, suppress_on_cpu)
MMEXT_ENTRY(nms_gpu_rank_keys, rank_keys)
MMEXT_ENTRY(nms_gpu_workspace_bytes, workspace_bytes)
MMEXT_ENTRY(nms_gpu, suppress_on_gpu)

}  // namespace mmext::nms
