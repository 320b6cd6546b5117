#include "common/op.h"

#include "common/conv.h"

namespace mmext::depthwise {
namespace {

void max_pool(const Call& call, Window window, Data input, Data output) {
  with_isa_and_type(call, [&](auto isa, auto zero) {
    cpu_max_pool<isa.value, decltype(zero)>(window, input, output);
  });
}

}  // namespace

MMEXT_ENTRY(max_pool, max_pool)

}  // namespace mmext::depthwise
