#include "bench/nsa.h"

#include <algorithm>
#include <tuple>

#include "bench/bank.h"
#include "bench/nsa_reference.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

sparse::NsaArgs args_of(const Arguments& x, Backend backend = Backend::kAuto) {
  const Tensor q = x.shaped("q", {-1, -1, -1});
  const auto [tokens, heads, width] = std::tuple(q.shape[0], q.shape[1], q.shape[2]);
  const Tensor k = x.shaped("k", {tokens, -1, width});
  const sparse::NsaArgs args{.q = q,
                             .k = k,
                             .v = x.shaped("v", {tokens, k.shape[1], width}),
                             .out = x.shaped("out", {tokens, heads, width}),
                             .offsets = x.shaped("offsets", {-1}),
                             .g_cmp = x.shaped("g_cmp", {tokens, heads}),
                             .g_slc = x.shaped("g_slc", {tokens, heads}),
                             .g_swa = x.shaped("g_swa", {tokens, heads}),
                             .max_blocks = x.count("blocks"),
                             .block_size = x.count("block_size"),
                             .window_size = x.count("window"),
                             .scale = x.scalar("scale"),
                             .backend = backend};
  if (args.max_blocks < kPinnedBlocks) throw ArgumentError("blocks: expected at least 3");
  return args;
}

Call bind(const Arguments& x, Backend backend) {
  const sparse::NsaArgs args = args_of(x, backend);
  return {sparse::workspace_bytes(args),
          [args](Workspace workspace, Stream stream) { sparse::nsa(args, workspace, stream); }};
}

/// The keys that each branch sees. The compressed one's scores serve the choice too.
Cost cost(const Arguments& x) {
  const sparse::NsaArgs args = args_of(x);
  std::ignore = sparse::workspace_bytes(args);  // It refuses what is no call.
  const std::int64_t size = args.block_size;
  double keys = 0;
  for (const Span sequence : sequences_of(args)) {
    for (std::int64_t p = 0; p < sequence.size; ++p) {
      const std::int64_t compressed = (p + 1) / size;
      const std::int64_t selected = std::min(p, (args.max_blocks - 1) * size + p % size) + 1;
      keys += compressed + selected + std::min<std::int64_t>(p + 1, args.window_size);
    }
  }
  return {.bytes = 2 * bytes_of(args.q) + 2 * bytes_of(args.k) + 3 * bytes_of(args.g_cmp),
          .flop = 4 * keys * args.q.shape[1] * args.q.shape[2]};
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  return sample_nsa(
      args_of(x), [&](const Tensor& t) { return x.period_of(t); }, seed);
}

void settle(dataset::Workload& workload) {
  for (auto& [name, spec] : workload.tensors) repeat_if_large(spec);
}

}  // namespace

const Operator* find_nsa(std::string_view definition) {
  // As in a layer, results pass between the steps in 16 bits, on any device.
  static constexpr Operator kNsa{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return true; },
      .reference = reference,
      .settle = settle,
      .quick_limit = {.bytes = 4e6, .flop = 0.2e9}};
  return definition == "nsa_prefill" ? &kNsa : nullptr;
}

}  // namespace dropforge::bench
