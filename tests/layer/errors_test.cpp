#include "layer/judge.h"
#include "support/refusal.h"

namespace dropforge::test::layer {
namespace {

template <class Args>
struct Fault {
  Mode mode;
  std::function<void(Args&)> commit;
  const char* message;  ///< how it starts, after the operator's name
};

template <class Args>
void expect_refusals(const char* op, Args (Scene::*make)() const, void (*run)(const Args&),
                     const std::vector<Fault<Args>>& faults) {
  for (const auto& [mode, commit, message] : faults) {
    const Scene s({.lengths = {1, 3}, .mode = mode, .key_size = 4, .value_size = 4}, Target::kCpu);
    s.upload();
    Args args = (s.*make)();
    commit(args);
    EXPECT_TRUE(refused([&] { run(args); }, std::string(op) + ": " + message));
    s.download();
    for (const Array* array : s.arrays()) EXPECT_EQ(array->memory->first_change(), std::nullopt);
  }
}

constexpr Mode kPlain = Mode::kPlain;

TEST(Refusals, Conv) {
  using A = gdn::ConvArgs;
  expect_refusals<A>(
      "gdn.causal_conv", &Scene::conv_args, [](const A& a) { gdn::causal_conv(a); },
      {{kPlain, [](A& a) { a.x.rank = 1; }, "x: expected shape [T, C] or [B, S, C], got [4]"},
       {kPlain, [](A& a) { a.x.device.kind = Device::Kind::kWebGpu; }, "x: expected a CPU or CUDA"},
       {kPlain, [](A& a) { a.x.shape[0] = 1L << 31; }, "x: expected fewer than 2^31 rows"},
       {kPlain, [](A& a) { a.out.dtype = DType::kFloat16; }, "out: expected dtype bfloat16"},
       {kPlain, [](A& a) { a.out.strides[0] = 1; }, "out: expected strides under which no"},
       {kPlain, [](A& a) { a.out.data = a.x.data, ++a.out.strides[0]; },
        "out: expected x's strides"},
       {kPlain, [](A& a) { a.conv.weight.shape[1] = 9; },
        "conv.weight: expected shape [C, W] with"},
       {kPlain, [](A& a) { --a.conv.weight.shape[0]; }, "conv.weight: expected shape [32, 4], got"},
       {kPlain, [](A& a) { a.conv.bias = a.x; }, "conv.bias: expected shape [32], got [4, 32]"},
       {kPlain, [](A& a) { a.conv.activation = Activation{7}; },
        "conv.activation: expected one of"},
       {kPlain, [](A& a) { a.conv.state->shape[2] = 2; },
        "conv.state: expected shape [slots, C, L]"},
       {kPlain, [](A& a) { a.conv.state->strides[0] = 0; }, "conv.state: expected strides under"},
       {kPlain, [](A& a) { a.conv.state.reset(); }, "state_indices: expected none without a state"},
       {kPlain, [](A& a) { a.state_indices.reset(), a.conv.state->shape[0] = 1; },
        "conv.state: expected a slot for each of 2"},
       {kPlain, [](A& a) { a.offsets->shape[0] = 0; }, "offsets: expected shape [1], got [0]"},
       {kPlain, [](A& a) { a.conv.windows = a.x; }, "conv.windows: expected none without drafts"},
       {kPlain, [](A& a) { a.conv.checkpoint_pool = a.conv.state; },
        "conv.checkpoint_pool: expected none"},
       {Mode::kCheckpoints, [](A& a) { a.checkpoints->pool = a.x; },
        "checkpoints.pool: expected none"},
       {Mode::kTree, [](A& a) { a.out = a.x; }, "out: expected memory of its own, with drafts"},
       {Mode::kAccepted, [](A& a) { a.drafts->slots = a.offsets; }, "drafts.slots: expected none"},
       {Mode::kWindows,
        [](A& a) {
          a.drafts->parents = Tensor{.dtype = DType::kInt32, .rank = 2, .shape = {2, 0}};
        },
        "conv.windows: expected strides under which no"}});
}

TEST(Refusals, Norm) {
  using A = gdn::LayerArgs;
  expect_refusals<A>(
      "gdn.gated_rms_norm", &Scene::layer_args,
      [](const A& a) { gdn::gated_rms_norm(a.recurrence.out, *a.norm, a.recurrence.out); },
      {{kPlain, [](A& a) { a.recurrence.out.rank = 1; }, "x: expected shape [T, V],"},
       {kPlain, [](A& a) { a.norm->z = a.norm->z.transposed(); },
        "norm.z: expected a contiguous last"},
       {kPlain, [](A& a) { a.norm->z.dtype = DType::kFloat16; }, "norm.z: expected dtype bfloat16"},
       {kPlain, [](A& a) { a.norm->z = a.recurrence.out; }, "out: expected memory of its own"},
       {kPlain, [](A& a) { a.norm->weight.shape[0] = 3; },
        "norm.weight: expected shape [4], got [3]"},
       {kPlain, [](A& a) { a.norm->eps = -1; }, "norm.eps: expected a finite number, at least 0"}});
}

TEST(Refusals, Layer) {
  using A = gdn::LayerArgs;
  expect_refusals<A>(
      "gdn.layer", &Scene::layer_args, [](const A& a) { gdn::layer(a); },
      {{kPlain, [](A&) {}, "workspace: expected at least 512 bytes, got none"},
       {kPlain, [](A& a) { a.recurrence.qkv.reset(); }, "qkv: expected a tensor"},
       {kPlain, [](A& a) { a.recurrence.final_state = a.recurrence.state; },
        "final_state: expected none"},
       {kPlain, [](A& a) { a.recurrence.a_log.reset(); }, "a_log: expected a tensor"},
       {kPlain, [](A& a) { --a.conv.state->shape[0]; },
        "conv.state: expected shape [4, 32, 3], got"},
       {kPlain, [](A& a) { --a.norm->z.shape[0]; }, "norm.z: expected shape [4, 4, 4], got"},
       {kPlain, [](A& a) { a.decodes = 3; }, "decodes: expected 0 to 2, got 3"},
       {kPlain, [](A& a) { a.decodes = -1; }, "decodes: expected 0 to 2, got -1"},
       {kPlain,
        [](A& a) {
          a.decodes = 2, a.recurrence.offsets.reset(), a.recurrence.state_indices.reset();
        },
        "decodes: expected 0 or all 4"},
       {Mode::kTree, [](A& a) { a.decodes = 1; }, "decodes: expected 0 with drafts"},
       {Mode::kAccepted, [](A& a) { a.conv.state->shape[2] = 4; },
        "conv.state: expected at least 5 columns"}});
}

}  // namespace
}  // namespace dropforge::test::layer
