// What the op.cpp files know of CUDA. It needs no header of the toolkit.
#pragma once

namespace mmext::gpu {

struct Stream {
  void* handle;
};

}  // namespace mmext::gpu
