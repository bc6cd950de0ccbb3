// Each refusal says what is wrong, and comes before any write.
#include <cmath>
#include <string>

#include "dense/product.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

using dense::Args;
using dense::MlpArgs;

class Refusals : public TargetTest {};
DROPFORGE_ON_BOTH_DEVICES(Refusals);

TEST_P(Refusals, Multiply) {
  const Product product(GetParam(), {.m = 3, .n = 4, .k = 5, .bias = true});
  const auto gated = [](Args& c) -> dense::Gate& { return c.gate.emplace(dense::Gate{c.b}); };
  const Mistake<Args> mistakes[] = {
      {"a: expected dtype float32, float16, bf", [](Args& c) { c.a.dtype = DType::kUInt8; }},
      {"a: expected 2 axes, got shape [3]", [](Args& c) { c.a.rank = 1; }},
      {"a: expected sizes of at most 2^30", [](Args& c) { c.a.shape[0] = (1 << 30) + 1; }},
      {"b: expected dtype bfloat16, got float16", [](Args& c) { c.b.dtype = DType::kFloat16; }},
      {"b: expected shape [4, 5], got [4, 6]", [](Args& c) { c.b.shape[1] = 6; }},
      {"b: expected device", [](Args& c) { c.b.device = Device::cuda(9); }},
      {"out: expected dtype float32", [](Args& c) { c.out.dtype = DType::kFloat8E4M3; }},
      {"out: expected shape [3, 4], got [2, 4]", [](Args& c) { c.out.shape[0] = 2; }},
      {"out: expected strides under which", [](Args& c) { c.out.strides[0] = 1; }},
      {"out: expected 0 to 1099511627776 results",
       [](Args& c) { c.a.shape[0] = c.b.shape[0] = c.out.shape[0] = c.out.shape[1] = 1 << 21; }},
      {"out: expected memory of its own", [](Args& c) { c.out.data = c.a.data; }},
      {"out: expected memory of its own", [](Args& c) { c.out.data = c.b.data; }},
      {"bias: expected shape [4], got [3]", [](Args& c) { c.bias->shape[0] = 3; }},
      {"alpha: expected a finite number", [](Args& c) { c.alpha = NAN; }},
      {"beta: expected a finite number", [](Args& c) { c.beta = INFINITY; }},
      {"max_sms: expected 0 to", [](Args& c) { c.max_sms = -1; }},
      {"gate: expected shape [4, 5], got [3, 5]", [&](Args& c) { gated(c).weights = c.a; }},
      {"activation: expected one of its enumerators, got 9",
       [&](Args& c) { gated(c).activation = Activation{9}; }},
      {"bias: expected none, as there is a gate", [&](Args& c) { gated(c); }},
      {"beta: expected 0, as there is a gate", [&](Args& c) { gated(c), c.bias = {}, c.beta = 1; }},
  };
  for (const Mistake<Args>& mistake : mistakes) {
    Args args = product.args();
    mistake.commit(args);
    EXPECT_TRUE(refused([&] { dense::multiply(args); }, "dense.multiply: " + mistake.message));
  }
  EXPECT_TRUE(product.wrote_nothing());
}

TEST_P(Refusals, Mlp) {
  const Product product(GetParam(), {.m = 3, .n = 4, .k = 4});
  const Args parts = product.args();
  const MlpArgs right{parts.a, parts.b, parts.b, parts.b, parts.out};
  const Mistake<MlpArgs> mistakes[] = {
      {"x: expected dtype float32", [](MlpArgs& c) { c.x.dtype = DType::kFloat8E4M3; }},
      {"gate: expected shape [4, 4], got [3, 4]", [](MlpArgs& c) { c.gate.shape[0] = 3; }},
      {"up: expected shape [4, 4], got [4, 3]", [](MlpArgs& c) { c.up.shape[1] = 3; }},
      {"down: expected shape [4, 4], got [4, 3]", [](MlpArgs& c) { c.down.shape[1] = 3; }},
      {"out: expected shape [3, 2], got [3, 4]", [](MlpArgs& c) { c.down.shape[0] = 2; }},
      {"workspace: expected at least 176 bytes, got none", [](MlpArgs& /*c*/) {}},
  };
  for (const Mistake<MlpArgs>& mistake : mistakes) {
    MlpArgs args = right;
    mistake.commit(args);
    EXPECT_TRUE(refused([&] { dense::mlp(args, {}); }, "dense.mlp: " + mistake.message));
  }
  EXPECT_TRUE(product.wrote_nothing());
}

}  // namespace
}  // namespace dropforge::test
