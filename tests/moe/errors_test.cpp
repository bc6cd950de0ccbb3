// Each refusal says what is wrong, and comes before any write.
#include <cmath>
#include <string>

#include "moe/scene.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

struct Call {
  moe::RouteArgs args;
  moe::Alignment out;
};

class Refusals : public TargetTest {
 protected:
  static void expect_refused(const std::string& op, void (*run)(const Call&),
                             std::initializer_list<Mistake<Call>> mistakes) {
    for (const auto& [message, commit] : mistakes) {
      Scene scene(GetParam());
      Call call{{.logits = scene.add(DType::kBFloat16, {3, 8}),
                 .weights = scene.add(DType::kFloat32, {3, 2}),
                 .ids = scene.add(DType::kInt32, {3, 2}),
                 .bias = scene.add(DType::kFloat32, {8}),
                 .is_padding = scene.add(DType::kBool, {3})},
                scene.add_alignment(6, 8, 4)};
      call.out.expert_map = scene.add(DType::kInt32, {8});
      commit(call);
      EXPECT_TRUE(refused([&] { run(call); }, (op + ": ").append(message)));
      EXPECT_TRUE(scene.is_otherwise_untouched()) << message;
    }
  }
};
DROPFORGE_ON_BOTH_DEVICES(Refusals);

TEST_P(Refusals, Route) {
  const auto with_groups = [](int experts, int groups, int top_groups) {
    return [=](Call& c) {
      c.args.logits.shape[1] = experts;
      c.args.groups = groups;
      c.args.top_groups = top_groups;
    };
  };
  expect_refused(
      "moe.route", [](const Call& c) { moe::route(c.args, c.out); },
      {{"logits: expected dtype float32", [](Call& c) { c.args.logits.dtype = DType::kInt32; }},
       {"logits: expected 2 axes, got shape [3]", [](Call& c) { c.args.logits.rank = 1; }},
       {"logits: expected 1 to 1024 experts, got 1025", with_groups(1025, 1, 1)},
       {"logits: expected 1 to 1024 experts, got 0", with_groups(0, 1, 1)},
       {"groups: expected 1 to 32, got 0", with_groups(8, 0, 1)},
       {"groups: expected a divisor of the 8 experts, got 3", with_groups(8, 3, 1)},
       {"groups: expected a power of two, for as many as 1020", with_groups(1020, 17, 1)},
       {"top_groups: expected 1 to 2, got 3", with_groups(8, 2, 3)},
       {"top_k: expected 1 to 1, the experts of top_groups, got 2", with_groups(8, 8, 1)},
       {"ids: expected shape [3, 2], got [2, 2]", [](Call& c) { c.args.ids.shape[0] = 2; }},
       {"ids: expected dtype int32", [](Call& c) { c.args.ids.dtype = DType::kFloat32; }},
       {"weights: expected shape [3, 2]", [](Call& c) { c.args.weights.shape[1] = 1; }},
       {"weights: expected strides under", [](Call& c) { c.args.weights.strides[0] = 0; }},
       {"bias: expected shape [8], got [7]", [](Call& c) { c.args.bias->shape[0] = 7; }},
       {"bias: expected device", [](Call& c) { c.args.bias->device = Device::cuda(9); }},
       {"scale: expected a finite number", [](Call& c) { c.args.scale = INFINITY; }},
       {"shared_weight: expected a finite", [](Call& c) { c.args.shared_weight = NAN; }},
       {"shared_weight: expected a number, for shared_logits",
        [](Call& c) { c.args.shared_logits = c.args.bias; }},
       {"shared_logits: expected shape [3], got [8]",
        [](Call& c) {
          c.args.shared_weight = 1;
          c.args.shared_logits = c.args.bias;
        }},
       {"is_padding: expected shape [3]", [](Call& c) { c.args.is_padding->shape[0] = 2; }},
       {"experts: expected 8 to 1025, got 7", [](Call& c) { c.out.experts = 7; }},
       {"block_size: expected 1 to", [](Call& c) { c.out.block_size = 0; }}});
}

TEST_P(Refusals, Align) {
  expect_refused(
      "moe.align", [](const Call& c) { moe::align(c.args.ids, c.out); },
      {{"ids: expected dtype int32 or int64", [](Call& c) { c.args.ids.dtype = DType::kFloat32; }},
       {"ids: expected 0 to 1073741824 slots", [](Call& c) { c.args.ids.shape[0] = 1 << 29; }},
       {"experts: expected 1 to 1025, got 1026", [](Call& c) { c.out.experts = 1026; }},
       {"slots: expected 24 to", [](Call& c) { --c.out.slots.shape[0]; }},
       {"block_experts: expected 6 to", [](Call& c) { --c.out.block_experts.shape[0]; }},
       {"total: expected shape [1], got [0]", [](Call& c) { c.out.total.shape[0] = 0; }},
       {"kept: expected shape [6], got [1]", [](Call& c) { c.out.kept = c.out.total; }},
       {"expert_map: expected shape [8]", [](Call& c) { c.out.expert_map->shape[0] = 4; }}});
}

}  // namespace
}  // namespace dropforge::test
