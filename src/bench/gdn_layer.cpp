#include "bench/gdn_layer.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bench/gdn_heads.h"
#include "bench/random.h"
#include "gdn/layer/args.h"
#include "gdn/layer/reference.h"
#include "gdn/reference.h"
#include "gdn/sequence.h"

namespace dropforge::bench {
namespace {

using Doubles = std::vector<double>;

gdn::Conv conv_of(const Arguments& x) { return {x.tensor("conv_weight"), x.tensor("conv_state")}; }

gdn::Norm norm_of(const Arguments& x) {
  return {x.tensor("z"), x.tensor("norm_weight"), static_cast<float>(x.scalar("eps"))};
}

gdn::ConvArgs conv_args(const Arguments& x) {
  return {x.tensor("x"),          x.tensor("out"),         conv_of(x),
          x.tensor("cu_seqlens"), x.find("state_indices"), x.find("has_initial_state")};
}

gdn::LayerArgs layer_args(const Arguments& x) {
  gdn::LayerArgs args{.recurrence = {.qkv = x.tensor("qkv"),
                                     .out = x.tensor("out"),
                                     .g = x.tensor("a"),
                                     .beta = x.tensor("b"),
                                     .a_log = x.tensor("a_log"),
                                     .dt_bias = x.tensor("dt_bias"),
                                     .state = x.tensor("state"),
                                     .state_indices = x.find("state_indices"),
                                     .decay_form = gdn::DecayForm::kRaw,
                                     .beta_form = gdn::BetaForm::kSigmoid,
                                     .l2_norm = true},
                      .conv = conv_of(x),
                      .norm = norm_of(x)};
  if (x.has("cu_seqlens")) {
    args.recurrence.offsets = x.tensor("cu_seqlens");
    args.recurrence.has_initial_state = x.find("has_initial_state");
  } else {
    args.decodes = args.recurrence.qkv->shape[0];
  }
  return args;
}

double element(const gdn::Sheets& sheet, int channel, int column = 0) {
  return load_float(sheet.at(channel, column), sheet.dtype, 0);
}

/// One channel of one sequence: its history, and then its tokens.
class Channel {
 public:
  Channel(const gdn::Params& batch, const gdn::ConvParams& p, int n, int channel)
      : p_(p),
        x_(p.x.from(0, gdn::offset_at(batch, n))),
        slot_(gdn::slots_of(batch, n).source),
        channel_(channel) {
    for (int i = 0; i < p.width; ++i) weight_[i] = element(p.weight, channel, i);
  }

  /// The history ends at -1.
  [[nodiscard]] double input(int t) const {
    if (t >= 0) return element(x_, channel_, t);
    return slot_ == gdn::kNoSlot ? 0.0 : element(p_.source.from(slot_), channel_, t + p_.width - 1);
  }

  [[nodiscard]] double output(int t) const {
    Taps inputs{};
    for (int i = 0; i < p_.width; ++i) inputs[i] = input(t - p_.width + 1 + i);
    return gdn::reference_conv(std::span(inputs).first(p_.width), weight_, 0.0, p_.activation);
  }

 private:
  using Taps = std::array<double, gdn::kMaxConvWidth>;

  const gdn::ConvParams& p_;
  gdn::Sheets x_;
  std::int64_t slot_;
  int channel_;
  Taps weight_{};
};

void normalise(const gdn::NormParams& p, int token, int head, std::span<double> row) {
  Doubles z(p.size);
  Doubles weight(p.size);
  for (int i = 0; i < p.size; ++i) {
    z[i] = load_float(p.z.data, p.dtype, token * p.z.token_stride + head * p.z.head_stride + i);
    weight[i] = element(p.weight, i);
  }
  gdn::reference_norm(row, z, weight, p.eps, p.activation);
}

/// Every sequence's new history.
void add_histories(const gdn::Params& batch, const gdn::ConvParams& p, Reference& reference) {
  const int history = p.width - 1;
  const std::int64_t size = std::int64_t{p.channels} * history;
  std::vector<Group>& groups = reference.groups["new_conv_state"];
  for (int n = 0; n < batch.sequences; ++n) {
    Group group{gdn::slots_of(batch, n).target * size, 1, size, 0, "sequence " + std::to_string(n)};
    for (int c = 0; c < p.channels; ++c) {
      const Channel channel(batch, p, n, c);
      for (int i = history; i > 0; --i)
        group.values.push_back(channel.input(length_of(batch, n) - i));
    }
    groups.push_back(std::move(group));
  }
  keep_other_slots(batch, "new_conv_state", size, reference);
}

/// The first and last few of `count` tokens, and seeded picks among the rest.
std::set<int> sample_tokens(int count, int picks, const RandomStream& random) {
  constexpr int kEdge = gdn::kMaxConvWidth;
  std::set<int> tokens;
  for (int i = 0; i < std::min(count, kEdge); ++i) tokens.insert({i, count - 1 - i});
  for (int i = 0; i < std::min(count, picks); ++i) {
    tokens.insert(count <= picks ? i : static_cast<int>(random.bits(i) % count));
  }
  return tokens;
}

constexpr int kSampledTokens = 512;

/// Of the filter and the histories, and the arithmetic.
Cost history_cost(const gdn::Params& batch, const gdn::ConvParams& p) {
  check_offsets(batch);
  check_slots(batch);
  const double history = 1.0 * p.channels * (p.width - 1) * p.source.element_bytes;
  Cost cost;
  cost.bytes = 1.0 * p.channels * p.width * p.weight.element_bytes;
  for (int n = 0; n < batch.sequences; ++n) {
    cost.bytes += (gdn::slots_of(batch, n).source == gdn::kNoSlot ? 1 : 2) * history;
  }
  cost.flop = 2.0 * p.width * p.channels * batch.tokens;
  return cost;
}

Cost conv_cost(const Arguments& x) {
  const gdn::ConvArgs args = conv_args(x);
  const gdn::ConvCall call = gdn::validate_conv(args);
  Cost cost = history_cost(call.batch, call.conv);
  cost.bytes += bytes_of(args.x) + bytes_of(args.out);
  return cost;
}

Call bind_conv(const Arguments& x, Backend /*unused*/) {
  return {0, [args = conv_args(x)](Workspace, Stream stream) { gdn::causal_conv(args, stream); }};
}

Reference conv_reference(const Arguments& x, std::uint64_t seed) {
  const auto [batch, p] = gdn::validate_conv(conv_args(x));
  Reference reference{.groups_in_all = batch.tokens};
  std::vector<Group>& groups = reference.groups["out"];
  for (int n = 0; n < batch.sequences; ++n) {
    const RandomStream random(seed + n, "tokens");
    for (const int t :
         sample_tokens(length_of(batch, n), kSampledTokens / batch.sequences, random)) {
      const std::int64_t token = gdn::offset_at(batch, n) + t;
      Group group{token * p.channels, 1, p.channels, 0, "token " + std::to_string(token)};
      for (int c = 0; c < p.channels; ++c)
        group.values.push_back(Channel(batch, p, n, c).output(t));
      groups.push_back(std::move(group));
    }
  }
  reference.groups_checked = std::ssize(groups);
  add_histories(batch, p, reference);
  return reference;
}

gdn::NormParams norm_params(const Arguments& x) {
  return gdn::validate_norm(x.tensor("x"), norm_of(x), x.tensor("out"));
}

Cost norm_cost(const Arguments& x) {
  const gdn::NormParams p = norm_params(x);
  Cost cost;
  cost.bytes = 3 * bytes_of(x.tensor("x"));
  cost.flop = 5.0 * p.tokens * p.heads * p.size;
  return cost;
}

Call bind_norm(const Arguments& x, Backend /*unused*/) {
  return {0, [in = x.tensor("x"), norm = norm_of(x), out = x.tensor("out")](
                 Workspace, Stream stream) { gdn::gated_rms_norm(in, norm, out, stream); }};
}

/// A token's heads are one group: in a single row, one open gate's rounding can be all the error.
Reference norm_reference(const Arguments& x, std::uint64_t seed) {
  const gdn::NormParams p = norm_params(x);
  const std::int64_t size = std::int64_t{p.heads} * p.size;
  Reference reference{.groups_in_all = p.tokens};
  std::vector<Group>& groups = reference.groups["out"];
  for (const int t : sample_tokens(p.tokens, kSampledTokens, RandomStream(seed, "tokens"))) {
    Group group{t * size, 1, size, 0, "token " + std::to_string(t)};
    for (int head = 0; head < p.heads; ++head) {
      const std::int64_t first = t * p.x.token_stride + head * p.x.head_stride;
      for (int i = 0; i < p.size; ++i)
        group.values.push_back(load_float(p.x.data, p.dtype, first + i));
      normalise(p, t, head, std::span(group.values).last(p.size));
    }
    groups.push_back(std::move(group));
  }
  reference.groups_checked = std::ssize(groups);
  return reference;
}

/// One value head of one sequence through all three steps, rounded between them.
gdn::ReferenceHead reference_layer(const gdn::LayerParams& layer, int n, int head) {
  gdn::Params p = layer.recurrence;
  const int begin = gdn::offset_at(p, n);
  const int length = length_of(p, n);
  const auto convolve = [&](int first, int size) {
    std::vector<float> rows(std::size_t{1} * length * size);
    for (int i = 0; i < size; ++i) {
      const Channel channel(p, layer.conv, n, first + i);
      for (int t = 0; t < length; ++t) {
        rows[std::size_t{1} * t * size + i] =
            round_to(p.dtype, static_cast<float>(channel.output(t)));
      }
    }
    return rows;
  };
  const int keys = p.key_heads * p.key_size;
  const int first_key = head / (p.value_heads / p.key_heads) * p.key_size;
  std::vector<float> q = convolve(first_key, p.key_size);
  std::vector<float> k = convolve(keys + first_key, p.key_size);
  std::vector<float> v = convolve(2 * keys + head * p.value_size, p.value_size);

  // The recurrence sees just these tokens, and finds this head's rows whichever head it asks for.
  p.dtype = DType::kFloat32;
  p.q = {q.data(), p.key_size, 0};
  p.k = {k.data(), p.key_size, 0};
  p.v = {v.data(), p.value_size, 0};
  for (gdn::Gate* gate : {&p.g, &p.beta}) {
    gate->data = static_cast<const std::byte*>(gate->data) +
                 begin * gate->token_stride * dtype_size(gate->dtype);
  }
  gdn::ReferenceHead result = gdn::reference_head(p, head, 0, length, gdn::slots_of(p, n).source);
  for (double& x : result.out) x = round_to(layer.norm.dtype, static_cast<float>(x));
  for (int t = 0; t < length; ++t) {
    normalise(layer.norm, begin + t, head,
              std::span(result.out).subspan(std::size_t{1} * t * p.value_size, p.value_size));
  }
  return result;
}

Cost layer_cost(const Arguments& x) {
  const gdn::LayerParams layer = gdn::validate_layer(layer_args(x));
  const gdn::Params& p = layer.recurrence;
  Cost cost = history_cost(p, layer.conv);
  for (const char* name : {"qkv", "z", "a", "b", "out"}) cost.bytes += bytes_of(x.tensor(name));
  const Cost states = state_cost(p, layer.phase == gdn::Phase::kPrefill);
  cost.bytes += states.bytes;
  cost.flop += states.flop;
  return cost;
}

Reference layer_reference(const Arguments& x, std::uint64_t seed) {
  const gdn::LayerParams layer = gdn::validate_layer(layer_args(x));
  const gdn::Params& p = layer.recurrence;
  const Heads heads = sample_heads(p, seed);
  Reference reference{
      .groups = groups_of(p, "out", heads,
                          [&](int n, int head) { return reference_layer(layer, n, head); }),
      .groups_checked = std::ssize(heads),
      .groups_in_all = std::int64_t{p.sequences} * p.value_heads};
  add_pool(p, reference);
  add_histories(p, layer.conv, reference);
  return reference;
}

Call bind_layer(const Arguments& x, Backend backend) {
  gdn::LayerArgs args = layer_args(x);
  args.recurrence.backend = backend;
  return {gdn::workspace_bytes(args),
          [args](Workspace workspace, Stream stream) { gdn::layer(args, workspace, stream); }};
}

template <bool kAllowed>
bool narrow_products(const Arguments& /*x*/, const Hardware* /*hardware*/, Backend /*backend*/) {
  return kAllowed;
}

constexpr Operator kConv{conv_cost, bind_conv, narrow_products<false>, nullptr, conv_reference};
constexpr Operator kNorm{norm_cost, bind_norm, narrow_products<false>, nullptr, norm_reference};
// Even decode rounds q, k and v to 16 bits, and one that falls the other way moves the state.
constexpr Operator kLayer{layer_cost, bind_layer, narrow_products<true>, nullptr, layer_reference};

}  // namespace

const Operator* find_gdn_layer(std::string_view definition) {
  if (definition == "gdn_layer_prefill" || definition == "gdn_layer_decode") return &kLayer;
  if (definition == "gdn_causal_conv") return &kConv;
  return definition == "gdn_gated_rms_norm" ? &kNorm : nullptr;
}

}  // namespace dropforge::bench
