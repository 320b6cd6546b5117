#include "common/op.h"

#include "focal_loss/kernel.h"

namespace mmext::focal {
namespace {

void check_labels(bool softmax, const int64_t* labels, int64_t rows, int64_t classes) {
  for (int64_t row = 0; row < rows; ++row) {
    if (labels[row] <= classes - softmax) continue;
    refuse("each label in target must be %s the number of classes, %lld, got %lld in row %lld",
           softmax ? "below" : "at most", (long long)classes, (long long)labels[row],
           (long long)row);
  }
}

// The loss, or with `grad_output` the gradient of the input.
void run(const Call& call, bool softmax, int64_t rows, int64_t classes, Data input, Data target,
         Data weight, double gamma, double alpha, Data loss, Data grad_output, bool grad_varies,
         Data grad_input) {
  const auto problem = [&](auto zero) {
    using T = decltype(zero);
    return Problem<T>{softmax,       rows,          classes, input,       target,      weight,
                      Sum<T>(gamma), Sum<T>(alpha), loss,    grad_output, grad_varies, grad_input};
  };
  dispatch(
      call,
      [&](auto isa, auto zero) {
        // A GPU would have to synchronise to check. There such a label gives NaN.
        check_labels(softmax, target, rows, classes);
        cpu<isa.value>(problem(zero));
      },
      [&](auto stream, auto zero) { cuda(problem(zero), stream); });
}

}  // namespace

MMEXT_ENTRY(focal_loss, run)

}  // namespace mmext::focal
