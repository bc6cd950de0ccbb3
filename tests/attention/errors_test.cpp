// Each refusal says what is wrong, and comes before any write.
#include <cmath>
#include <string>

#include "attention/scene.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

using attention::Args;

class Refusals : public TargetTest {
 protected:
  static void expect_refused(Cache cache, std::initializer_list<Mistake<Args>> mistakes) {
    AttentionScene scene(GetParam(), {.requests = {{3, 70}, {1, 5}}, .cache = cache});
    for (const auto& [message, commit] : mistakes) {
      Args args = scene.args();
      commit(args);
      EXPECT_TRUE(refused([&] { attention::attend(args, scene.workspace()); },
                          "attention.attend: " + message));
    }
    EXPECT_TRUE(scene.is_untouched());
  }
};
DROPFORGE_ON_BOTH_DEVICES(Refusals);

TEST_P(Refusals, OfOperands) {
  expect_refused(
      Cache::kBatched,
      {{"q: expected 1 to 576 as the head size, got 640",
        [](Args& x) { x.q.shape[3] = x.k.shape[3] = 640; }},
       {"v: expected 1 to 512 as the head size, got 520", [](Args& x) { x.v.shape[3] = 520; }},
       {"q: expected 3 axes, got shape [2, 3, 4, 128]", [](Args& x) { x.q_offsets = x.q_lengths; }},
       {"k: expected shape [2, 72, 2, 128], got [2, 72, 2, 64]",
        [](Args& x) { x.k.shape[3] = 64; }},
       {"k: expected shape [2, 72, 2, 128], got [1, 72, 2, 128]",
        [](Args& x) { x.k.shape[0] = x.v.shape[0] = 1; }},
       {"k: expected dtype bfloat16, got float16", [](Args& x) { x.k.dtype = DType::kFloat16; }},
       {"k: expected a number of heads that divides q's 4, got 3",
        [](Args& x) { x.k.shape[2] = x.v.shape[2] = 3; }},
       {"q: expected dtype float32, float16 or bfloat16",
        [](Args& x) { x.q.dtype = DType::kFloat8E4M3; }},
       {"out: expected strides under which", [](Args& x) { x.out.strides[2] = 1; }},
       {"lse: expected shape [2, 3, 4], got [2, 4, 3]",
        [](Args& x) { x.lse = x.lse->transposed(); }},
       {"sinks: expected shape [4]", [](Args& x) { x.sinks = x.lse; }},
       {"k_scales: expected shape [2, 2]", [](Args& x) { x.k_scales = x.lse; }}});
}

TEST_P(Refusals, OfOptions) {
  expect_refused(Cache::kBatched,
                 {{"scale: expected a positive number", [](Args& x) { x.scale = 0; }},
                  {"softcap: expected a finite number", [](Args& x) { x.softcap = NAN; }},
                  {"window.left: expected a count of keys, or -1, got -2",
                   [](Args& x) { x.window.left = -2; }},
                  {"new_keys: expected 0 to 0, as there are no k_lengths",
                   [](Args& x) { x.k_lengths.reset(), x.new_keys = 1; }},
                  {"max_sms: expected 0 to", [](Args& x) { x.max_sms = -1; }}});
}

TEST_P(Refusals, OfTables) {
  const auto table = [](Args& x) -> Tensor& {
    return std::get<attention::PageTable>(x.keys).pages;
  };
  expect_refused(
      Cache::kPageTable,
      {{"keys.pages: expected shape [2, 5], got [1, 5]", [&](Args& x) { table(x).shape[0] = 1; }},
       {"keys.pages: expected 2 axes, got shape [2]", [&](Args& x) { table(x).rank = 1; }},
       {"keys.pages: expected dtype int32 or int64",
        [&](Args& x) { table(x).dtype = DType::kFloat32; }},
       {"k_lengths: expected shape [2], got [1]", [](Args& x) { x.k_lengths->shape[0] = 1; }},
       {"k: expected 1 to 536870912 rows in a page, got 0",
        [](Args& x) { x.k.shape[1] = x.v.shape[1] = 0; }}});
  const auto lists = [](Args & x) -> auto& { return std::get<attention::PageLists>(x.keys); };
  expect_refused(Cache::kPageLists,
                 {{"keys.offsets: expected shape [3], got [2]",
                   [&](Args& x) { lists(x).offsets.shape[0] = 2; }},
                  {"keys.last_page_lengths: expected shape [2], got [3]",
                   [&](Args& x) { lists(x).last_page_lengths = lists(x).offsets; }}});
}

}  // namespace
}  // namespace dropforge::test
