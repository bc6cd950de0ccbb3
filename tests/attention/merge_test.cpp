// Attention over the parts of the keys, merged, is attention over them all.
#include <cmath>
#include <deque>

#include "attention/scene.h"

namespace dropforge::test {
namespace {

class Merge : public TargetTest {
 protected:
  /// Each part is a call on a view of the batched keys. One with none leaves NaN as its `out`.
  static void expect_parts_add_up(const AttentionSpec& spec, const std::vector<int>& cuts,
                                  bool in_place = false) {
    AttentionScene scene(GetParam(), spec);
    const attention::Args& whole = scene.args();
    std::deque<Memory> memories;
    const auto allocate = [&](const Tensor& like) {
      Tensor t = like;
      std::int64_t size = 1;
      for (int axis = t.rank - 1; axis >= 0; --axis)
        size = (t.strides[axis] = size) * t.shape[axis];
      memories.emplace_back(t.device, size * dtype_size(t.dtype)).upload();
      t.data = memories.back().on_device();
      return t;
    };
    const auto call = [&] {
      std::vector<attention::Partial> partials;
      for (std::size_t i = 0; i + 1 < cuts.size(); ++i) {
        attention::Args part = whole;
        part.k_lengths.reset();
        part.sinks.reset();
        if (!in_place || i > 0) part.out = allocate(whole.out), part.lse = allocate(*whole.lse);
        for (Tensor* t : {&part.k, &part.v}) {
          t->data =
              static_cast<std::byte*>(t->data) + cuts[i] * t->strides[1] * dtype_size(t->dtype);
          t->shape[1] = cuts[i + 1] - cuts[i];
        }
        attention::attend(part, scene.workspace());
        partials.push_back({cuts[i] == cuts[i + 1] ? allocate(whole.out) : part.out, *part.lse});
      }
      attention::merge({partials, whole.out, whole.lse, whole.sinks, spec.lse_form});
    };
    EXPECT_TRUE(scene.run(call).is_close());
  }
};
DROPFORGE_ON_BOTH_DEVICES(Merge);

TEST_P(Merge, APrefixAndASuffixInEitherBase) {
  for (const bool base_2 : {false, true}) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
      expect_parts_add_up(
          {.requests = {{3, 3136}, {3, 3136}}, .dtype = dtype, .lse_form = {base_2}},
          {0, 3072, 3136}, base_2);
    }
  }
}

TEST_P(Merge, ManyPartsWithEmptyOnesAndASink) {
  std::vector<int> cuts{0};
  for (int i = 0; i < attention::kMaxPartials; ++i) cuts.push_back(cuts.back() + i % 3 * 5);
  for (const int width : {256, 37}) {
    for (const float empty : {-INFINITY, INFINITY}) {
      expect_parts_add_up({.requests = {{5, cuts.back()}},
                           .value_width = width,
                           .dtype = DType::kFloat16,
                           .sinks = true,
                           .lse_form = {false, empty}},
                          cuts);
    }
  }
}

TEST_P(Merge, EmptyPartsGiveZeros) {
  for (const float empty : {-INFINITY, INFINITY}) {
    expect_parts_add_up({.requests = {{2, 0}}, .lse_form = {false, empty}}, {0, 0, 0});
  }
}

}  // namespace
}  // namespace dropforge::test
