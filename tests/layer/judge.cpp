#include "layer/judge.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "gdn/layer/reference.h"

namespace dropforge::test::layer {
namespace {

constexpr std::int64_t kNone = -1;

/// A sequence that is not padding.
struct Request {
  int n;
  int begin;
  int length;
  std::int64_t source;
  std::int64_t target;
  int first_column = 0;
};

std::int64_t slot_of(const Scene& s, std::int64_t index) {
  return index >= 0 && index < s.slots && index != s.spec.null_slot ? index : kNone;
}

/// The documented rules, with none of the library's code.
std::vector<Request> requests_of(const Scene& s) {
  std::vector<Request> requests;
  const auto offset = [&](int n) {
    return s.offsets ? s.offsets.at(n) : n * s.spec.lengths.front();
  };
  std::int64_t reached = 0;
  for (int n = 0; n < s.sequences; ++n) {
    const std::int64_t begin = offset(n);
    const std::int64_t end = offset(n + 1);
    const bool in_order = begin >= reached && end >= begin && end <= s.tokens;
    if (begin <= s.tokens) reached = std::max(reached, begin);
    const Table& slots = s.draft_slots ? s.draft_slots : s.indices;
    const std::int64_t slot = slots ? slot_of(s, slots.at(n)) : n;
    if (!in_order || slot == kNone) continue;
    if (s.accepted && (s.accepted.at(n) < 1 || s.accepted.at(n) > s.longest)) continue;

    Request request{n, static_cast<int>(begin), static_cast<int>(end - begin), slot, slot};
    if (s.flags && s.flags.at(n) == 0) request.source = kNone;
    if (s.final_indices) request.target = slot_of(s, s.final_indices.at(n));
    if (!s.spec.update_state) request.target = kNone;
    if (s.accepted) request.first_column = static_cast<int>(s.accepted.at(n) - 1);
    requests.push_back(request);
  }
  return requests;
}

void poison_padding(const Scene& s, const std::vector<Request>& requests) {
  std::vector<bool> live(s.tokens);
  for (const Request& r : requests) std::fill_n(live.begin() + r.begin, r.length, true);
  for (int t = 0; t < s.tokens; ++t) {
    if (live[t]) continue;
    for (int c = 0; c < s.spec.channels(); ++c) s.x.set(s.place(t, c), NAN);
    for (const Array* array : {&s.g, &s.beta, &s.z}) array->set_all(t, NAN);
  }
}

/// One channel of one request. Writes the histories that it should leave into the host's pools,
/// and its outputs into `outputs`.
void expect_channel(const Scene& s, const Request& r, int c, std::vector<double>& outputs) {
  using History = std::vector<double>;
  const int width = s.spec.width;
  History weight(width);
  for (int i = 0; i < width; ++i) weight[i] = s.weight.get({c, i});
  std::vector<History> after{History(width - 1)};  // after[t + 1] follows token t
  for (int i = 0; i < width - 1 && r.source != kNone; ++i) {
    after[0][i] = s.histories.get({r.source, c, r.first_column + i});
  }
  History rolled = after[0];
  for (int t = 0; t < r.length; ++t) {
    const std::int64_t parent = s.parents && t < s.longest ? s.parents.at(r.n, t) : t - 1;
    History inputs = after[parent >= 0 && parent < t ? parent + 1 : 0];
    inputs.push_back(s.x.get(s.place(r.begin + t, c)));
    rolled.push_back(inputs.back());
    outputs[(r.begin + t) * s.spec.channels() + c] =
        gdn::reference_conv(inputs, weight, s.bias ? s.bias.get({c}) : 0.0, s.spec.activation);
    after.emplace_back(inputs.begin() + 1, inputs.end());
  }

  const auto save = [&](const Array& pool, std::int64_t slot, const History& values) {
    for (int i = 0; i < std::min(std::ssize(values), pool.shape[2]); ++i)
      pool.set({slot, c, i}, values[i]);
  };
  if (s.accepted) {
    if (r.length > 0) save(s.histories, r.target, History(rolled.begin() + 1, rolled.end()));
  } else if (r.target != kNone) {
    save(s.histories, r.target, after.back());
  }
  for (std::int64_t i = 0, saved = -1; i < s.positions.columns; ++i) {
    const std::int64_t position = s.positions.at(r.n, i);
    const std::int64_t slot = slot_of(s, s.checkpoint_slots.at(r.n, i));
    if (slot == kNone || position <= saved || position > r.length) continue;
    save(s.saved_histories ? s.saved_histories : s.histories, slot, after[saved = position]);
  }
  const std::int64_t row = s.rows ? s.rows.at(r.n) : kNone;
  for (int t = 0; t < std::min(r.length, s.longest) && row >= 0 && row < s.sequences; ++t) {
    for (int i = 0; i < width - 1; ++i) s.windows.set({row, t, c, i}, after[t + 1][i]);
  }
}

void expect_nothing_else_changed(const Scene& s) {
  const std::vector<const Array*> arrays = s.arrays();
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    EXPECT_EQ(arrays[i]->memory->first_change(), std::nullopt) << "array " << i;
  }
}

/// Keeps `count` of a batch's sequences from `first` on, and all its tokens.
void keep_sequences(gdn::Args& args, int first, int count) {
  const auto keep = [&](std::optional<Tensor>& t) {
    if (t) t = rows_of(*t, first, count);
  };
  keep(args.state_indices), keep(args.final_state_indices), keep(args.has_initial_state);
  args.offsets = rows_of(*args.offsets, first, count + 1);
  if (!args.checkpoints) return;
  for (Tensor* t : {&args.checkpoints->positions, &args.checkpoints->slots})
    *t = rows_of(*t, first, count);
}

void run_prefill(const gdn::Args& args) {
  const std::size_t bytes = gdn::workspace_bytes(args);
  const Memory scratch(args.out.device, bytes);
  gdn::prefill(args, {scratch.on_device(), bytes});
}

void run_mixed(const Scene& s, gdn::Args args) {
  const int decodes = s.spec.decodes;
  Integers numbers(s.sequences);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Array own_slots = Array::make(s.device, DType::kInt32, {s.sequences}, {1});
  own_slots.set_integers(numbers);
  own_slots.memory->upload();
  if (!args.state_indices) args.state_indices = own_slots.on_device();

  gdn::Args rest = args;
  keep_sequences(rest, decodes, s.sequences - decodes);
  run_prefill(rest);
  keep_sequences(args, 0, decodes);
  args.offsets.reset();
  args.checkpoints.reset();
  for (Tensor* t : {&*args.qkv, &args.out, &*args.g, &*args.beta}) *t = rows_of(*t, 0, decodes);
  gdn::decode(args);
}

void run_in_turn(const Scene& s) {
  const gdn::ConvArgs conv = s.conv_args();
  gdn::causal_conv(conv);
  auto [args, unused, norm, decodes, drafts] = s.layer_args();
  args.qkv = conv.out;
  if (drafts) {
    gdn::verify(args, *drafts);
  } else if (decodes > 0) {
    run_mixed(s, args);
  } else if (!args.offsets && !args.checkpoints && s.spec.lengths.front() == 1) {
    gdn::decode(args);
  } else {
    run_prefill(args);
  }
  if (norm) gdn::gated_rms_norm(args.out, *norm, args.out);
}

/// The convolution alone cannot know that a request has no state to start from, and the recurrence
/// alone that it has no history. Both learn it from a count of 0.
void agree_on_padding(const Scene& s) {
  if (!s.accepted) return;
  Integers counts = s.accepted.values;
  for (int n = 0; n < s.sequences; ++n) {
    const bool in_range = counts[n] >= 1 && counts[n] <= s.longest;
    if (in_range && slot_of(s, s.draft_slots.at(n, counts[n] - 1)) == kNone) counts[n] = 0;
  }
  s.accepted.array.set_integers(counts);
}

}  // namespace

Tensor rows_of(Tensor t, int first, int count) {
  t.data = static_cast<std::byte*>(t.data) + first * t.strides[0] * dtype_size(t.dtype);
  t.shape[0] = count;
  return t;
}

bool is_near(double got, double right, DType dtype, double size) {
  const double half_ulp = dtype == DType::kBFloat16  ? 0x1p-8
                          : dtype == DType::kFloat16 ? 0x1p-11
                                                     : 0;
  return std::abs(got - right) <= half_ulp * std::abs(right) + 2e-6 * (size + std::abs(right));
}

void check_conv(const Spec& spec, Target target, const Convolve& convolve) {
  SCOPED_TRACE("seed " + std::to_string(spec.seed));
  const Scene s(spec, target);
  const std::vector<Request> requests = requests_of(s);
  poison_padding(s, requests);
  s.upload();
  convolve ? convolve(s.conv_args()) : gdn::causal_conv(s.conv_args());
  s.download();

  const int channels = spec.channels();
  std::vector<double> outputs(std::size_t{1} * s.tokens * channels);
  for (const Request& request : requests) {
    for (int c = 0; c < channels; ++c) expect_channel(s, request, c, outputs);
  }
  for (int t = 0; t < s.tokens; ++t) {
    for (int c = 0; c < channels; ++c) {
      const float got = s.convolved.result(s.place(t, c));
      const double right = outputs[t * channels + c];
      ASSERT_TRUE(is_near(got, right, spec.dtype, right == 0 ? 0 : 1))
          << "token " << t << ", channel " << c << ": " << got << " for " << right;
      s.convolved.set(s.place(t, c), got);
    }
  }
  expect_nothing_else_changed(s);
}

void run_layer(const gdn::LayerArgs& args) {
  const Device device = args.recurrence.out.device;
  constexpr int kLeastAlignment = 16;
  const std::size_t bytes = gdn::workspace_bytes(args);
  Memory scratch(device, kLeastAlignment + bytes);
  scratch.upload();
  record(device, [&](Stream stream) {
    gdn::layer(args, {scratch.on_device() + kLeastAlignment, bytes}, stream);
  })();
  scratch.download();
  std::memcpy(scratch.host() + kLeastAlignment, scratch.result() + kLeastAlignment, bytes);
  EXPECT_EQ(scratch.first_change(), std::nullopt) << "around the workspace";
}

void check_layer(const Spec& spec, Target target) {
  SCOPED_TRACE("seed " + std::to_string(spec.seed));
  const Scene whole(spec, target);
  const Scene parts(spec, target);
  agree_on_padding(parts);
  for (const Scene* s : {&whole, &parts}) {
    if (!s->accepted) poison_padding(*s, requests_of(*s));
    s->upload();
  }
  run_layer(whole.layer_args());
  run_in_turn(parts);
  whole.download();
  parts.download();

  for (const auto result : {&Scene::out, &Scene::states, &Scene::draft_states, &Scene::saved_states,
                            &Scene::histories, &Scene::windows, &Scene::saved_histories}) {
    const Memory* const right = (parts.*result).memory.get();
    if (right != nullptr)
      std::memcpy((whole.*result).memory->host(), right->result(), right->bytes());
  }
  expect_nothing_else_changed(whole);
  for (int t = 0; t < whole.tokens; ++t)
    ASSERT_TRUE(whole.out.accept(t)) << "token " << t << " is not finite";
}

}  // namespace dropforge::test::layer
