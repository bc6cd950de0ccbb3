// One call of gemm::multiply with its inputs, and the judgement of what it wrote.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "gemm/multiply/spec.h"

namespace dropforge::test {

/// Starts with random operands whose product is about 1 in size. A test may change them until it
/// first uses the device.
class Product {
 public:
  Product(Target target, const Spec& spec);

  float& a(int l, int row, int column);  ///< rounded to A's dtype when it is laid out
  Coded& coded_a() { return *coded_a_; }
  Coded& b() { return b_; }

  /// The first use lays the operands out, packs the weights and uploads it all.
  gemm::Args& args();
  Workspace workspace();
  /// Poisons the output, calls, and reads everything back.
  Product& run();
  Product& run(const std::function<void()>& call);

  /// Whether the output is within the path's bound of the fp64 product, in every group of 128
  /// values, and nothing else was written. Of a large product only some columns are computed, and
  /// the rest must be finite.
  [[nodiscard]] testing::AssertionResult is_close() const;
  /// The same, but each value must be the fp64 one, rounded.
  [[nodiscard]] testing::AssertionResult is_exact() const;
  /// Whether every byte is as it was uploaded.
  [[nodiscard]] testing::AssertionResult is_untouched();

  [[nodiscard]] float result(int l, int row, int column) const;
  [[nodiscard]] std::vector<std::uint32_t> result_bits() const;
  [[nodiscard]] const Array& a_array() const { return a_array_; }

 private:
  struct Expected {
    int l, row, column;
    double value;
    double typical;  ///< the size of such a sum when nothing cancels by chance
  };

  [[nodiscard]] int batch() const { return spec_.shape.batch.value_or(1); }
  void lay_out_a();
  void lay_out_b();
  void lay_out_bias();
  [[nodiscard]] std::vector<double> decode_a(int l, int row) const;
  [[nodiscard]] std::vector<int> judged_columns() const;
  [[nodiscard]] std::vector<Expected> expected() const;
  [[nodiscard]] double bound() const;
  [[nodiscard]] testing::AssertionResult wrote_only_the_output() const;
  [[nodiscard]] testing::AssertionResult mismatch(const Expected& wanted) const;

  Target target_;
  Spec spec_;
  Random random_;
  Coded b_;
  std::optional<Coded> up_, coded_a_;
  std::vector<float> a_;

  Shelf shelf_;
  Array a_array_, bias_, out_;
  std::shared_ptr<Memory> workspace_;
  std::optional<gemm::Args> args_;
};

class MultiplyTest : public TargetTest {
 protected:
  static void expect_close(const Spec& spec) {
    EXPECT_TRUE(Product(GetParam(), spec).run().is_close());
  }
};

/// Runs the TEST_Ps of `suite` on the devices that have this operator.
#define DROPFORGE_ON_PRODUCT_TARGETS(suite)                                                        \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                \
                           testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

}  // namespace dropforge::test
