// Plans prefill with a decay for each key on Hopper's tensor cores. Reads no tensor.
#pragma once

#include <cstddef>

#include "core/device.h"
#include "gdn/cuda/kda/workspace.h"
#include "gdn/params.h"

namespace dropforge::gdn::cuda::kda {

/// Whether these kernels take the call. No size of the batch changes the answer, short of 2^28
/// chunks and heads.
bool fits(const Params& p, const DeviceFacts& device);

constexpr int kSolvesPerSm = 2;

struct Plan {
  int sms = 0;
  int max_chunks = 0;
  int max_jobs = 0;
  int heads_per_pass = 0;  ///< fewer than all where the workspace would outgrow the inputs
  int solve_blocks = 0;
  int chain_blocks = 0;
};

/// Whether a sequence is given two SMs a head, each with half of the value rows. Its bits are the
/// same either way. A half takes 2/3 of the time, but both halves load the same operands, so this
/// pays only for a sequence that would outlast the batch's memory traffic.
DROPFORGE_HOST_DEVICE bool runs_in_halves(int chunks, int total_chunks, const Plan& plan) {
  const std::int64_t traffic = (std::int64_t{2} * total_chunks + chunks / 2) * plan.heads_per_pass;
  return chunks > 0 && std::int64_t{chunks} * plan.sms >= traffic;
}

Plan make_plan(const Params& p, const DeviceFacts& device);
std::size_t workspace_bytes(const Params& p, const Plan& plan);
Board place_board(const Params& p, const Plan& plan, void* workspace);

}  // namespace dropforge::gdn::cuda::kda
