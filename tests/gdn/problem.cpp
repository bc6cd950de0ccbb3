// Lays out a problem's tensors, fills them, and makes the call.
#include "gdn/problem.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "support/random.h"

namespace dropforge::test {
namespace {

constexpr int kWorkspaceSkew = 16;  // Callers promise no more alignment than this.
constexpr std::int64_t kThreadedElements = 1 << 18;
constexpr float kStateScale = 0.25F;  // About what the recurrence settles at.
// With q unrelated to k, a first token's output can cancel to nothing, and then no relative bound
// holds in any precision.
constexpr float kQueryLikeness = 0.5F;

bool is_unaligned(RowLayout layout) {
  return layout == RowLayout::kUnaligned || layout == RowLayout::kPackedUnaligned;
}

Array make_rows(Device device, const Spec& spec, std::int64_t tokens, int heads, int size) {
  const Integers shape{tokens, heads, size};
  if (spec.rows == RowLayout::kHeadMajor) {
    return Array::make(device, spec.dtype, shape, {size, tokens * size, 1});
  }
  const int gap = is_unaligned(spec.rows) ? 1 : spec.rows == RowLayout::kStrided ? 8 : 0;
  return Array::make(device, spec.dtype, shape, {heads * (size + gap) + gap, size + gap, 1}, gap);
}

Array make_pool(Device device, const std::optional<PoolSpec>& pool, Heads heads, int sequences) {
  if (!pool) return {};
  const int line = (pool->keys_last ? heads.key_size : heads.value_size) + pool->line_gap;
  const int head = line * (pool->keys_last ? heads.value_size : heads.key_size) + pool->gap;
  return Array::make(
      device, pool->dtype,
      {std::max(pool->slots, sequences), heads.value, heads.value_size, heads.key_size},
      {heads.value * head + pool->gap, head, pool->keys_last ? line : 1,
       pool->keys_last ? 1 : line},
      pool->gap);
}

float head_rate(const GateSpec& gates, int head) {
  return gates.rate * std::array{0.001F, 0.01F, 0.1F, 1.0F}[head % 4];
}

void set_row(const Array& rows, int token, int head, std::span<const float> row, bool unit) {
  const float squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0F);
  const float factor = unit && squares > 0 ? 1.0F / std::sqrt(squares) : 1.0F;
  for (int i = 0; i < std::ssize(row); ++i) rows.set({token, head, i}, row[i] * factor);
}

void fill_pool(const Array& pool, std::uint64_t seed) {
  const std::int64_t pairs = pool.shape[0] * pool.shape[1];
  const int inner = pool.strides[3] == 1 ? 3 : 2;
  const int outer = 5 - inner;
#pragma omp parallel for if (pool.memory->bytes() > kThreadedElements)
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    Random random(~seed, pair);
    const std::int64_t corner = pool.at({pair / pool.shape[1], pair % pool.shape[1]});
    for (std::int64_t i = 0; i < pool.shape[outer]; ++i) {
      for (std::int64_t j = 0; j < pool.shape[inner]; ++j) {
        store_float(pool.memory->host(), pool.dtype, corner + i * pool.strides[outer] + j,
                    kStateScale * random.normal());
      }
    }
  }
}

/// [B S, ...] as [B, S, ...].
void split_token_axis(Tensor& tensor, std::int64_t batch, std::int64_t length) {
  for (int axis = tensor.rank++; axis > 0; --axis) {
    tensor.shape[axis] = tensor.shape[axis - 1];
    tensor.strides[axis] = tensor.strides[axis - 1];
  }
  tensor.shape[0] = batch;
  tensor.shape[1] = length;
  tensor.strides[0] *= length;
}

}  // namespace

Problem::Problem(Target where, Spec what)
    : target(where),
      spec(std::move(what)),
      tokens(std::accumulate(spec.lengths.begin(), spec.lengths.end(), 0)),
      sequences(
          static_cast<int>(spec.offsets.empty() ? spec.lengths.size() : spec.offsets.size() - 1)) {
  place_rows();
  place_gates();
  place_indices();
  if (spec.journal) place_journal();
  state = make_pool(device_of(target), spec.state, spec.heads, sequences);
  final_state = make_pool(device_of(target), spec.final_state, spec.heads, sequences);
  place_saves();
  fill(spec.seed);
  if (spec.prefills()) reserve_workspace(args());
}

void Problem::place_rows() {
  const Device device = device_of(target);
  const auto [heads, value_heads, key_size, value_size] = spec.heads;
  out = make_rows(device, spec, tokens, value_heads, value_size);
  if (spec.rows != RowLayout::kPacked && spec.rows != RowLayout::kPackedUnaligned) {
    q = make_rows(device, spec, tokens, heads, key_size);
    k = make_rows(device, spec, tokens, heads, key_size);
    v = make_rows(device, spec, tokens, value_heads, value_size);
    return;
  }
  const int width = 2 * heads * key_size + value_heads * value_size;
  const int gap = is_unaligned(spec.rows) ? 3 : 24;
  qkv = Array::make(device, spec.dtype, {tokens, width}, {width + gap, 1}, gap);
  q = qkv.view({tokens, heads, key_size}, {width + gap, key_size, 1}, 0);
  k = qkv.view({tokens, heads, key_size}, {width + gap, key_size, 1}, heads * key_size);
  v = qkv.view({tokens, value_heads, value_size}, {width + gap, value_size, 1},
               2 * heads * key_size);
}

void Problem::place_gates() {
  const Device device = device_of(target);
  const GateSpec& gates = spec.gates;
  const int heads = spec.heads.value;
  const Integers shape{tokens, heads};
  if (gates.layout == GateLayout::kHalves || gates.layout == GateLayout::kInterleaved) {
    const Array both = Array::make(device, gates.dtype, {tokens, 2 * heads}, {2 * heads, 1});
    const bool halves = gates.layout == GateLayout::kHalves;
    const Integers strides{2 * heads, halves ? 1 : 2};
    if (gates.decay) g = both.view(shape, strides, 0);
    if (gates.beta) beta = both.view(shape, strides, halves ? heads : 1);
  } else {
    const Integers strides =
        gates.layout == GateLayout::kDense ? Integers{heads, 1} : Integers{1, tokens};
    if (gates.decay) g = Array::make(device, gates.dtype, shape, strides);
    if (gates.beta) {
      beta = Array::make(device, gates.beta_dtype.value_or(gates.dtype), shape, strides);
    }
  }
  const int stride = gates.layout == GateLayout::kDense ? 1 : 3;
  const int keys = spec.heads.key_size;
  const int line = keys + stride - 1;
  if (g && gates.per_key) {
    g = Array::make(device, gates.dtype, {tokens, heads, keys}, {heads * line, line, 1});
  }
  if (gates.decay != DecayForm::kRaw && gates.decay != DecayForm::kBounded) return;
  a_log = Array::make(device, gates.a_log_dtype, {heads}, {stride});
  if (!gates.dt_bias_dtype) return;
  dt_bias = gates.dt_bias_per_key
                ? Array::make(device, *gates.dt_bias_dtype, {heads, keys}, {line, 1})
                : Array::make(device, *gates.dt_bias_dtype, {heads}, {stride});
}

void Problem::place_journal() {
  const Device device = device_of(target);
  const auto [key_heads, value_heads, keys, values] = spec.heads;
  const int heads = spec.journal->repeats_keys ? value_heads : key_heads;
  const int count = spec.journal->rows.empty() ? sequences : 2 * sequences;
  const int capacity = spec.journal->capacity;
  const int decays = spec.gates.per_key && g ? keys : 1;
  const auto of_decay = [&](Integers axes) {
    axes.resize(spec.gates.per_key && g ? 4 : 3);
    return axes;
  };
  const Integers decay_shape = of_decay({count, capacity, value_heads, keys});
  const Integers k_shape{count, capacity, heads, keys};
  const Integers u_shape{count, capacity, value_heads, values};
  if (spec.journal->packed) {
    const int first_k = capacity * value_heads * decays;
    const int first_u = first_k + capacity * heads * keys;
    const int width = first_u + capacity * value_heads * values;
    const Array rows = Array::make(device, kF32, {count, width}, {width, 1});
    journal_decay = rows.view(decay_shape, of_decay({width, value_heads * decays, decays, 1}), 0);
    journal_k = rows.view(k_shape, {width, heads * keys, keys, 1}, first_k);
    journal_u = rows.view(u_shape, {width, value_heads * values, values, 1}, first_u);
    return;
  }
  // Head-major, with a gap after each entry.
  const auto strides = [&](int size) {
    return Integers{capacity * (size + 1), size + 1, count * capacity * (size + 1), 1};
  };
  journal_decay = Array::make(device, kF32, decay_shape, of_decay(strides(decays)));
  journal_k = Array::make(device, kF32, k_shape, strides(keys));
  journal_u = Array::make(device, kF32, u_shape, strides(values));
}

void Problem::place_saves() {
  const Device device = device_of(target);
  const auto table = [&](const IntegerRows& rows) {
    if (rows.empty()) return Array{};
    const std::int64_t columns = std::ssize(rows[0]);
    const std::int64_t stride = (columns + 1) * spec.index_stride;
    Array array =
        Array::make(device, spec.index_dtype, {sequences, columns}, {stride, spec.index_stride});
    for (int n = 0; n < sequences; ++n) {
      array.view({columns}, {spec.index_stride}, n * stride).set_integers(rows.at(n));
    }
    return array;
  };
  if (spec.checkpoints) {
    checkpoint_positions = table(spec.checkpoints->positions);
    checkpoint_slots = table(spec.checkpoints->slots);
    checkpoint_pool = make_pool(device, spec.checkpoints->pool, spec.heads, sequences);
  }
  draft_slots = table(spec.drafts.slots);
  draft_parents = table(spec.drafts.parents);
  draft_accepted = vector_of(spec.drafts.accepted, spec.index_dtype);
  draft_rows = vector_of(spec.drafts.rows, spec.index_dtype);
  if (!spec.drafts.states) return;
  const int rows = std::max(spec.drafts.states->slots, sequences);
  draft_states =
      make_pool(device, spec.drafts.states, spec.heads, rows * (spec.drafts.row_tokens + 1));
}

Array Problem::vector_of(const Integers& values, DType dtype) const {
  if (values.empty()) return {};
  Array array = Array::make(device_of(target), dtype, {std::ssize(values)}, {spec.index_stride});
  array.set_integers(values);
  return array;
}

void Problem::place_indices() {
  if (spec.call == Call::kPrefill || spec.call == Call::kVerify) {
    Integers ends{0};
    for (const int length : spec.lengths) ends.push_back(ends.back() + length);
    offsets = vector_of(spec.offsets.empty() ? ends : spec.offsets, spec.index_dtype);
  }
  state_indices = vector_of(spec.state_indices, spec.index_dtype);
  has_initial_state = vector_of(spec.has_initial_state, DType::kBool);
  final_state_indices = vector_of(spec.final_state_indices, spec.index_dtype);
  if (!spec.journal) return;
  journal_counts = vector_of(spec.journal->counts, spec.index_dtype);
  journal_rows = vector_of(spec.journal->rows, spec.index_dtype);
}

void Problem::fill(std::uint64_t seed) {
  const std::vector<LiveSequence> live = live_sequences();
  std::vector<bool> used(tokens);
  for (const LiveSequence& s : live) std::fill(used.begin() + s.begin, used.begin() + s.end, true);

#pragma omp parallel for if (out.memory->bytes() > kThreadedElements)
  for (int token = 0; token < tokens; ++token) {
    if (used[token]) {
      fill_token(seed, token);
      continue;
    }
    for (const Array* input : {&q, &k, &v, &g, &beta}) {
      if (*input) input->set_all(token, NAN);
    }
  }

  Random random(seed, -1);
  for (int head = 0; head < spec.heads.value; ++head) {
    const bool bounded = spec.gates.decay == DecayForm::kBounded;  // Then g carries the rate.
    if (a_log)
      a_log.set({head}, bounded ? 0.2F * random.normal() : std::log(head_rate(spec.gates, head)));
    for (int key = 0; dt_bias && key < (dt_bias.rank == 2 ? dt_bias.shape[1] : 1); ++key) {
      dt_bias.set({head, key}, random.normal());
    }
  }

  if (!state) return;
  fill_pool(state, seed);
  const Integers slots = state_indices.integers();
  for (const LiveSequence& s : live) {
    if (s.source < 0) state.set_all(state_indices ? slots[s.number] : s.number, NAN);
  }
}

void Problem::fill_token(std::uint64_t seed, int token) const {
  Random random(seed, token);
  std::array<float, gdn::kMaxHeadSize> storage{};
  const std::span key = std::span(storage).first(spec.heads.key_size);
  const float shared = std::sqrt(spec.key_correlation);
  const float own = std::sqrt(1 - spec.key_correlation);
  for (int head = 0; head < spec.heads.key; ++head) {
    Random common(seed, -2 - head);
    for (float& x : key) x = own * random.normal() + (shared > 0 ? shared * common.normal() : 0);
    set_row(k, token, head, key, !spec.l2_norm);
    for (float& x : key) x = kQueryLikeness * x + random.normal();
    set_row(q, token, head, key, !spec.l2_norm);
  }

  const GateSpec& gates = spec.gates;
  for (int head = 0; head < spec.heads.value; ++head) {
    for (int i = 0; i < spec.heads.value_size; ++i) v.set({token, head, i}, random.normal());
    for (int i = 0; i < (gates.per_key ? spec.heads.key_size : 1); ++i) {
      const float raw = random.normal();
      const float log_decay = -head_rate(gates, head) * std::log1p(std::exp(raw));
      if (gates.decay == DecayForm::kRaw) g.set({token, head, i}, raw);
      if (gates.decay == DecayForm::kBounded) {
        g.set({token, head, i}, raw + std::log(head_rate(gates, head) / -gates.lower_bound));
      }
      if (gates.decay == DecayForm::kLog) g.set({token, head, i}, log_decay);
      if (gates.decay == DecayForm::kLinear) g.set({token, head, i}, std::exp(log_decay));
    }
    if (!beta) continue;
    const bool linear = gates.beta == BetaForm::kLinear;
    beta.set({token, head}, linear ? gates.max_beta * random.uniform(0.05F, 1) : random.normal());
  }
}

std::vector<std::pair<const char*, Memory*>> Problem::memories() const {
  const std::pair<const char*, const Array*> arrays[] = {
      {"out", &out},
      {"state", &state},
      {"final_state", &final_state},
      {"qkv", &qkv},
      {"q", &q},
      {"k", &k},
      {"v", &v},
      {"g", &g},
      {"beta", &beta},
      {"a_log", &a_log},
      {"dt_bias", &dt_bias},
      {"offsets", &offsets},
      {"state_indices", &state_indices},
      {"has_initial_state", &has_initial_state},
      {"final_state_indices", &final_state_indices},
      {"journal", &journal_decay},
      {"journal.k", &journal_k},
      {"journal.u", &journal_u},
      {"journal.counts", &journal_counts},
      {"journal.rows", &journal_rows},
      {"checkpoints.positions", &checkpoint_positions},
      {"checkpoints.slots", &checkpoint_slots},
      {"checkpoints.pool", &checkpoint_pool},
      {"drafts.slots", &draft_slots},
      {"drafts.accepted", &draft_accepted},
      {"drafts.states", &draft_states},
      {"drafts.rows", &draft_rows},
      {"drafts.parents", &draft_parents}};
  std::vector<std::pair<const char*, Memory*>> distinct;
  for (const auto& [name, array] : arrays) {
    Memory* const memory = array->memory.get();
    const bool shared = !distinct.empty() && distinct.back().second == memory;
    if (memory != nullptr && !shared) distinct.emplace_back(name, memory);
  }
  if (workspace_) distinct.emplace_back("workspace", workspace_.get());
  return distinct;
}

void Problem::upload() {
  for (const Array* written :
       {&out, &journal_decay, &journal_k, &journal_u, &checkpoint_pool, &draft_states}) {
    if (*written) written->memory->poison();
  }
  if (workspace_) workspace_->poison();
  for (const auto& [name, memory] : memories()) memory->upload();
}

gdn::Args Problem::args() const {
  gdn::Args a{.out = *out.on_device(),
              .g = g.on_device(),
              .beta = beta.on_device(),
              .a_log = a_log.on_device(),
              .dt_bias = dt_bias.on_device(),
              .offsets = offsets.on_device(),
              .state = state.on_device(),
              .state_indices = state_indices.on_device(),
              .has_initial_state = has_initial_state.on_device(),
              .final_state = final_state.on_device(),
              .final_state_indices = final_state_indices.on_device(),
              .decay_form = spec.gates.decay.value_or(DecayForm::kLog),
              .lower_bound = spec.gates.lower_bound,
              .beta_form = spec.gates.beta.value_or(BetaForm::kLinear),
              .update_rule = spec.update_rule,
              .scale = spec.scale,
              .l2_norm = spec.l2_norm,
              .l2_norm_eps = spec.l2_norm_eps,
              .update_state = spec.update_state,
              .null_slot = spec.null_slot,
              .batch_invariant = spec.batch_invariant,
              .backend = backend_of(target)};
  if (spec.journal) {
    a.journal = {*journal_decay.on_device(), *journal_k.on_device(),   *journal_u.on_device(),
                 journal_counts.on_device(), journal_rows.on_device(), spec.journal->log_decay};
  }
  if (spec.checkpoints) {
    a.checkpoints = {*checkpoint_positions.on_device(), *checkpoint_slots.on_device(),
                     checkpoint_pool.on_device()};
  }
  if (qkv) {
    a.qkv = qkv.on_device();
  } else {
    a.q = q.on_device();
    a.k = k.on_device();
    a.v = v.on_device();
  }
  if (spec.call == Call::kPrefillBatch || spec.call == Call::kDecodeBatch ||
      spec.call == Call::kVerifyBatch) {
    const int length = spec.lengths.empty() ? 1 : spec.lengths.front();
    split_token_axis(a.out, sequences, length);
    for (std::optional<Tensor>* tensor : {&a.q, &a.k, &a.v, &a.qkv, &a.g, &a.beta}) {
      if (*tensor) split_token_axis(**tensor, sequences, length);
    }
  }
  return a;
}

gdn::Drafts Problem::drafts() const {
  gdn::Drafts d{draft_slots.on_device(), draft_accepted.on_device(), draft_states.on_device(),
                draft_rows.on_device(), draft_parents.on_device()};
  if (d.states) {
    const int places = spec.drafts.row_tokens + 1;
    split_token_axis(*d.states, draft_states.shape[0] / places, places);
    d.states->shape[1] = spec.drafts.row_tokens;
  }
  return d;
}

gdn::CommitArgs Problem::commit_args(const Array& accepted) const {
  const gdn::Args a = args();
  return {*a.journal,
          *accepted.on_device(),
          *a.state,
          a.state_indices,
          a.has_initial_state,
          a.final_state,
          a.final_state_indices,
          draft_parents.on_device(),
          a.null_slot,
          a.backend};
}

void Problem::reserve_workspace(const gdn::Args& call_args) {
  const auto bytes = static_cast<std::int64_t>(gdn::workspace_bytes(call_args));
  if (bytes == 0 || (workspace_ && workspace_->bytes() >= kWorkspaceSkew + bytes)) return;
  workspace_ = std::make_unique<Memory>(device_of(target), kWorkspaceSkew + bytes);
  workspace_->upload();
}

void Problem::launch(const gdn::Args& call_args, Stream stream) {
  if (spec.decodes()) return gdn::decode(call_args, stream);
  if (spec.verifies()) return gdn::verify(call_args, drafts(), stream);
  reserve_workspace(call_args);
  Workspace workspace;
  if (workspace_) {
    workspace.data = workspace_->on_device() + kWorkspaceSkew;
    workspace.bytes = workspace_->bytes() - kWorkspaceSkew;
  }
  gdn::prefill(call_args, workspace, stream);
}

testing::AssertionResult Problem::passes() {
  upload();
  launch(args());
  return verify();
}

bool Problem::is_chunked() const {
  const auto aligned = [](const std::optional<PoolSpec>& pool) {
    return !pool || (pool->gap | pool->line_gap) * dtype_size(pool->dtype) % 16 == 0;
  };
  const bool plain =
      spec.update_rule == UpdateRule::kDelta && (!spec.journal || spec.journal->capacity == 0);
  const bool movable_gates =
      (g.offset | g.strides[0] | g.strides[1]) * dtype_size(g.dtype) % 16 == 0;
  const bool saves = !spec.checkpoints || aligned(spec.checkpoints->pool);
  return runs_hopper_kernels(target) && plain && (g.rank < 3 || movable_gates) && saves &&
         spec.prefills() && spec.dtype != kF32 && spec.heads.key_size == 128 &&
         spec.heads.value_size == 128 && !is_unaligned(spec.rows) && aligned(spec.state) &&
         aligned(spec.final_state);
}

}  // namespace dropforge::test
