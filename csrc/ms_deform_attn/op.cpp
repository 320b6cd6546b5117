#include "common/op.h"

#include <cinttypes>

#include "ms_deform_attn/kernel.h"

namespace mmext::attention {
namespace {

struct InputWords {
  static constexpr const char* kLetters = "qqqqqqqQQQQQ";

  template <typename T>
  Inputs<T> as() const {
    return {images, keys,      heads,  channels, queries, points, {levels, shapes, starts},
            value,  locations, weights};
  }

  int64_t images, keys, heads, channels, queries, levels, points;
  Data value, shapes, starts, locations, weights;
};

void check(const Levels& levels, int64_t keys) {
  const int64_t bad = first_bad_level(levels, keys);
  if (bad < 0) return;
  const Level level = level_at(levels, bad);
  refuse(
      "spatial_shapes and level_start_index must be levels that follow one another within value's "
      "%" PRId64 " keys, with sides of 0 to 2^22, got %" PRId64 " x %" PRId64 " from key %" PRId64
      " for level %" PRId64,
      keys, level.height, level.width, level.start, bad);
}

// Runs the kernel of make(T{}).
template <typename Make>
void run(const Call& call, const Make& make) {
  dispatch(
      call,
      [&](auto isa, auto zero) {
        const auto problem = make(zero);
        check(problem.in.levels, problem.in.keys);
        cpu<isa.value>(problem);
      },
      [&](auto stream, auto zero) { cuda(make(zero), stream); });
}

void forward(const Call& call, InputWords in, Data output) {
  run(call, [&](auto zero) { return Forward<decltype(zero)>{in.as<decltype(zero)>(), output}; });
}

void backward(const Call& call, InputWords in, Data grad_output, Data grad_value,
              Data grad_locations, Data grad_weights, bool in_order) {
  run(call, [&](auto zero) {
    using T = decltype(zero);
    return Backward<T>{in.as<T>(), grad_output, grad_value, grad_locations, grad_weights, in_order};
  });
}

}  // namespace

MMEXT_ENTRY(ms_deform_attn, forward)
MMEXT_ENTRY(ms_deform_attn_backward, backward)

}  // namespace mmext::attention
