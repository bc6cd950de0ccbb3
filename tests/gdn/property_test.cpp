// Seeded random mixtures of every option.
#include <algorithm>
#include <numeric>

#include "gdn/problem.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

using Property = GdnTest;
DROPFORGE_ON_EVERY_TARGET(Property);
using ServingProperty = GdnTest;
DROPFORGE_ON_CPU_AND_CUDA(ServingProperty);

constexpr int kSeeds = 150;

DType any_float(Random& r) { return r.pick({kF32, kBF16, kF16}); }

void draw_shapes(Random& r, Spec& spec) {
  using enum Call;
  spec.call =
      r.pick({kPrefill, kPrefill, kPrefill, kPrefillOne, kPrefillBatch, kDecode, kDecodeBatch});
  const int longest = r.pick({3, 70, 200, 200, 1200});
  spec.lengths.resize(spec.call == kPrefillOne ? 1 : r.between(1, longest > 200 ? 3 : 9));
  for (int& length : spec.lengths) length = spec.decodes() ? 1 : r.between(0, longest);
  if (spec.call == kPrefillBatch) spec.lengths.assign(spec.lengths.size(), int{spec.lengths[0]});

  spec.heads.key = r.between(1, longest > 200 ? 1 : 4);
  spec.heads.value = spec.heads.key * r.between(1, 4);
  if (r.one_in(4)) {
    spec.heads.key_size = r.between(1, 256);
    spec.heads.value_size = r.between(1, 256);
  }
  spec.dtype = r.pick({kBF16, kBF16, kF16, kF16, kF32});
  using enum RowLayout;
  spec.rows = r.pick({kDense, kDense, kPacked, kPacked, kStrided, kStrided, kHeadMajor, kUnaligned,
                      kPackedUnaligned});
}

GateSpec draw_gates(Random& r) {
  using enum GateLayout;
  GateSpec gates{r.pick({DecayForm::kLog, DecayForm::kLinear, DecayForm::kRaw}),
                 r.pick({BetaForm::kLinear, BetaForm::kSigmoid, BetaForm::kTwiceSigmoid}),
                 r.pick({kDense, kHalves, kInterleaved, kHeadMajor}),
                 any_float(r),
                 any_float(r),
                 any_float(r),
                 any_float(r),
                 r.pick({0.01F, 1.0F, 10.0F})};
  if (r.one_in(8)) gates.decay.reset();
  if (r.one_in(8)) gates.beta.reset();
  if (r.one_in(4)) gates.dt_bias_dtype.reset();
  return gates;
}

void draw_states(Random& r, Spec& spec) {
  const int sequences = static_cast<int>(spec.lengths.size());
  const int slots = 2 * sequences + 1;
  const auto pool = [&] {
    return PoolSpec{any_float(r), r.one_in(2), slots, r.pick({0, 0, 64, 1}),
                    r.pick({0, 0, 0, 8, 1})};
  };
  // No slot is dealt twice, so none is written by one sequence and used by another.
  Integers deck(slots);
  std::iota(deck.begin(), deck.end(), 0);
  for (int i = 1; i < slots; ++i) std::swap(deck[i], deck[r.between(0, i)]);
  const auto deal = [&](int first) {
    Integers hand(deck.begin() + first, deck.begin() + first + sequences);
    for (std::int64_t& slot : hand) slot = r.one_in(6) ? r.pick({-1, slots}) : slot;
    return hand;
  };

  spec.state = pool();
  const bool packed = spec.rows == RowLayout::kPacked || spec.rows == RowLayout::kPackedUnaligned;
  if (!packed && r.one_in(6)) spec.state.reset();
  if (r.one_in(3)) spec.final_state = pool();
  spec.update_state = !r.one_in(8);
  if (spec.state && !r.one_in(3)) spec.state_indices = deal(0);
  if (spec.state && r.one_in(3)) {
    for (int n = 0; n < sequences; ++n) spec.has_initial_state.push_back(r.between(0, 1));
  }
  const bool moves = !spec.state_indices.empty() && spec.update_state;
  if ((spec.final_state || moves) && r.one_in(3)) spec.final_state_indices = deal(sequences);
  spec.null_slot = r.pick({-1, 0});
}

Spec draw_spec(std::uint64_t seed) {
  Random r(seed);
  Spec spec{.seed = seed};
  draw_shapes(r, spec);
  spec.gates = draw_gates(r);
  draw_states(r, spec);
  if (spec.call == Call::kPrefill && r.one_in(3)) {
    spec.offsets = {0};
    for (const int length : spec.lengths) spec.offsets.push_back(spec.offsets.back() + length);
    const int stray = r.between(-3, static_cast<int>(spec.offsets.back()) + 3);
    spec.offsets[r.between(0, static_cast<int>(spec.lengths.size()))] = stray;
  }
  spec.index_dtype = r.pick({DType::kInt32, DType::kInt64});
  spec.index_stride = r.pick({1, 1, 2});
  spec.l2_norm = r.one_in(2);
  if (r.one_in(3)) spec.scale = r.uniform(0.05F, 2);
  return spec;
}

/// Adds options that are not plain.
Spec draw_variant(std::uint64_t seed) {
  Spec spec = draw_spec(seed);
  Random r(~seed);
  spec.update_rule = r.pick({UpdateRule::kDelta, UpdateRule::kAdditive});
  spec.gates.per_key = r.one_in(2);
  spec.gates.dt_bias_per_key = spec.gates.per_key && r.one_in(2);
  if ((spec.gates.per_key || spec.update_rule == UpdateRule::kAdditive) && r.one_in(2)) return spec;
  spec.journal = {.capacity = r.pick({1, 3, 8, 70}), .packed = r.one_in(2)};
  if (r.one_in(4)) return spec;
  for (std::size_t n = 0; n < spec.lengths.size(); ++n) {
    spec.journal->counts.push_back(r.between(-1, spec.journal->capacity + 1));
  }
  return spec;
}

IntegerRows draw_table(Random& r, const Spec& spec, int columns, auto cell) {
  IntegerRows rows(spec.lengths.size(), Integers(columns));
  for (Integers& row : rows) {
    for (int i = 0; i < columns; ++i) row[i] = r.one_in(8) ? r.pick({-1, 1 << 30}) : cell(i);
  }
  return rows;
}

/// Distinct rows, but for some that are out of range.
Integers draw_rows(Random& r, int count) {
  Integers rows;
  for (int n = 0; n < count; ++n)
    rows.push_back(r.one_in(6) ? r.pick({-1, 1 << 30}) : count - 1 - n);
  return rows;
}

/// A call of few and short sequences, for which a reference of every saved state is quick.
Spec draw_short(std::uint64_t seed, Random& r, Call call, int longest) {
  Spec spec = r.one_in(2) ? draw_variant(seed) : draw_spec(seed);
  spec.call = call;
  spec.offsets.clear();
  for (int& length : spec.lengths) length = r.between(0, longest);
  spec.heads.value = spec.heads.value / spec.heads.key * std::min(spec.heads.key, 2);
  spec.heads.key = std::min(spec.heads.key, 2);
  if (!r.one_in(4)) spec.update_rule = UpdateRule::kDelta;
  if (spec.gates.decay && r.one_in(3)) spec.gates.decay = DecayForm::kBounded;
  spec.gates.lower_bound = r.pick({-5.0F, -0.5F});
  if (spec.journal) {
    spec.journal->log_decay = r.one_in(2);
    spec.journal->repeats_keys = r.one_in(2);
    if (r.one_in(2)) spec.journal->rows = draw_rows(r, static_cast<int>(spec.lengths.size()));
  }
  return spec;
}

/// Makes room in `pool` for a table of slots that nothing else names.
IntegerRows draw_slots(Random& r, Spec& spec, int columns, PoolSpec& pool) {
  for (Integers* dealt : {&spec.state_indices, &spec.final_state_indices}) {
    std::ranges::replace(*dealt, pool.slots, -1);  // It was just out of range.
  }
  return draw_table(r, spec, columns, [&](int) { return pool.slots++; });
}

TEST_P(ServingProperty, AnyCheckpointsMatchTheReference) {
  for (int seed = 1000; seed < 1030; ++seed) {
    Random r(seed, 1);
    Spec spec = draw_short(seed, r, Call::kPrefill, 140);
    const int columns = r.between(1, 3);
    CheckpointSpec& checkpoints = spec.checkpoints.emplace();
    if (!spec.state || r.one_in(2)) checkpoints.pool = {any_float(r), r.one_in(2)};
    checkpoints.positions = draw_table(r, spec, columns, [&](int i) {
      return r.pick({64 * i, r.between(0, 50 * (i + 1))});
    });
    checkpoints.slots =
        draw_slots(r, spec, columns, checkpoints.pool ? *checkpoints.pool : *spec.state);
    ASSERT_TRUE(passes(spec));
  }
}

TEST_P(ServingProperty, AnyDraftsAndTheirCommitMatchTheReference) {
  for (int seed = 2000; seed < 2100; ++seed) {
    Random r(seed, 1);
    Spec spec = draw_short(seed, r, Call::kVerify, 7);
    const int count = static_cast<int>(spec.lengths.size());
    DraftSpec& drafts = spec.drafts;
    if (spec.state && r.one_in(3)) {
      drafts.slots = draw_slots(r, spec, r.between(1, 7), *spec.state);
      if (r.one_in(2)) {
        for (int n = 0; n < count; ++n) drafts.accepted.push_back(r.between(0, 4));
        spec.state_indices = spec.has_initial_state = {};
        if (!spec.final_state) spec.final_state_indices = {};
      }
    } else {
      if (r.one_in(2))
        drafts.states = spec.state && !r.one_in(4) ? *spec.state : PoolSpec{any_float(r)};
      if (drafts.states) drafts.states->slots = 0;
      if (drafts.states && r.one_in(2)) drafts.rows = draw_rows(r, count);
      drafts.row_tokens = r.between(1, 7);
      if (r.one_in(2))
        drafts.parents =
            draw_table(r, spec, r.between(1, 7), [&](int t) { return r.between(-1, t); });
    }
    const bool commits = spec.journal && spec.state && drafts.slots.empty();
    if (commits && !spec.final_state) spec.update_state = false, spec.final_state_indices = {};

    Problem problem(GetParam(), spec);
    ASSERT_TRUE(problem.passes());
    if (!commits) continue;
    Integers accepted;
    for (const int length : spec.lengths) accepted.push_back(r.between(-1, length + 1));
    ASSERT_TRUE(problem.commits(accepted));
  }
}

TEST_P(ServingProperty, BothGatesPerKeyInDecode) {
  for (int seed = 3000; seed < 3030; ++seed) {
    Random r(seed, 1);
    Spec spec = draw_short(seed, r, Call::kDecode, 0);
    spec.lengths = repeated(static_cast<int>(spec.lengths.size()), 1);
    spec.gates.decay = r.pick({DecayForm::kRaw, DecayForm::kBounded});
    spec.gates.per_key = true;
    spec.gates.dt_bias_per_key = !r.one_in(4);
    ASSERT_TRUE(passes(spec));
  }
}

TEST_P(Property, AnyRuleDecayAndJournalMatchesTheReference) {
  for (int seed = kSeeds; seed < kSeeds + kSeeds / 2; ++seed)
    ASSERT_TRUE(passes(draw_variant(seed)));
}

TEST_P(Property, AnyMixtureOfOptionsMatchesTheReference) {
  for (int seed = 0; seed < kSeeds; ++seed) ASSERT_TRUE(passes(draw_spec(seed)));
}

}  // namespace
}  // namespace dropforge::test
