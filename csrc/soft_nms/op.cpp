#include "common/op.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "nms/math.h"
#include "soft_nms/kernel.h"

namespace mmext::soft_nms {
namespace {

// The kept rows by descending score. `scores` is lowered in place, and `labels` may be null.
std::vector<int64_t> suppress(const Call& call, const Settings& settings, const double* boxes,
                              double* scores, const int64_t* labels, int64_t count) {
  // Sorting these orders rows by a key, and ties by row.
  std::vector<std::pair<uint64_t, int64_t>> keyed;
  const auto sorted_rows = [&] {
    std::sort(keyed.begin(), keyed.end());
    std::vector<int64_t> rows(keyed.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = keyed[i].second;
    keyed.clear();
    return rows;
  };

  // As in MMCV, the best box stays however low its score.
  int64_t best = 0;
  for (int64_t row = 1; row < count; ++row) {
    if (nms::rank_key(scores[row]) < nms::rank_key(scores[best])) best = row;
  }
  for (int64_t row = 0; row < count; ++row) {
    if (row != best && scores[row] < settings.min_score) continue;
    keyed.emplace_back(labels ? labels[row] : 0, row);
  }
  const std::vector<int64_t> rows = sorted_rows();

  const auto keep = std::make_unique<bool[]>(count);
  for (size_t begin = 0, end = 0; begin < rows.size(); begin = end) {
    while (end < rows.size() && (!labels || labels[rows[end]] == labels[rows[begin]])) ++end;
    with_isa(call, [&](auto isa) {
      cpu<isa.value>({settings, boxes, &rows[begin], int64_t(end - begin), scores, keep.get()});
    });
  }
  for (const int64_t row : rows) {
    if (keep[row]) keyed.emplace_back(nms::rank_key(scores[row]), row);
  }
  return sorted_rows();
}

// Writes the kept rows, and returns their number.
int64_t run(const Call& call, Data boxes, Data scores, Data labels, int64_t count, double threshold,
            double sigma, double min_score, double offset, int64_t method, Data kept) {
  const Settings settings = {threshold, sigma, min_score, offset, Method(method)};
  const std::vector<int64_t> rows = suppress(call, settings, boxes, scores, labels, count);
  std::copy(rows.begin(), rows.end(), static_cast<int64_t*>(kept));
  return rows.size();
}

}  // namespace

MMEXT_ENTRY(soft_nms, run)

}  // namespace mmext::soft_nms
