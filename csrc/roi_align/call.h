// What the operators that run RoIAlign's kernels share.
#pragma once

#include "common/roi_call.h"
#include "roi_align/kernel.h"

namespace mmext::roi::align {

inline void check(const char* op, const Call& call, const Settings& settings,
                  const char* ratio_name = "sampling_ratio") {
  constexpr int64_t kMostSamples = 1024;
  call.expect_scale(settings.scale);
  MMEXT_EXPECT(settings.ratio <= kMostSamples, op, ratio_name, c10::str("at most ", kMostSamples),
               settings.ratio);
}

// MMCV takes any ratio that is not positive for the adaptive one.
inline Settings settings_of(double scale, int64_t ratio, bool aligned, bool clockwise) {
  return {scale, std::max<int64_t>(ratio, 0), aligned, clockwise};
}

inline Tensor room_for_regions(const Call& call, const Tensor& like) {
  return new_tensor({call.shape().rois, sizeof(Region)}, like.options().dtype(at::kByte));
}

}  // namespace mmext::roi::align
