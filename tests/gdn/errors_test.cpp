// A call that is refused says why, and writes nothing.
#include <cmath>
#include <functional>
#include <string>

#include "core/device.h"
#include "gdn/problem.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

using gdn::Args;

struct Fault {
  const char* argument;
  const char* words;  ///< that the message has
  std::function<void(Args&)> make;
};

testing::AssertionResult blames(const std::function<void()>& call, const std::string& start,
                                const std::string& words) {
  return refused(call, start + ": expected ", words);
}

class Refusals : public GdnTest {
 protected:
  /// Three sequences of one token, with every optional tensor, which suits both operators.
  static Spec full(Call call) {
    return {.call = call,
            .lengths = {1, 1, 1},
            .heads = {2, 4},
            .gates = {DecayForm::kRaw},
            .final_state = PoolSpec{},
            .state_indices = {0, 1, 2},
            .has_initial_state = {1, 1, 1},
            .final_state_indices = {2, 1, 0}};
  }

  static void expect_refused(const Spec& spec, const std::vector<Fault>& mistakes) {
    Problem problem(GetParam(), spec);
    problem.upload();
    const std::string op = std::string("gdn.") + spec.op() + ": ";
    for (const Fault& mistake : mistakes) {
      Args args = problem.args();
      mistake.make(args);
      const auto call = [&] { problem.launch(args); };
      EXPECT_TRUE(blames(call, op + mistake.argument, mistake.words));
    }
    EXPECT_TRUE(problem.unchanged());
  }

  static void expect_both_refuse(const std::vector<Fault>& mistakes) {
    expect_refused(full(Call::kPrefill), mistakes);
    expect_refused(full(Call::kDecode), mistakes);
  }
};
DROPFORGE_ON_EVERY_TARGET(Refusals);

TEST_P(Refusals, MissingOrExtraArguments) {
  expect_both_refuse({
      {"q", "got none", [](Args& a) { a.q.reset(); }},
      {"k", "got none", [](Args& a) { a.k.reset(); }},
      {"v", "got none", [](Args& a) { a.v.reset(); }},
      {"qkv", "got both", [](Args& a) { a.qkv = a.q; }},
      {"out", "", [](Args& a) { a.out = {}; }},
      {"g", "raw", [](Args& a) { a.g.reset(); }},
      {"a_log", "got none", [](Args& a) { a.a_log.reset(); }},
      {"a_log", "unless", [](Args& a) { a.decay_form = DecayForm::kLog; }},
      {"dt_bias", "unless", [](Args& a) { a.decay_form = DecayForm::kLinear, a.a_log.reset(); }},
      {"state_indices", "without a state", [](Args& a) { a.state.reset(); }},
      {"has_initial_state", "without a state", [](Args& a) { a.state = a.state_indices = {}; }},
      {"final_state_indices", "no state is written",
       [](Args& a) { a.final_state.reset(), a.update_state = false; }},
  });
  expect_refused(full(Call::kDecode),
                 {{"offsets", "none", [](Args& a) { a.offsets = a.state_indices; }}});
}

TEST_P(Refusals, DecayPerKey) {
  Spec spec = full(Call::kPrefill);
  spec.gates.per_key = spec.gates.dt_bias_per_key = true;
  expect_refused(
      spec,
      {{"g", "[3, 4, 128], got [3, 4, 64]", [](Args& a) { a.g->shape[2] = 64; }},
       {"g", "contiguous last axis", [](Args& a) { a.g->strides[2] = 0; }},
       {"dt_bias", "[4], got [4, 128]", [](Args& a) { a.g->rank = 2; }},
       {"beta", "[3, 4], got [3, 4, 128]", [](Args& a) { a.beta = a.g; }},
       {"journal.decay", "[N, C, HV, K]", [](Args& a) { a.journal = {.decay = *a.beta}; }},
       {"update_rule", "got 2", [](Args& a) { a.update_rule = static_cast<UpdateRule>(2); }}});
}

TEST_P(Refusals, Journals) {
  Spec spec = full(Call::kDecode);
  spec.journal = {.capacity = 2, .counts = {1, 1, 1}};
  expect_refused(
      spec,
      {{"journal.decay", "[N, C, HV]", [](Args& a) { a.journal->decay.rank = 2; }},
       {"journal.decay", "got [2, 2, 4]", [](Args& a) { a.journal->decay.shape[0] = 2; }},
       {"journal.k", "[3, 2, 2, 128], got [3, 1,", [](Args& a) { a.journal->k.shape[1] = 1; }},
       {"journal.k", "contiguous last axis", [](Args& a) { a.journal->k.strides[3] = 2; }},
       {"journal.u", "float32", [](Args& a) { a.journal->u.dtype = kBF16; }},
       {"journal.u", "strides", [](Args& a) { a.journal->u.strides[1] = 0; }},
       {"journal.counts", "[3]", [](Args& a) { a.journal->counts->shape[0] = 2; }}});
}

TEST_P(Refusals, Checkpoints) {
  Spec spec = full(Call::kPrefill);
  const IntegerRows table(3, Integers{0, 1});
  spec.checkpoints = {table, table, PoolSpec{}};
  if (device_of(GetParam()).kind == Device::Kind::kWebGpu) {
    EXPECT_TRUE(blames([&] { Problem(GetParam(), spec); }, "gdn.prefill: checkpoints", "WebGPU"));
    return;
  }
  expect_refused(
      spec,
      {{"checkpoints.positions", "[N, C], got 1 axes",
        [](Args& a) { a.checkpoints->positions.rank = 1; }},
       {"checkpoints.positions", "[3, 2], got [2, 2]",
        [](Args& a) { a.checkpoints->positions.shape[0] = 2; }},
       {"checkpoints.positions", "negative stride",
        [](Args& a) { a.checkpoints->positions.strides[1] = -1; }},
       {"checkpoints.slots", "[3, 2], got [3, 1]",
        [](Args& a) { a.checkpoints->slots.shape[1] = 1; }},
       {"checkpoints.slots", "int64, got float32",
        [](Args& a) { a.checkpoints->slots.dtype = kF32; }},
       {"checkpoints.pool", "got [3, 2, 128, 128]",
        [](Args& a) { a.checkpoints->pool->shape[1] = 2; }},
       {"checkpoints.pool", "overlap", [](Args& a) { a.checkpoints->pool->strides[0] = 0; }},
       {"checkpoints.pool", "shares", [](Args& a) { a.checkpoints->pool = a.state->transposed(); }},
       {"checkpoints.pool", "no state", [](Args& a) {
          a.checkpoints->pool = a.state = a.state_indices = a.has_initial_state = {};
        }}});
  for (const Call call : {Call::kDecode, Call::kVerify}) {
    expect_refused(full(call),
                   {{"checkpoints", "outside prefill", [](Args& a) { a.checkpoints.emplace(); }}});
  }
}

TEST_P(Refusals, DraftsAndCommits) {
  Spec spec = full(Call::kVerify);
  const IntegerRows table(3, Integers{0, 1});
  spec.journal = JournalSpec{};
  spec.drafts = {table, {1, 1, 1}, PoolSpec{}, 2, {0, 1, 2}, table};
  Problem problem(GetParam(), spec);
  problem.upload();
  const gdn::Drafts all = problem.drafts();
  const auto verify = [&](const std::string& name, const char* words, const gdn::Drafts& drafts) {
    return blames([&] { gdn::verify(problem.args(), drafts); }, "gdn.verify: " + name, words);
  };
  const auto with = [](Tensor t, int axis, std::int64_t size) { return t.shape[axis] = size, t; };
  EXPECT_TRUE(verify("drafts.accepted", "without drafts.slots", {.accepted = all.accepted}));
  EXPECT_TRUE(verify("state_indices", "with drafts.accepted", {all.slots, all.accepted}));
  EXPECT_TRUE(
      verify("drafts.states", "with drafts.slots", {.slots = all.slots, .states = all.states}));
  EXPECT_TRUE(
      verify("drafts.parents", "with drafts.slots", {.slots = all.slots, .parents = all.parents}));
  EXPECT_TRUE(verify("drafts.rows", "without drafts.states", {.rows = all.rows}));
  EXPECT_TRUE(verify("drafts.slots", "[N, C]", {.slots = all.rows}));
  EXPECT_TRUE(verify("drafts.states", "[rows, C, HV, V, K]", {.states = problem.args().state}));
  EXPECT_TRUE(
      verify("drafts.states", "got [3, 2, 4, 128, 64]", {.states = with(*all.states, 4, 64)}));
  EXPECT_TRUE(verify("drafts.states", "each of 3 sequences", {.states = with(*all.states, 0, 2)}));
  EXPECT_TRUE(verify("drafts.states", "overlap", {.states = with(*all.states, 1, 4)}));
  EXPECT_TRUE(verify("drafts.parents", "at most 64", {.parents = with(*all.parents, 1, 65)}));

  const auto commit = [&](const std::string& name, const char* words, auto spoil) {
    gdn::CommitArgs a = problem.commit_args(problem.draft_accepted);
    spoil(a);
    return blames([&] { gdn::commit(a); }, "gdn.commit: " + name, words);
  };
  EXPECT_TRUE(commit("state", "[slots, HV, V, K]", [](auto& a) { a.state.rank = 3; }));
  EXPECT_TRUE(commit("accepted", "[N], got 2 axes", [&](auto& a) { a.accepted = *all.slots; }));
  EXPECT_TRUE(commit("state_indices", "[2], got [3]", [](auto& a) { a.accepted.shape[0] = 2; }));
  EXPECT_TRUE(commit("journal.k", "H dividing", [](auto& a) { a.journal.k.shape[2] = 3; }));
  EXPECT_TRUE(commit("journal.u", "got [3, 4, 4, 64]", [](auto& a) { a.journal.u.shape[3] = 64; }));
  EXPECT_TRUE(commit("parents", "[3, 2], got [1, 2]", [](auto& a) { a.parents->shape[0] = 1; }));
  EXPECT_TRUE(problem.unchanged());
}

TEST_P(Refusals, WhatWebGpuLacks) {
  if (device_of(GetParam()).kind != Device::Kind::kWebGpu) GTEST_SKIP() << "it has them all";
  Spec spec = full(Call::kDecode);
  spec.journal = {.repeats_keys = true};
  expect_refused(
      spec,
      {{"decay_form", "WebGPU", [](Args& a) { a.decay_form = DecayForm::kBounded; }},
       {"batch_invariant", "WebGPU", [](Args& a) { a.batch_invariant = true, a.journal.reset(); }},
       {"journal.rows", "WebGPU", [](Args& a) { a.journal->rows = a.state_indices; }},
       {"journal.log_decay", "WebGPU", [](Args& a) { a.journal->log_decay = true; }},
       {"journal.k", "WebGPU", [](Args&) {}}});
  spec.call = Call::kVerify;
  expect_refused(spec, {{"the call", "CPU or CUDA", [](Args&) {}}});
  const Problem problem(GetParam(), spec);
  EXPECT_TRUE(blames([&] { gdn::commit(problem.commit_args(problem.state_indices)); },
                     "gdn.commit: the call", "CPU or CUDA"));
}

TEST_P(Refusals, Shapes) {
  expect_both_refuse({
      {"q", "got [3, 2]", [](Args& a) { a.q->rank = 2; }},
      {"q", "at most 6 axes, got 7", [](Args& a) { a.q->rank = 7; }},
      {"q", "negative", [](Args& a) { a.q->shape[0] = -3; }},
      {"q", "heads, got 0", [](Args& a) { a.q->shape[1] = 0; }},
      {"q", "1 to 256, got 257", [](Args& a) { a.q->shape[2] = 257; }},
      {"q", "2^31 tokens", [](Args& a) { a.q->shape[0] = std::int64_t{1} << 31; }},
      {"k", "[3, 2, 128], got [3, 2, 64]", [](Args& a) { a.k->shape[2] = 64; }},
      {"k", "[3, 2, 128], got [3, 1, 128]", [](Args& a) { a.k->shape[1] = 1; }},
      {"v", "3 axes", [](Args& a) { a.v->rank = 1; }},
      {"v", "multiple of q's 2 heads", [](Args& a) { a.v->shape[1] = 3; }},
      {"v", "1 to 256, got 0", [](Args& a) { a.v->shape[2] = 0; }},
      {"v", "[3, 4, 128], got [2, 4, 128]", [](Args& a) { a.v->shape[0] = 2; }},
      {"out", "[3, 4, 128], got [3, 2, 128]", [](Args& a) { a.out.shape[1] = 2; }},
      {"g", "[3, 4], got [3, 2]", [](Args& a) { a.g->shape[1] = 2; }},
      {"beta", "[3, 4], got [3]", [](Args& a) { a.beta->rank = 1; }},
      {"a_log", "[4], got [2]", [](Args& a) { a.a_log->shape[0] = 2; }},
      {"dt_bias", "[4], got []", [](Args& a) { a.dt_bias->rank = 0; }},
      {"state", "[slots, HV, V, K]", [](Args& a) { a.state->rank = 3; }},
      {"state", "got [3, 4, 128, 64]", [](Args& a) { a.state->shape[3] = 64; }},
      {"state", "each of 3 sequences",
       [](Args& a) { a.state_indices = {}, a.state->shape[0] = 2; }},
      {"final_state", "got [3, 2, 128, 128]", [](Args& a) { a.final_state->shape[1] = 2; }},
      {"final_state", "each of 3 sequences",
       [](Args& a) { a.final_state_indices = {}, a.final_state->shape[0] = 2; }},
      {"state_indices", "[3], got [2]", [](Args& a) { a.state_indices->shape[0] = 2; }},
      {"has_initial_state", "[3], got [4]", [](Args& a) { a.has_initial_state->shape[0] = 4; }},
      {"final_state_indices", "[3], got [0]", [](Args& a) { a.final_state_indices->shape[0] = 0; }},
  });
  expect_refused(full(Call::kPrefill),
                 {{"offsets", "[N + 1], got [0]", [](Args& a) { a.offsets->shape[0] = 0; }},
                  {"offsets", "[N + 1], got 2 axes", [](Args& a) { a.offsets->rank = 2; }},
                  {"offsets", "pairs", [](Args& a) { a.offsets->shape[0] = 1 << 30; }}});
  expect_refused(full(Call::kDecodeBatch), {{"q", "[N] or [N, 1], got [1, 3]", [](Args& a) {
                                               for (Tensor* t : {&*a.q, &*a.k, &*a.v, &a.out}) {
                                                 std::swap(t->shape[0], t->shape[1]);
                                               }
                                             }}});
}

TEST_P(Refusals, PackedRows) {
  expect_refused({.lengths = {3}, .heads = {2, 4}, .rows = RowLayout::kPacked},
                 {{"state", "head sizes", [](Args& a) { a.state.reset(); }},
                  {"qkv", "[T, C]", [](Args& a) { a.qkv->rank = 1; }},
                  {"qkv", "got shape [3, 1023]", [](Args& a) { a.qkv->shape[1] = 1023; }},
                  {"qkv", "got shape [3, 512]", [](Args& a) { a.qkv->shape[1] = 512; }},
                  {"qkv", "H dividing HV", [](Args& a) { a.qkv->shape[1] = 1280; }},
                  {"qkv", "contiguous", [](Args& a) { a.qkv->strides[1] = 2; }}});
}

TEST_P(Refusals, Dtypes) {
  expect_both_refuse({
      {"q", "got int32", [](Args& a) { a.q->dtype = DType::kInt32; }},
      {"k", "bfloat16, got float16", [](Args& a) { a.k->dtype = kF16; }},
      {"v", "bfloat16, got float32", [](Args& a) { a.v->dtype = kF32; }},
      {"out", "bfloat16, got float32", [](Args& a) { a.out.dtype = kF32; }},
      {"g", "got int64", [](Args& a) { a.g->dtype = DType::kInt64; }},
      {"state", "got bool", [](Args& a) { a.state->dtype = DType::kBool; }},
      {"state_indices", "int64, got float32", [](Args& a) { a.state_indices->dtype = kF32; }},
      {"has_initial_state", "bool, got int32",
       [](Args& a) { a.has_initial_state = a.state_indices; }},
  });
}

TEST_P(Refusals, Devices) {
  const auto elsewhere = [](Tensor& t) {
    t.device = t.device == Device::cpu() ? Device::cuda() : Device::cpu();
  };
  expect_both_refuse({
      {"k", "cuda:1", [](Args& a) { a.k->device = Device::cuda(1); }},
      {"out", "device", [&](Args& a) { elsewhere(a.out); }},
      {"a_log", "device", [&](Args& a) { elsewhere(*a.a_log); }},
      {"state", "device", [&](Args& a) { elsewhere(*a.state); }},
      {"state_indices", "device", [&](Args& a) { elsewhere(*a.state_indices); }},
  });
  expect_refused(full(Call::kPrefill),
                 {{"offsets", "device", [&](Args& a) { elsewhere(*a.offsets); }}});
}

TEST_P(Refusals, StridesAndAddresses) {
  expect_both_refuse({
      {"q", "contiguous last axis", [](Args& a) { a.q->strides[2] = 2; }},
      {"k", "null", [](Args& a) { a.k->data = nullptr; }},
      {"v", "aligned to 2", [](Args& a) { a.v->data = static_cast<char*>(a.v->data) + 1; }},
      {"v", "inside memory", [](Args& a) { a.v->strides[0] = std::int64_t{1} << 62; }},
      {"g", "negative stride", [](Args& a) { a.g->strides[0] = -4; }},
      {"out", "overlap", [](Args& a) { a.out.strides[0] = 0; }},
      {"out", "overlap", [](Args& a) { a.out.strides[0] = 511; }},
      {"out", "of its own", [](Args& a) { a.out = *a.v; }},
      {"state", "contiguous", [](Args& a) { a.state->strides[3] = 2; }},
      {"state", "overlap", [](Args& a) { a.final_state.reset(), a.state->strides[0] = 0; }},
      {"final_state", "overlap", [](Args& a) { a.final_state->strides[2] = 1; }},
      {"final_state", "shares", [](Args& a) { a.final_state = a.state->transposed(); }},
  });
  expect_refused({.call = Call::kPrefillBatch, .lengths = {3, 3}},
                 {{"k", "one stride", [](Args& a) { a.k->strides[0] += 128; }},
                  {"beta", "one stride", [](Args& a) { a.beta->strides[0] = 0; }}});
}

TEST_P(Refusals, Options) {
  expect_both_refuse({
      {"scale", "finite", [](Args& a) { a.scale = NAN; }},
      {"l2_norm_eps", "at least 0", [](Args& a) { a.l2_norm_eps = -1; }},
      {"lower_bound", "at most 0", [](Args& a) { a.lower_bound = 5; }},
      {"a_log", "bounded", [](Args& a) { a.decay_form = DecayForm::kBounded, a.a_log.reset(); }},
      {"beta_form", "got 9", [](Args& a) { a.beta_form = static_cast<BetaForm>(9); }},
      {"backend", "got 2", [](Args& a) { a.backend = static_cast<Backend>(2); }},
  });
}

TEST_P(Refusals, Workspace) {
  Problem problem(GetParam(), {.lengths = {4000}});
  const std::size_t bytes = gdn::workspace_bytes(problem.args());
  if (!problem.is_chunked() && bytes == 0) GTEST_SKIP() << "this backend needs no workspace";
  ASSERT_GT(bytes, 0U);
  problem.upload();
  const Bytes memory = allocate(device_of(GetParam()), bytes + 8);
  const auto with = [&](Workspace workspace, const std::string& words) {
    return blames([&] { gdn::prefill(problem.args(), workspace); }, "gdn.prefill: workspace",
                  words);
  };
  EXPECT_TRUE(with({}, "got none"));
  EXPECT_TRUE(with({memory.get(), bytes - 1}, std::to_string(bytes) + " bytes"));
  EXPECT_TRUE(with({memory.get() + 8, bytes}, "aligned to 16"));
  EXPECT_TRUE(problem.unchanged());
}

TEST(Cards, OneThatIsNotThereIsADeviceError) {
  float values[2] = {};
  const Device absent = Device::cuda(cuda_device_count());
  const Tensor row = Tensor::contiguous(&values[0], kF32, {1, 1, 1}, absent);
  const Tensor out = Tensor::contiguous(&values[1], kF32, {1, 1, 1}, absent);
  const Args args{.q = row, .k = row, .v = row, .out = out};
  EXPECT_THROW(gdn::workspace_bytes(args), DeviceError);
  EXPECT_THROW(gdn::prefill(args), DeviceError);
  EXPECT_THROW(gdn::decode(args), DeviceError);
}

}  // namespace
}  // namespace dropforge::test
