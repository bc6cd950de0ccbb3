// Runs an operator's jobs on a device.
//
// Its parameters have `teams`, and `choose(f)`, which calls f with the Job that suits them. A Job
// has `run(parameters, job, team)`.
#pragma once

#include "core/device.h"
#include "rowwise/teams.h"

namespace dropforge::rowwise {
namespace cuda {

template <class Params>
void launch_teams(const Params& p, const DeviceFacts& card, Stream stream);

}  // namespace cuda

template <class Params>
void run(const Params& p, Device device, Stream stream) {
  if (p.teams.jobs == 0) return;
  if (const DeviceFacts* card = card_of(device)) {
    const DeviceGuard guard(device.index);
    if constexpr (kHasCuda) cuda::launch_teams(p, *card, stream);
    return;
  }
  p.choose([&]<class Job>(Job) {
#pragma omp parallel for schedule(static) if (p.teams.jobs > 1)
    for (int job = 0; job < p.teams.jobs; ++job) Job::run(p, job, Alone{});
  });
}

}  // namespace dropforge::rowwise
