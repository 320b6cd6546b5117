// Neighbouring threads take neighbouring channels of a head, so each corner is one coalesced read.
#include "common/cuda.cuh"
#include "ms_deform_attn/kernel.h"

namespace mmext::attention {
namespace {

using gpu::kWarp;

constexpr const char* kName = "ms_deform_attn";

// A thread takes kCount channels of a row.
template <typename T, int kCount>
__global__ void forward_kernel(const Forward<T> p) {
  using A = Sum<T>;
  using Pack = gpu::Pack<T, kCount>;
  const Inputs<T>& in = p.in;
  const bool good = first_bad_level(in.levels, in.keys) < 0;
  const int64_t packs = in.channels / kCount;
  for (int64_t item = gpu::first_item(); item < in.rows * packs; item += gpu::item_stride()) {
    const int64_t row = item / packs, channel = (item - row * packs) * kCount;
    const int64_t first = first_key(in, map_of(in, row)) + channel;
    A sums[kCount] = {};
    for (int64_t l = 0, at = row * in.levels.count * in.points; good && l < in.levels.count; ++l) {
      const Level level = level_at(in.levels, l);
      for (int64_t point = 0; point < in.points; ++point, ++at) {
        const Sample<A> sample = locate(level, in.locations + 2 * at);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Pack values = {};
          if (sample.keys[i] >= 0) {
            values =
                *reinterpret_cast<const Pack*>(in.value + first + sample.keys[i] * in.key_stride);
          }
          const A share = corner_weight(sample, i, in.weights[at]);
#pragma unroll
          for (int k = 0; k < kCount; ++k) sums[k] += share * A(values.at[k]);
        }
      }
    }
    Pack result;
#pragma unroll
    for (int k = 0; k < kCount; ++k) result.at[k] = T(good ? sums[k] : A(NAN));
    reinterpret_cast<Pack*>(p.output)[item] = result;
  }
}

// A warp takes a row. The values' gradient is summed by atomics, or left to in_order_kernel.
template <typename T>
__global__ void backward_kernel(const Backward<T> p) {
  using A = Sum<T>;
  const Inputs<T>& in = p.in;
  const bool good = first_bad_level(in.levels, in.keys) < 0;
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = gpu::first_warp(); row < in.rows; row += gpu::warp_stride()) {
    const int64_t first = first_key(in, map_of(in, row));
    for (int64_t l = 0, at = row * in.levels.count * in.points; l < in.levels.count; ++l) {
      const Level level = good ? level_at(in.levels, l) : Level{};
      for (int64_t point = 0; point < in.points; ++point, ++at) {
        const Sample<A> sample = locate(level, in.locations + 2 * at);
        const A weight = in.weights[at], start = good ? 0 : A(NAN);
        Slopes<A> own = {start, start, start};
        for (int64_t c = lane; c < in.channels; c += kWarp) {
          const A grad = A(p.grad_output[row * in.channels + c]);
          A corners[4] = {};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (sample.keys[i] < 0) continue;
            const int64_t place = first + sample.keys[i] * in.key_stride + c;
            corners[i] = A(in.value[place]);
            if (p.in_order) continue;
            atomicAdd(p.grad_value + place, corner_weight(sample, i, weight) * grad);
          }
          const Slopes<A> slopes = slopes_of(sample, corners);
          own.value += grad * slopes.value;
          own.across += grad * slopes.across;
          own.down += grad * slopes.down;
        }
        const Slopes<A> sums = {gpu::warp_sum(own.value), gpu::warp_sum(own.across),
                                gpu::warp_sum(own.down)};
        if (lane == 0) {
          write_gradients(level, sums, weight, p.grad_locations + 2 * at, p.grad_weights + at);
        }
      }
    }
  }
}

// The number of warps that share a level of a head in in_order_kernel: a power of two.
template <typename T>
MMEXT_INLINE int owners_of(const Inputs<T>& in) {
  int owners = 1;
  while (owners < 32 && owners * kWarp < in.queries * in.points) owners *= 2;
  return owners;
}

template <typename T>
MMEXT_INLINE int64_t in_order_warps(const Inputs<T>& in) {
  return in.images * in.heads * in.levels.count * owners_of(in);
}

// The values' gradient, in a fixed order and with no workspace. A warp owns every so many keys of
// one level of a head. Its lanes search 32 samples at a time for those that touch its keys, and
// then take a channel each to add them.
template <typename T>
__global__ void in_order_kernel(const Backward<T> p) {
  using A = Sum<T>;
  const Inputs<T>& in = p.in;
  if (first_bad_level(in.levels, in.keys) >= 0) return;
  const int lane = threadIdx.x % kWarp, owners = owners_of(in);
  const int64_t samples = in.queries * in.points;
  for (int64_t warp = gpu::first_warp(); warp < in_order_warps(in); warp += gpu::warp_stride()) {
    const int64_t l = warp / owners % in.levels.count, map = warp / owners / in.levels.count;
    const Level level = level_at(in.levels, l);
    const auto owns = [&](int64_t key) { return key >= 0 && ((key ^ warp) & (owners - 1)) == 0; };
    const auto place_of = [&](int64_t s) {
      return (row_of(in, map, s / in.points) * in.levels.count + l) * in.points + s % in.points;
    };
    for (int64_t start = 0; start < samples; start += kWarp) {
      bool touches = false;
      if (start + lane < samples) {
        const Sample<A> sample = locate(level, in.locations + 2 * place_of(start + lane));
#pragma unroll
        for (int i = 0; i < 4; ++i) touches |= owns(sample.keys[i]);
      }
      for (unsigned found = __ballot_sync(gpu::kWholeWarp, touches); found; found &= found - 1) {
        const int64_t s = start + __popc(~found & (found - 1)), at = place_of(s);
        const Sample<A> sample = locate(level, in.locations + 2 * at);
        const T* const grad = p.grad_output + row_of(in, map, s / in.points) * in.channels;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (!owns(sample.keys[i])) continue;
          A* const sums = p.grad_value + first_key(in, map) + sample.keys[i] * in.key_stride;
          const A share = corner_weight(sample, i, in.weights[at]);
          for (int64_t c = lane; c < in.channels; c += kWarp) sums[c] += share * A(grad[c]);
        }
      }
    }
  }
}

}  // namespace

template <typename T>
void cuda(const Forward<T>& p, gpu::Stream stream) {
  constexpr int kCount = gpu::Pack<T>::kSize;
  const bool packed = p.in.channels % kCount == 0 && gpu::is_pack_aligned(p.in.value) &&
                      gpu::is_pack_aligned(p.output);
  gpu::launch(kName, packed ? forward_kernel<T, kCount> : forward_kernel<T, 1>,
              gpu::thread_per_item(p.in.rows * p.in.channels / (packed ? kCount : 1)), stream, p);
}

template <typename T>
void cuda(const Backward<T>& p, gpu::Stream stream) {
  gpu::launch(kName, backward_kernel<T>, gpu::warp_per_item(p.in.rows), stream, p);
  if (!p.in_order) return;
  gpu::launch(kName, in_order_kernel<T>, gpu::warp_per_item(in_order_warps(p.in)), stream, p);
}

template void cuda(const Forward<Half>&, gpu::Stream);
template void cuda(const Forward<BFloat16>&, gpu::Stream);
template void cuda(const Forward<float>&, gpu::Stream);
template void cuda(const Forward<double>&, gpu::Stream);
template void cuda(const Backward<Half>&, gpu::Stream);
template void cuda(const Backward<BFloat16>&, gpu::Stream);
template void cuda(const Backward<float>&, gpu::Stream);
template void cuda(const Backward<double>&, gpu::Stream);

}  // namespace mmext::attention
