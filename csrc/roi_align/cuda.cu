// A team of threads takes a bin. Its members each locate a sample, in float64, and then each
// applies them all to its own channels. On a channels-last map a team is a warp, whose reads of a
// cell's channels are coalesced. On a planar map, or with few channels, it is one lane of each of a
// block's warps, so that a warp takes neighbouring bins of one plane.
#include "common/roi.cuh"
#include "roi_align/kernel.h"

namespace mmext::roi::align {
namespace {

using gpu::kWarp;

constexpr const char* kName = "roi_align";
constexpr int kMemberChannels = 8;
// In the deterministic backward pass a warp owns a patch of cells, a lane each, in this many
// channels.
constexpr int kPatchRows = 4, kPatchColumns = kWarp / kPatchRows, kPatchChannels = 32;
using WarpPatches = Patches<kPatchRows, kPatchColumns>;
// A sample touches cells up to 1 away. The rest is for rounding.
constexpr double kTouch = 1.0625;

struct PlaceJob {
  Shape s;
  Pyramid pyramid;
  Settings settings;
  const double* rois;
  Placed* placed;
};

// Along an axis, the samples lie within `reach` of `middle`.
struct Stretch {
  double middle, reach;
};

MMEXT_DEVICE Stretch stretch_of(const Axis& axis) {
  return {((axis.first + axis.end - 1) / 2 + axis.shift) * axis.step,
          magnitude((axis.end - 1 - axis.first) / 2 * axis.step)};
}

__global__ void place_kernel(const PlaceJob job) {
  for (int64_t i = gpu::first_item(); i < job.s.rois; i += gpu::item_stride()) {
    const int number = level_of(job.pyramid, i);
    const Level level = job.pyramid.levels[number];
    const Shape s = on_level(job.s, level);
    const Region r = make_region(s, job.settings, level.scale, job.rois + i * s.columns);
    const Stretch u = stretch_of(r.across), v = stretch_of(r.down);
    const double c = magnitude(r.cos), n = magnitude(r.sin);
    const double y = r.y + u.middle * r.sin + v.middle * r.cos;
    const double x = r.x + u.middle * r.cos - v.middle * r.sin;
    const double dy = u.reach * n + v.reach * c + kTouch, dx = u.reach * c + v.reach * n + kTouch;
    const auto cell = [](double at, int64_t size) { return int32_t(clamp(at, 0.0, double(size))); };
    job.placed[i] = {r,
                     number,
                     cell(y - dy, s.height),
                     cell(y + dy + 1, s.height),
                     cell(x - dx, s.width),
                     cell(x + dx + 1, s.width)};
  }
}

template <typename Problem, typename A>
struct Job {
  Problem p;
  Settings settings;
  const Placed* placed;
  A* points;
  int64_t tiles;
  int members;  // of a team. With fewer than a warp has, they are in different warps.
};

// A seat is a thread's part in a tile: a bin, and every `members`th channel from `channel` on.
struct Seat {
  int64_t roi, bin, channel;
  int member, members;
};

MMEXT_DEVICE Seat seat_in(const Shape& s, int members, int64_t tile) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int member = members == kWarp ? lane : warp, team = members == kWarp ? warp : lane;
  const int64_t groups = ceil_div(s.channels, members * kMemberChannels);
  const int64_t number = tile / groups * (blockDim.x / members) + team;
  // A team that has no bin still has to reach the barriers. It gets no channel.
  if (number >= s.rois * s.bins) return {s.rois - 1, s.bins - 1, s.channels, member, members};
  return {number / s.bins, number % s.bins, tile % groups * members * kMemberChannels + member,
          member, members};
}

// The whole team calls visit(spot) for each of its bin's samples that is on the map.
template <typename A, typename Visit>
MMEXT_DEVICE void for_spots(const Shape& s, const Region& r, const Settings& settings,
                            const Seat& seat, const Visit& visit) {
  const bool one_warp = seat.members == kWarp;
  const int step = one_warp ? 1 : kWarp;
  Spot<A>* const spots = gpu::shared<Spot<A>>() + (threadIdx.x - seat.member * step);
  const Run rows = run_of(r.down, seat.bin / s.bins_w, longest_run(s, settings));
  const Run columns = run_of(r.across, seat.bin % s.bins_w, longest_run(s, settings));
  const int64_t total = rows.count * columns.count;
  // Where teams cross warps, every warp has the same bins, so all agree on the vote.
  for (int64_t first = 0;
       one_warp ? first < total : __ballot_sync(gpu::kWholeWarp, first < total) != 0;
       first += seat.members) {
    const int64_t i = first + seat.member;
    if (i < total) {
      spots[seat.member * step] =
          spot_of<A>(s, r, rows, columns, i / columns.count, i % columns.count);
    }
    one_warp ? __syncwarp() : __syncthreads();
    for (int j = 0; j < lesser<int64_t>(seat.members, total - first); ++j) {
      if (spots[j * step].cells[0] >= 0) visit(spots[j * step]);
    }
    one_warp ? __syncwarp() : __syncthreads();
  }
}

// Calls visit(k, channel) for each of a seat's channels.
template <typename Visit>
MMEXT_DEVICE void for_channels(const Shape& s, const Seat& seat, const Visit& visit) {
#pragma unroll
  for (int k = 0; k < kMemberChannels; ++k) {
    const int64_t channel = seat.channel + k * seat.members;
    if (channel < s.channels) visit(k, channel);
  }
}

template <bool kMax, typename T>
__global__ void forward_kernel(const Job<Forward<T>, Sum<T>> job) {
  using A = Sum<T>;
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Seat seat = seat_in(job.p.s, job.members, tile);
    const Region& r = job.placed[seat.roi].region;
    const Level level = job.p.pyramid.levels[job.placed[seat.roi].level];
    const Shape s = on_level(job.p.s, level);
    const T* const map = map_of<T>(s, level, r.image);
    const int64_t channel_step = map_at(s, 1, 0), cell_step = map_at(s, 0, 1);
    A values[kMemberChannels] = {}, ys[kMemberChannels] = {}, xs[kMemberChannels] = {};
    int64_t seen = 0;
    for_spots<A>(s, r, job.settings, seat, [&](const Spot<A> spot) {
      for_channels(s, seat, [&](int k, int64_t channel) {
        A value = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          value += spot.weights[i] * A(map[spot.cells[i] * cell_step + channel * channel_step]);
        }
        if (!kMax) values[k] += value;
        if (kMax && (seen == 0 || beats(value, values[k]))) {
          values[k] = value, ys[k] = spot.y, xs[k] = spot.x;
        }
      });
      ++seen;
    });
    const A weight = kMax ? A(1) : A(r.weight);
    for_channels(s, seat, [&](int k, int64_t channel) {
      if constexpr (kMax) {
        if (zero_wins(r, seen, values[k])) values[k] = 0, ys[k] = xs[k] = -1;
        job.points[pooled_at(s, 2 * s.channels, seat.roi, channel, seat.bin)] = ys[k];
        job.points[pooled_at(s, 2 * s.channels, seat.roi, s.channels + channel, seat.bin)] = xs[k];
      }
      job.p.output[pooled_at(s, s.channels, seat.roi, channel, seat.bin)] = T(values[k] * weight);
    });
  }
}

template <typename T>
__global__ void atomic_backward_kernel(const Job<Backward<T>, Sum<T>> job) {
  using A = Sum<T>;
  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Seat seat = seat_in(job.p.s, job.members, tile);
    const Region& r = job.placed[seat.roi].region;
    const Level level = job.p.pyramid.levels[job.placed[seat.roi].level];
    const Shape s = on_level(job.p.s, level);
    A* const sums = map_of<A>(s, level, r.image);
    const int64_t channel_step = map_at(s, 1, 0), cell_step = map_at(s, 0, 1);
    const A weight = A(r.weight);
    A grads[kMemberChannels] = {};
    for_channels(s, seat, [&](int k, int64_t channel) {
      grads[k] =
          A(job.p.grad_output[pooled_at(s, s.channels, seat.roi, channel, seat.bin)]) * weight;
    });
    for_spots<A>(s, r, job.settings, seat, [&](const Spot<A> spot) {
      for_channels(s, seat, [&](int k, int64_t channel) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          atomicAdd(sums + spot.cells[i] * cell_step + channel * channel_step,
                    spot.weights[i] * grads[k]);
        }
      });
    });
  }
}

MMEXT_DEVICE bool reaches(const Placed& placed, const Patch& patch) {
  return placed.level == patch.level && placed.top < patch.top + kPatchRows &&
         placed.bottom > patch.top && placed.left < patch.left + kPatchColumns &&
         placed.right > patch.left && placed.region.image == patch.image;
}

// The samples of an axis, in any bin, that lie within a stretch. A step may be zero or negative.
MMEXT_DEVICE Run run_within(const Axis& axis, const Stretch& stretch, int64_t longest) {
  const double a = (stretch.middle - stretch.reach) / axis.step - axis.shift;
  const double b = (stretch.middle + stretch.reach) / axis.step - axis.shift;
  const double first = greater(::ceil(lesser(a, b)), axis.first);
  const double end = lesser(::floor(greater(a, b)) + 1, axis.end);
  return {first, int64_t(clamp(end - first, 0.0, double(longest)))};
}

MMEXT_DEVICE int64_t bin_of(const Axis& axis, const Run& run, int64_t i, int64_t bins) {
  return int64_t(clamp((run.first + double(i)) / axis.per_bin, 0.0, double(bins - 1)));
}

template <typename A>
struct BinSpot : Cells<A, 4> {
  int64_t bin;
};

// The whole warp calls visit(spot), in order, for each of a RoI's samples that may touch a patch.
template <typename A, typename Visit>
MMEXT_DEVICE void for_spots_near(const Shape& s, const Region& r, const Settings& settings,
                                 const Patch& patch, const Visit& visit) {
  constexpr double kHalfHeight = (kPatchRows - 1) / 2.0, kHalfWidth = (kPatchColumns - 1) / 2.0;
  constexpr double kDown = kHalfHeight + kTouch, kAcross = kHalfWidth + kTouch;
  const double dy = double(patch.top) + kHalfHeight - r.y,
               dx = double(patch.left) + kHalfWidth - r.x;
  const double c = magnitude(r.cos), n = magnitude(r.sin);
  const int64_t longest = longest_run(s, settings);
  const Run rows =
      run_within(r.down, {dy * r.cos - dx * r.sin, kAcross * n + kDown * c}, longest * s.bins_h);
  const Run columns =
      run_within(r.across, {dx * r.cos + dy * r.sin, kAcross * c + kDown * n}, longest * s.bins_w);

  const int lane = threadIdx.x % kWarp;
  BinSpot<A>* const spots = gpu::shared<BinSpot<A>>() + (threadIdx.x - lane);
  const int64_t total = rows.count * columns.count;
  for (int64_t first = 0; first < total; first += kWarp) {
    if (first + lane < total) {
      const int64_t i = (first + lane) / columns.count, j = (first + lane) % columns.count;
      spots[lane] = {
          spot_of<A>(s, r, rows, columns, i, j),
          bin_of(r.down, rows, i, s.bins_h) * s.bins_w + bin_of(r.across, columns, j, s.bins_w)};
    }
    __syncwarp();
    for (int j = 0; j < lesser<int64_t>(kWarp, total - first); ++j) visit(spots[j]);
    __syncwarp();
  }
}

// Each lane gathers its own cell's gradient in registers, from the RoIs in their order.
template <typename T>
__global__ void ordered_backward_kernel(const Job<Backward<T>, Sum<T>> job) {
  using A = Sum<T>;
  const int lane = threadIdx.x % kWarp;
  const int64_t groups = ceil_div(job.p.s.channels, kPatchChannels);
  for (int64_t tile = gpu::first_warp(); tile < job.tiles; tile += gpu::warp_stride()) {
    const Patch patch = WarpPatches::at(job.p.s, job.p.pyramid, tile / groups);
    const Level level = job.p.pyramid.levels[patch.level];
    const Shape s = on_level(job.p.s, level);
    const int64_t y = patch.top + lane / kPatchColumns, x = patch.left + lane % kPatchColumns;
    // No sample has the cell -2, not even one that is off the map.
    const int32_t cell = y < s.height && x < s.width ? int32_t(y * s.width + x) : -2;
    const int64_t channel = tile % groups * kPatchChannels,
                  step = pooled_at(s, s.channels, 0, 1, 0);
    const int channels = int(lesser<int64_t>(kPatchChannels, s.channels - channel));
    A sums[kPatchChannels] = {};
    bool added = false;
    for (int64_t first = 0; first < s.rois; first += kWarp) {
      const bool mine = first + lane < s.rois && reaches(job.placed[first + lane], patch);
      for (unsigned near = __ballot_sync(gpu::kWholeWarp, mine); near; near &= near - 1) {
        const int64_t roi = first + __popc(~near & (near - 1));
        const Region& r = job.placed[roi].region;
        const A share = A(r.weight);
        for_spots_near<A>(s, r, job.settings, patch, [&](const BinSpot<A>& spot) {
          A weight = 0;
          bool touched = false;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (spot.cells[i] == cell) weight += spot.weights[i] * share, touched = true;
          }
          if (!touched) return;
          added = true;
          const T* const grad =
              job.p.grad_output + pooled_at(s, s.channels, roi, channel, spot.bin);
#pragma unroll
          for (int k = 0; k < kPatchChannels; ++k) {
            if (k < channels) sums[k] += weight * A(grad[k * step]);
          }
        });
      }
    }
    if (!added) continue;
    A* const to = map_of<A>(s, level, patch.image) + map_at(s, channel, cell);
#pragma unroll
    for (int k = 0; k < kPatchChannels; ++k) {
      if (k < channels) to[k * map_at(s, 1, 0)] = sums[k];
    }
  }
}

template <typename Problem>
const Placed* place(const Problem& p, const Settings& settings, void* room, gpu::Stream stream) {
  const PlaceJob job = {p.s, p.pyramid, settings, p.rois, static_cast<Placed*>(room)};
  gpu::launch(kName, place_kernel, gpu::thread_per_item(p.s.rois), stream, job);
  return job.placed;
}

// Runs a kernel that has a team for each bin and each run of channels.
template <typename Problem, typename A>
void run_teams(void (*kernel)(Job<Problem, A>), const Problem& p, const Settings& settings,
               const Placed* placed, A* points, gpu::Stream stream) {
  constexpr int kWarps = gpu::kThreads / kWarp;
  const bool one_warp = !p.s.planar && p.s.channels >= kWarp / 2;
  const int members = one_warp ? kWarp : int(lesser<int64_t>(p.s.channels, kWarps));
  const int teams = one_warp ? kWarps : kWarp;
  const int64_t tiles =
      ceil_div(p.s.rois * p.s.bins, teams) * ceil_div(p.s.channels, members * kMemberChannels);
  gpu::launch(kName, kernel, {tiles, teams * members, teams * members * sizeof(Spot<A>)}, stream,
              Job<Problem, A>{p, settings, placed, points, tiles, members});
}

}  // namespace

template <typename T>
void Cuda<T>::forward(const Forward<T>& p, const Settings& settings, Sum<T>* points, void* room,
                      gpu::Stream stream) {
  run_teams<Forward<T>, Sum<T>>(points ? forward_kernel<true, T> : forward_kernel<false, T>, p,
                                settings, place(p, settings, room, stream), points, stream);
}

template <typename T>
void Cuda<T>::backward(const Backward<T>& p, const Settings& settings, const Sum<T>* points,
                       void* room, gpu::Stream stream) {
  using A = Sum<T>;
  static_assert(sizeof(Extent) <= sizeof(Placed));
  if (points)
    return launch_add_at_sources<AtPoint>(kName, p, points, static_cast<Extent*>(room), stream);
  const Placed* const placed = place(p, settings, room, stream);
  if (!p.ordered)
    return run_teams<Backward<T>, A>(atomic_backward_kernel<T>, p, settings, placed, nullptr,
                                     stream);
  const int64_t tiles = WarpPatches::count(p.s, p.pyramid) * ceil_div(p.s.channels, kPatchChannels);
  gpu::Geometry geometry = gpu::warp_per_item(tiles);
  geometry.shared_bytes = geometry.threads * sizeof(BinSpot<A>);
  gpu::launch(kName, ordered_backward_kernel<T>, geometry, stream,
              Job<Backward<T>, A>{p, settings, placed, nullptr, tiles, kWarp});
}

template struct Cuda<Half>;
template struct Cuda<BFloat16>;
template struct Cuda<float>;
template struct Cuda<double>;

}  // namespace mmext::roi::align
