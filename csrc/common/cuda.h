// The CUDA declarations that the op.cpp files need, without any header of the toolkit.
#pragma once

namespace mmext::gpu {

struct Stream {
  void* handle;
};

}  // namespace mmext::gpu
