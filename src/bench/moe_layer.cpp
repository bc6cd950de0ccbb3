#include "bench/moe_layer.h"

#include <array>
#include <map>
#include <set>
#include <string>

#include "bench/contest.h"
#include "bench/moe.h"
#include "bench/moe_layer_reference.h"

namespace dropforge::bench {
namespace {

using Order = gemm::Gate::Order;

/// Our definitions differ only in which inputs they have.
Layer own_layer(const Arguments& x, const Tensor& weights, const Tensor& ids) {
  Layer layer{Bank(x, "gate_up"), Bank(x, "down"), {.x = x.tensor("x"), .out = x.tensor("out")}};
  moe::Experts& experts = layer.args.experts;
  const bool fp4 = x.has("gate_up_codes") && !layer.gate_up.is_fp8();
  experts.gate.order = fp4 ? Order::kInterleaved : Order::kGateFirst;
  if (x.has("limit")) {
    experts.gate.alpha = static_cast<float>(x.scalar("alpha"));
    experts.gate.limit = static_cast<float>(x.scalar("limit"));
    experts.gate.offset = static_cast<float>(x.scalar("offset"));
    experts.gate_up_bias = x.find("gate_up_bias");
    experts.down_bias = x.find("down_bias");
  }
  if (layer.gate_up.is_fp8()) experts.quantize = gemm::Quantize::kFp8Per128;
  layer.args.routing = router_of(x, weights, ids);
  layer.args.first_expert = x.count("first_expert");
  return layer;
}

constexpr int kContestChoices = 8;

/// Its reference keeps the gated values in fp32. Here they are quantised for the FP8 tensor cores,
/// as in the kernel that it was written for.
Layer contest_layer(const Arguments& x, const Tensor& weights, const Tensor& ids) {
  return {
      Bank(x, "gemm1_weights", "gemm1_weights_scale"),
      Bank(x, "gemm2_weights", "gemm2_weights_scale"),
      {.x = gemm::Quantized{.format = gemm::Format::kFp8,
                            .codes = x.tensor("hidden_states"),
                            .scales = x.tensor("hidden_states_scale").transposed()},
       .experts = {.gate = {.order = Order::kUpFirst}, .quantize = gemm::Quantize::kFp8Per128},
       .out = x.tensor("output"),
       .routing = moe::RouteArgs{.logits = x.tensor("routing_logits"),
                                 .weights = weights,
                                 .ids = ids,
                                 .score = moe::Score::kSigmoid,
                                 .bias = x.tensor("routing_bias"),
                                 .groups = 8,
                                 .top_groups = 4,
                                 .renormalize = true,
                                 .scale = static_cast<float>(x.scalar("routed_scaling_factor"))},
       .first_expert = x.count("local_expert_offset")}};
}

/// With `memory`, the router has somewhere to write. Without it the layer is only to be looked at.
Layer layer_of(const Arguments& x, Allocations* memory = nullptr) {
  const bool contest = x.has("routing_logits");
  const Tensor logits = x.tensor(contest ? "routing_logits" : "logits");
  const int top_k = contest ? kContestChoices : x.count("choices", moe::kMaxChoices);
  const auto table = [&](DType dtype) {
    return memory != nullptr ? memory->take(dtype, {logits.shape[0], top_k})
                             : Tensor::contiguous(logits.data, dtype, {logits.shape[0], top_k});
  };
  Layer layer =
      (contest ? contest_layer : own_layer)(x, table(DType::kFloat32), table(DType::kInt32));
  layer.args.experts.gate_up = layer.gate_up.as_stored();
  layer.args.experts.down = layer.down.as_stored();
  return layer;
}

Call load(const Arguments& x, Backend backend, Processor& processor) {
  Allocations memory(processor);
  const Layer layer = layer_of(x, &memory);
  moe::LayerArgs args = layer.args;
  args.experts.gate_up = layer.gate_up.load(DType::kBFloat16, memory);
  args.experts.down = layer.down.load(DType::kBFloat16, memory);
  args.backend = backend;
  return {moe::workspace_bytes(args), [args, memory](Workspace workspace, Stream stream) {
            moe::layer(args, workspace, stream);
          }};
}

/// Only the experts that are chosen count, and the tokens that chose them. What passes between the
/// products does not.
Cost cost(const Arguments& x) {
  const Layer layer = layer_of(x);
  const moe::LayerArgs& args = layer.args;
  moe::workspace_bytes(args);  // It validates them.
  double slots = 0;
  double experts = 0;
  std::set<std::int64_t> tokens;
  for (const std::vector<Slot>& own : slots_by_expert(layer)) {
    slots += own.size();
    experts += own.empty() ? 0 : 1;
    for (const Slot slot : own) tokens.insert(slot.token);
  }
  const double biases = bytes_of(args.experts.gate_up_bias) + bytes_of(args.experts.down_bias);
  const double expert = layer.gate_up.bytes_of_expert() + layer.down.bytes_of_expert() +
                        biases / layer.down.experts();
  const double token = layer.down.rows() * (std::holds_alternative<Tensor>(args.x) ? 2 : 1);
  return {.bytes = experts * expert + tokens.size() * token + bytes_of(args.out) +
                   bytes_of(std::get<moe::RouteArgs>(args.routing).logits),
          .flop = 6 * slots * layer.down.rows() * layer.down.columns(),
          .fp8 = layer.down.is_fp8()};
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  return sample_layer(layer_of(x), seed);
}

Groups contest_groups(const Arguments& x) {
  const Tensor out = x.tensor("output");
  std::vector<Group> tokens;
  for (std::int64_t t = 0; t < out.shape[0]; ++t) {
    tokens.push_back({t * out.shape[1], 1, out.shape[1], 0, "token " + std::to_string(t)});
  }
  return {{"output", tokens}};
}

double plain_bound(const Hardware* /*hardware*/, Backend /*backend*/) { return kTensorCoreBound; }

/// Truncated sums move some gated values to the next FP8 code. An emulation's error is half this.
double requantized_bound(const Hardware* hardware, Backend backend) {
  return truncates_fp8_sums(hardware, backend) ? 1.2e-2 : kTensorCoreBound;
}

/// Rounding the gated values to FP8 alone gives half this.
double contest_bound(const Hardware* /*hardware*/, Backend /*backend*/) { return 5e-2; }

constexpr std::array<std::string_view, 4> kRouterInputs{"logits", "bias", "routing_logits",
                                                        "routing_bias"};

constexpr Cost kQuickLayer{.bytes = 8e6, .flop = 0.2e9};

constexpr Operator layer(decltype(Operator::bound) bound) {
  return {.cost = cost,
          .reference = reference,
          .settle = settle_banks,
          .load = load,
          .bound = bound,
          .quick_limit = kQuickLayer,
          .cost_reads = kRouterInputs};
}

constexpr Operator kContest{.cost = cost,
                            .groups = contest_groups,
                            .settle = settle_contest_moe,
                            .load = load,
                            .bound = contest_bound,
                            .quick_limit = kQuickLayer,
                            .cost_reads = kRouterInputs};

}  // namespace

const Operator* find_moe_layer(std::string_view definition) {
  static const std::map<std::string_view, Operator> operators{
      {"moe_mxfp4", layer(plain_bound)},
      {"moe_fp8_block", layer(requantized_bound)},
      {"moe_bf16", layer(plain_bound)}};
  if (definition.starts_with("moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_")) return &kContest;
  const auto found = operators.find(definition);
  return found == operators.end() ? nullptr : &found->second;
}

}  // namespace dropforge::bench
