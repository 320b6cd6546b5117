#pragma once

#include "common/cpu.h"
#include "common/cuda.h"

namespace mmext::prior {

// Lengths are in units of the image's width and height.
struct Problem {
  int64_t height, width, priors;
  const double* reaches;  // [priors, 4]: from a cell's centre to x1, y1, x2 and y2
  double step_x, step_y, offset;
  bool clip;
  float variance[4];
  float *boxes, *variances;  // [height, width, priors, 4]
};

template <Isa>
void cpu(const Problem& problem);

// `reaches` stays in the host's memory.
void cuda(const Problem& problem, gpu::Stream stream);

}  // namespace mmext::prior
