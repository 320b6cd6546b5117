// A thread writes one box and its variances. The box sizes are passed as kernel arguments, so
// nothing is copied to the device first.
#include "common/cuda.cuh"
#include "prior_box/kernel.h"
#include "prior_box/math.h"

namespace mmext::prior {
namespace {

// As many as fit in the 4 KiB of kernel arguments. More priors to a cell take more launches.
constexpr int kPriorsPerLaunch = 240;

struct Job {
  Problem p;
  int64_t first_prior, boxes;
  int priors;
  double reach_x[kPriorsPerLaunch], reach_y[kPriorsPerLaunch];
};
static_assert(sizeof(Job) <= 4096);

__global__ void kernel(const Job job) {
  using Four = gpu::Pack<float>;
  const Problem& p = job.p;
  for (int64_t i = gpu::first_item(); i < job.boxes; i += gpu::item_stride()) {
    const int64_t cell = i / job.priors, row = cell / p.width;
    const int prior = int(i - cell * job.priors);
    const double x = double(cell - row * p.width), y = double(row);
    const double reach_x = job.reach_x[prior], reach_y = job.reach_y[prior];
    const int64_t box = cell * p.priors + job.first_prior + prior;
    reinterpret_cast<Four*>(p.boxes)[box] = {
        {float(corner(x, p.offset, p.step_x, -reach_x, p.clip)),
         float(corner(y, p.offset, p.step_y, -reach_y, p.clip)),
         float(corner(x, p.offset, p.step_x, reach_x, p.clip)),
         float(corner(y, p.offset, p.step_y, reach_y, p.clip))}};
    reinterpret_cast<Four*>(p.variances)[box] = {
        {p.variance[0], p.variance[1], p.variance[2], p.variance[3]}};
  }
}

}  // namespace

void cuda(const Problem& p, gpu::Stream stream) {
  for (int64_t first = 0; first < p.priors; first += kPriorsPerLaunch) {
    const int priors = int(lesser<int64_t>(kPriorsPerLaunch, p.priors - first));
    Job job = {p, first, p.height * p.width * priors, priors, {}, {}};
    for (int i = 0; i < priors; ++i) {
      job.reach_x[i] = p.reaches[4 * (first + i) + 2];
      job.reach_y[i] = p.reaches[4 * (first + i) + 3];
    }
    gpu::launch("prior_box", kernel, gpu::thread_per_item(job.boxes), stream, job);
  }
}

}  // namespace mmext::prior
