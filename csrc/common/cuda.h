// What the operators' torch side knows of CUDA. It needs no header of the toolkit.
#pragma once

namespace mmext::gpu {

struct Stream {
  void* handle;
};

// Whether the stream is being recorded into a CUDA graph, when nothing may synchronise.
bool is_capturing(Stream stream);

}  // namespace mmext::gpu
