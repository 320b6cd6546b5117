#pragma once

#include "common/cpu.h"
#include "common/cuda.h"
#include "focal_loss/math.h"

namespace mmext::focal {

template <Isa, typename T>
void cpu(const Problem<T>& problem);

template <typename T>
void cuda(const Problem<T>& problem, gpu::Stream stream);

}  // namespace mmext::focal
