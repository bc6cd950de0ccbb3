#include "gdn/cuda/kda/plan.h"

#include <algorithm>
#include <climits>
#include <cstdint>

#include "core/carver.h"
#include "core/dtype.h"
#include "gdn/plan.h"

namespace dropforge::gdn::cuda::kda {
namespace {

/// What the workspace may have beyond the size of the inputs.
constexpr std::int64_t kAllowanceBytes = std::int64_t{8} << 20;

/// Each end of a sequence and each checkpoint can cut a chunk short.
std::int64_t most_chunks(const Params& p) {
  const std::int64_t cuts = p.sequences * (std::int64_t{p.checkpoints.positions.columns} + 1);
  return std::min<std::int64_t>(p.tokens, p.tokens / kChunk + cuts);
}

/// The gates as 16-bit rows, which is how TMA moves them.
Rows gate_rows(const Gate& g) {
  const int words = dtype_size(g.dtype) / 2;
  return {const_cast<void*>(g.data), words * g.token_stride, words * g.head_stride};
}

std::int64_t input_bytes(const Params& p) {
  const std::int64_t rows = (std::int64_t{2} * p.key_heads + p.value_heads) * dtype_size(p.dtype);
  const std::int64_t gates = std::int64_t{p.value_heads} * dtype_size(p.g.dtype);
  return (rows + gates) * p.tokens * kTunedHeadSize;
}

Board carve(const Params& p, const Plan& plan, Carver& carver) {
  const std::int64_t heads = plan.heads_per_pass;
  return {carver.take<Counts>(1),
          carver.take<int>(1),
          carver.take<Chunk>(plan.max_chunks),
          carver.take<Job>(plan.max_jobs),
          carver.take<std::uint16_t>(heads * p.tokens * kRowColumns),
          carver.take<std::uint16_t>(heads * corner_rows(p.tokens) * kCornerColumns),
          carver.take<float>(heads * plan.max_chunks * kTunedHeadSize)};
}

}  // namespace

bool fits(const Params& p, const DeviceFacts& device) {
  if (p.g.data == nullptr || !p.g.per_key) return false;
  // These kernels move what the plain ones do, and g as those move q.
  Params plain = p;
  plain.g.per_key = false;
  Params gates = plain;
  gates.q = gate_rows(p.g);
  return fits_chunked(plain, device) && fits_chunked(gates, device) &&
         most_chunks(p) * p.value_heads < INT_MAX / 8;
}

Plan make_plan(const Params& p, const DeviceFacts& device) {
  const int sms = device.multiprocessors;
  Plan plan{.sms = sms,
            .max_chunks = static_cast<int>(most_chunks(p)),
            .max_jobs = span_count(p) + sms / 2};
  for (int passes = 1; plan.heads_per_pass != 1; ++passes) {
    plan.heads_per_pass = ceil_div(p.value_heads, passes);
    if (static_cast<std::int64_t>(workspace_bytes(p, plan)) <= input_bytes(p) + kAllowanceBytes)
      break;
  }
  plan.solve_blocks = std::min(plan.max_chunks * plan.heads_per_pass, kSolvesPerSm * sms);
  plan.chain_blocks = std::min(2 * span_count(p) * plan.heads_per_pass, sms);
  return plan;
}

std::size_t workspace_bytes(const Params& p, const Plan& plan) {
  Carver carver(nullptr);
  carve(p, plan, carver);
  return carver.measured_bytes();
}

Board place_board(const Params& p, const Plan& plan, void* workspace) {
  Carver carver(workspace);
  return carve(p, plan, carver);
}

}  // namespace dropforge::gdn::cuda::kda
