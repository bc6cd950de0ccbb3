// Sizes on both sides of every edge, each option, and tensors that lie in memory in every way.
#include "gemm/multiply/product.h"

namespace dropforge::test {
namespace {

constexpr View kViews[] = {View::kPadded, View::kMisaligned, View::kTransposed, View::kInterleaved};
constexpr DType kFloats[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

class Shapes : public MultiplyTest {
 protected:
  static void expect_every_pair(Shape shape, const std::function<void(Spec&)>& change = {}) {
    for (Spec spec : all_pairs()) {
      if (change) change(spec);
      expect_close(spec.with(shape));
    }
  }
};
DROPFORGE_ON_PRODUCT_TARGETS(Shapes);

TEST_P(Shapes, Tokens) {
  for (const int m : {1, 2, 7, 8, 9, 16, 17, 32, 33, 63, 64, 65, 128, 129, 256, 257}) {
    expect_every_pair({m, 40, 160});
  }
}

TEST_P(Shapes, Columns) {
  for (const int n : {1, 8, 63, 64, 65, 127, 128, 130, 257, 2112}) expect_every_pair({3, n, 160});
}

TEST_P(Shapes, Depths) {
  for (const int k : {1, 48, 64, 96, 128, 130, 192, 288, 1056, 2880})
    expect_every_pair({9, 130, k});
}

TEST_P(Shapes, NothingToWrite) {
  for (const Shape shape : {Shape{.m = 0}, Shape{.n = 0}, Shape{.batch = 0}}) {
    expect_every_pair(shape);
  }
}

TEST_P(Shapes, NothingToSum) {
  expect_every_pair({.k = 0});
  expect_every_pair({.k = 0, .batch = 2}, [](Spec& spec) { spec.bias = DType::kBFloat16; });
}

TEST_P(Shapes, Batches) {
  for (const Shape shape : {Shape{1, 130, 288, 1}, Shape{1, 130, 576, 5}, Shape{19, 70, 192, 3}}) {
    expect_every_pair(shape);
  }
}

// One axis of a CUDA grid would not hold it.
TEST_P(Shapes, ABatchOfMoreThan65535) {
  expect_close(pair_named("bf16 x plain mxfp4").with({1, 2, 32, 65537}));
}

TEST_P(Shapes, OutputTypes) {
  for (const DType out : kFloats) {
    for (const int n : {131, 136})
      expect_every_pair({11, n, 128}, [&](Spec& spec) { spec.out = out; });
  }
}

TEST_P(Shapes, Bias) {
  for (const DType bias : kFloats) {
    expect_every_pair({9, 130, 128, 2}, [&](Spec& spec) {
      spec.bias = bias;
      spec.bias_for_each_matrix = bias != DType::kBFloat16;
      spec.bias_view = bias == DType::kFloat16 ? View::kInterleaved : View::kMisaligned;
    });
  }
}

TEST_P(Shapes, Gated) {
  for (const Shape shape : {Shape{1, 2, 64}, Shape{5, 130, 1056}, Shape{70, 272, 128, 2}}) {
    expect_every_pair(shape, [&](Spec& spec) {
      spec.gated = true;
      spec.out = shape.batch ? DType::kBFloat16 : DType::kFloat32;
      if (shape.m > 1) spec.bias = DType::kFloat32;
    });
  }
}

TEST_P(Shapes, GatesFarFromZero) {
  Spec spec = pair_named("bf16 x mxfp4");
  spec.gated = true;
  Product product(GetParam(), spec.with({2, 512, 64}));
  for (int k = 0; k < 64; ++k) product.a(0, 1, k) *= 1e4F;
  EXPECT_TRUE(product.run().is_close());
}

TEST_P(Shapes, AGatedPairKeepsBothTensorScales) {
  Spec spec = pair_named("fp16 x nvfp4").with({5, 144, 192, 2});
  spec.b.tensor_scale = TensorScale::kForEachMatrix;
  spec.gated = spec.two_matrices = true;
  expect_close(spec);
  spec.b = pair_named("bf16 x nvfp4").b;
  spec.coded_a = spec.b;
  expect_close(spec);
}

TEST_P(Shapes, StridedActivations) {
  for (const View view : kViews) {
    expect_every_pair({10, 48, 288, 2}, [&](Spec& spec) {
      spec.a_view = view;
      if (spec.coded_a) spec.coded_a->codes = spec.coded_a->scales = view;
    });
  }
}

TEST_P(Shapes, StridedWeights) {
  for (const View view : kViews) {
    expect_every_pair({3, 130, 288, 2}, [&](Spec& spec) { spec.b.codes = spec.b.scales = view; });
  }
}

// Others have ignored the strides, and let the matrices of a batch overwrite each other.
TEST_P(Shapes, StridedOutputs) {
  for (const View view : kViews) {
    for (const bool gated : {false, true}) {
      expect_every_pair({10, 140, 64, 3}, [&](Spec& spec) {
        spec.out = DType::kBFloat16;
        spec.out_view = view;
        spec.gated = gated;
      });
    }
  }
}

TEST_P(Shapes, OneAForTheWholeBatch) {
  for (const char* name : {"bf16 x mxfp4", "to mxfp4 x aiter", "to fp8 per token x folded"}) {
    Product product(GetParam(), pair_named(name).with({3, 48, 128, 2}));
    for (int i = 0; i < 3 * 128; ++i)
      product.a(1, i / 128, i % 128) = product.a(0, i / 128, i % 128);
    std::get<Tensor>(product.args().a).strides[0] = 0;
    EXPECT_TRUE(product.run().is_close());
  }
}

View any_view(Random& random) {
  return random.one_in(2) ? View::kDense : kViews[random.bits() % 4];
}

void vary(Coding& coding, Random& random) {
  coding.codes = any_view(random);
  coding.scales = any_view(random);
  if (coding.format == Format::kNvfp4) {
    coding.layout = random.pick({Layout::kRowMajor, Layout::kSwizzledScales});
    coding.tensor_scale = static_cast<TensorScale>(random.between(0, 2));
    coding.divides = random.one_in(2);
  } else if (coding.format == Format::kFp8) {
    coding.byte_scales = random.one_in(3);
    if (random.one_in(4)) coding.block_rows = random.pick({1, 7, 32, 64, 128, 256});
    if (random.one_in(4)) coding.block_columns = random.pick({5, 32, 64, 128, 256, 4096});
  } else if (random.one_in(4)) {
    coding.layout = static_cast<Layout>(random.between(0, 2));
  }
}

Spec any_spec(std::uint64_t seed) {
  Random random(seed, 1);
  Spec spec = all_pairs()[random.bits() % all_pairs().size()];
  spec.seed = seed;
  vary(spec.b, random);
  if (spec.coded_a) vary(*spec.coded_a, random);
  if (spec.quantize != Quantize::kNone) spec.a = kFloats[random.bits() % 2];
  if (spec.uses_a_as_it_is() && random.one_in(8))
    spec.quantize = static_cast<Quantize>(random.between(1, 3));
  spec.out = kFloats[random.bits() % 3];
  if (random.one_in(2)) spec.bias = kFloats[random.bits() % 3];
  spec.bias_for_each_matrix = random.one_in(2);
  spec.gated = random.one_in(3);
  for (View* view : {&spec.a_view, &spec.out_view, &spec.bias_view}) *view = any_view(random);
  spec.junk = random.pick({0xFFFF, 0x7F7F, 0x7F80, 0x7C00});
  Shape shape{random.between(1, random.pick({8, 40, 140})), random.between(1, 300),
              random.between(1, random.pick({200, 1200}))};
  if (random.one_in(3)) shape.batch = random.between(1, 3);
  return spec.with(shape);
}

TEST_P(Shapes, AnyMixOfOptions) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) expect_close(any_spec(seed));
}

}  // namespace
}  // namespace dropforge::test
