// NSA's entry points: validate, plan, launch.
#include "dropforge/nsa.h"

#include <algorithm>

#include "attention/sparse/items.h"
#include "attention/sparse/nsa/plan.h"
#include "core/check.h"

namespace dropforge::sparse {
namespace {

std::size_t most_bytes(const std::vector<native::Call>& calls) {
  std::size_t bytes = 0;
  for (const native::Call& call : calls) bytes = std::max(bytes, make_plan(call).workspace_bytes);
  return bytes;
}

void launch_steps(const native::Call& call, const native::Plan& plan, Stream stream) {
  const Device device = call.q.device;
  run_items(plan.tokens, device, stream);
  if (plan.compressed) {
    const auto& [map, members, dense] = *plan.compressed;
    run_items(map, device, stream);
    pool(call.k, members, dense.k, stream);
    pool(call.v, members, dense.v, stream);
    attention::attend(dense, plan.dense_workspace, stream);
  }
  for (const auto& [indexer, ranges, choice] : plan.choosing) {
    select(indexer, ranges, choice, plan.choosing_workspace, stream);
  }
  if (plan.window) attention::attend(*plan.window, plan.dense_workspace, stream);
  if (plan.mix) run_items(*plan.mix, device, stream);
  attend(plan.selected, stream);
}

}  // namespace

std::size_t workspace_bytes(const NsaArgs& args) { return most_bytes(native::validate(args)); }

void nsa(const NsaArgs& args, Workspace workspace, Stream stream) {
  const std::vector<native::Call> calls = native::validate(args);
  Checker(native::kName, args.q.device).workspace(workspace, most_bytes(calls));
  for (const native::Call& call : calls)
    launch_steps(call, make_plan(call, workspace.data), stream);
}

}  // namespace dropforge::sparse
