#include "experts/block.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace dropforge::test {
namespace {

constexpr int kWorkspaceSkip = 16;

/// A layer always quantises between its products if it takes FP8 at all.
Quantize quantize_of(const Pair& pair) {
  return pair.coded_a && pair.has_fp8_activations() ? Quantize::kFp8Per128 : pair.quantize;
}

std::vector<Values> decode(const Operand& bank, int expert, int rows) {
  std::vector<Values> weights(rows);
  for (int n = 0; n < rows; ++n) weights[n] = bank.decode(expert, n);
  return weights;
}

double distance(Values x, const Values& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] -= y[i];
  return std::sqrt(dot(x, x));
}

}  // namespace

Block::Block(Target target, const BlockSpec& spec)
    : spec_(spec),
      random_(spec.pair.seed),
      shelf_{device_of(target), spec.masked, spec.pair.junk},
      x_(spec.pair.coded_a, spec.pair.a, {batch(), spec.tokens, spec.hidden}, 1, random_),
      gate_up_(
          Operand::weights(spec.pair, {spec.experts, 2 * spec.intermediate, spec.hidden}, random_)),
      down_(Operand::weights(spec.pair, {spec.experts, spec.hidden, spec.intermediate}, random_)),
      weights_(shelf_, spec.weights, spec.tokens, spec.top_k, View::kPadded, random_),
      ids_(Array::make(shelf_.device, spec.ids,
                       {spec.masked ? spec.experts : spec.tokens * spec.top_k}, {1})),
      out_(shelf_.matrices(spec.pair.out, batch(), spec.tokens, spec.hidden, spec.pair.out_view)) {
  const Pair& pair = spec.pair;
  args_ = {.x = x_.as_input(shelf_, pair.a_view),
           .experts = {.gate_up = gate_up_.as_bank(shelf_, pair),
                       .down = down_.as_bank(shelf_, pair),
                       .gate = spec.gate,
                       .quantize = quantize_of(pair)},
           .out = shelf_.tensor(out_),
           .routing =
               moe::Routing{weights_.tensor(),
                            *ids_.view({spec.tokens, spec.top_k}, {spec.top_k, 1}, 0).on_device()},
           .weigh_inputs = spec.weigh_inputs,
           .backend = backend_of(target)};
  if (pair.bias) {
    const auto add = [&](std::optional<Floats>& bias, int size) {
      return bias.emplace(shelf_, *pair.bias, spec.experts, size, pair.bias_view, random_).tensor();
    };
    args_.experts.gate_up_bias = add(gate_up_bias_, 2 * spec.intermediate);
    args_.experts.down_bias = add(down_bias_, spec.hidden);
  }
  shelf_.memories.push_back(ids_.memory);
  Integers ids(ids_.shape[0]);
  for (auto& id : ids) id = random_.between(0, spec.masked ? spec.tokens : spec.experts - 1);
  ids_.set_integers(ids);
  for (const auto& memory : shelf_.memories) memory->upload();
}

moe::MaskedArgs Block::masked_args() const {
  return {args_.x, args_.experts, args_.out, *ids_.on_device(), 0, args_.backend};
}

void Block::route(const Integers& values) {
  ids_.set_integers(values);
  ids_.memory->upload();
}

void Block::add_router(const moe::RouteArgs& options) {
  const Floats logits(shelf_, DType::kBFloat16, spec_.tokens, first_ + spec_.experts, View::kDense,
                      random_);
  logits.array.memory->upload();
  moe::RouteArgs router = options;
  const auto [weights, ids] = std::get<moe::Routing>(args_.routing);
  router.logits = logits.tensor();
  router.weights = weights;
  router.ids = ids;
  args_.routing = router;
}

void Block::place_experts(int first, bool mapped) {
  first_ = first;
  if (!mapped) {
    args_.first_expert = first;
    return;
  }
  Integers places(first + spec_.experts + 2, -1);
  for (int e = 0; e < spec_.experts; ++e) places[first + e] = e;
  const Array map = Array::make(shelf_.device, DType::kInt32, {std::ssize(places)}, {1});
  map.set_integers(places);
  shelf_.memories.emplace_back(map.memory)->upload();
  args_.expert_map = map.on_device();
}

Workspace Block::workspace() {
  const std::size_t bytes =
      spec_.masked ? moe::workspace_bytes(masked_args()) : moe::workspace_bytes(args_);
  if (!workspace_) {
    workspace_ = shelf_.bytes(static_cast<std::int64_t>(bytes) + kWorkspaceSkip);
    workspace_->upload();
  }
  return {workspace_->on_device() + kWorkspaceSkip, bytes};
}

Block& Block::run() {
  return run([&, scratch = workspace()] {
    spec_.masked ? moe::masked_layer(masked_args(), scratch) : moe::layer(args_, scratch);
  });
}

Block& Block::run(const std::function<void()>& call) {
  out_.memory->poison();
  out_.memory->upload();
  call();
  download(shelf_, workspace_.get());
  if (std::holds_alternative<moe::RouteArgs>(args_.routing)) {
    std::memcpy(ids_.memory->host(), ids_.memory->result(), ids_.memory->bytes());
    for (int t = 0; t < spec_.tokens; ++t) take_row(weights_.array, 0, t);
  }
  return *this;
}

std::vector<std::vector<Block::Use>> Block::uses_by_expert() const {
  std::vector<std::vector<Use>> uses(spec_.experts);
  const Integers ids = ids_.integers();
  for (int i = 0; i < std::ssize(ids); ++i) {
    if (spec_.masked) {
      for (int t = 0; t < ids[i]; ++t) uses[i].push_back({i, t, 1});
    } else if (ids[i] >= first_ && ids[i] < first_ + spec_.experts) {
      uses[ids[i] - first_].push_back(
          {0, i / spec_.top_k, weights_.at(i / spec_.top_k, i % spec_.top_k)});
    }
  }
  return uses;
}

/// A row that is not to be written stays empty.
std::vector<Values> Block::expected(Quantize between) const {
  const DType dtype = spec_.pair.coded_a ? DType::kBFloat16 : spec_.pair.a;
  std::vector<Values> out(std::int64_t{batch()} * spec_.tokens,
                          Values(spec_.masked ? 0 : spec_.hidden));
  const auto uses = uses_by_expert();
  for (int e = 0; e < spec_.experts; ++e) {
    if (uses[e].empty()) continue;
    const auto gate_up = decode(gate_up_, e, 2 * spec_.intermediate);
    const auto down = decode(down_, e, spec_.hidden);
    for (const auto [l, token, weight] : uses[e]) {
      Values x = requantize(x_.decode(l, token), spec_.pair.quantize);
      for (double& value : x) value *= spec_.weigh_inputs ? weight : 1;
      Values middle = apply_expert(gate_up, x, gate_up_bias_, e, spec_.gate);
      for (double& value : middle) value = round_to(dtype, static_cast<float>(value));
      const Values y = apply_expert(down, requantize(middle, between), down_bias_, e, {});
      Values& sum = out[l * spec_.tokens + token];
      sum.resize(y.size());
      for (std::size_t h = 0; h < y.size(); ++h) {
        sum[h] += round_to(dtype, static_cast<float>(y[h])) * (spec_.weigh_inputs ? 1 : weight);
      }
    }
  }
  return out;
}

testing::AssertionResult Block::is_close() const {
  const Quantize between = quantize_of(spec_.pair);
  const std::vector<Values> wanted = expected(between);
  // A value that is quantised again can flip at a tie, which moves it by twice what rounding does.
  const std::vector<Values> unrounded =
      between == Quantize::kNone ? wanted : expected(Quantize::kNone);
  for (int i = 0; i < std::ssize(wanted); ++i) {
    if (wanted[i].empty()) continue;
    const double size = std::sqrt(dot(wanted[i], wanted[i]));
    const double error = distance(take_row(out_, i / spec_.tokens, i % spec_.tokens), wanted[i]);
    if (!(error <= std::max(8e-3 * size, 2 * distance(unrounded[i], wanted[i])))) {
      return testing::AssertionFailure() << spec_.pair.name << ", " << spec_.tokens
                                         << " tokens: row " << i << " is off by " << error / size;
    }
  }
  return is_unchanged(shelf_) << ", for " << spec_.pair.name;
}

testing::AssertionResult Block::is_untouched() const {
  download(shelf_, nullptr);
  return is_unchanged(shelf_);
}

std::vector<Values> Block::results() const {
  std::vector<Values> rows(spec_.tokens);
  for (int t = 0; t < spec_.tokens; ++t) rows[t] = take_row(out_, 0, t);
  return rows;
}

}  // namespace dropforge::test
