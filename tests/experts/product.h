// One grouped product with its inputs, and the judgement of what it wrote.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "experts/layouts.h"

namespace dropforge::test {

struct GroupedSpec {
  Pair pair =
      grouped_pair("bf16 x mxfp4");  ///< with the shape's N and K, `out`, `bias` and the views
  Arrangement arrangement;
  std::optional<gemm::Gate> gate;
  bool input_weights = false;
  int expected_rows = 0;
  bool spoils = true;  ///< Rows of A that no expert has hold junk.

  /// With N and K raised, where they must be, to the next sizes that the operands can have.
  GroupedSpec& size(int n, int k);
};

std::ostream& operator<<(std::ostream& stream, const GroupedSpec& spec);

class GroupedProduct {
 public:
  GroupedProduct(Target target, const GroupedSpec& spec);

  gemm::GroupedArgs& args() { return args_; }
  Layouts& layouts() { return layouts_; }
  /// Aligned to 16 bytes and no more, which is all that a caller promises.
  [[nodiscard]] Workspace workspace() const;

  /// Poisons the output, calls, and reads everything back.
  GroupedProduct& run();
  GroupedProduct& run(const std::function<void()>& call);

  /// Whether each row that has an expert is close to the fp64 one, and nothing else was written.
  [[nodiscard]] testing::AssertionResult is_close() const;
  /// Whether nothing but rows of `out`, whichever, was written.
  [[nodiscard]] testing::AssertionResult wrote_only_rows() const;
  [[nodiscard]] testing::AssertionResult is_untouched() const;
  /// Of the rows that have an expert.
  [[nodiscard]] std::vector<Values> results() const;

 private:
  void spoil_unused_rows();

  Target target_;
  GroupedSpec spec_;
  Random random_;
  Shelf shelf_;
  Layouts layouts_;
  Operand a_, b_;
  std::optional<Floats> bias_, input_weights_;
  Array out_;
  std::shared_ptr<Memory> workspace_;
  gemm::GroupedArgs args_;
};

#define DROPFORGE_ON_EXPERT_TARGETS(suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                \
                           testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

}  // namespace dropforge::test
