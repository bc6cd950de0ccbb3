// A dense product in guarded memory, whose padding is NaN.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "dropforge/dense.h"
#include "gemm/dense/plan.h"
#include "support/array.h"

namespace dropforge::test {

enum class Lie : std::uint8_t {
  kRows,        ///< contiguous rows, aligned to 16 bytes
  kColumns,     ///< the same for columns
  kOdd,         ///< contiguous rows at odd addresses
  kOddColumns,  ///< the same for columns
  kSpaced,      ///< no contiguous axis
};

struct Spec {
  int m = 0;
  int n = 0;
  int k = 0;
  DType dtype = DType::kBFloat16;
  Lie a = Lie::kRows;
  Lie b = Lie::kRows;
  Lie out = Lie::kRows;
  DType out_dtype = DType::kBFloat16;
  bool bias = false;
  float alpha = 1;
  float beta = 0;
  std::optional<Activation> gate;
  int sms = 132;                ///< of the card that the plan is made for
  bool workspace = true;        ///< Without it, no operand is copied.
  std::optional<Lie> gate_lie;  ///< if not B's

  friend std::ostream& operator<<(std::ostream& stream, const Spec& spec);
};

/// Small products that reach every loop and every way out of every kernel.
std::vector<Spec> tour();

/// On a Hopper card, with no memory behind the operands.
dense::Staged staged_of(const Spec& spec, int max_sms = 0);
dense::Plan plan_of(const Spec& spec, int max_sms = 0);

class Product {
 public:
  enum class Values : std::uint8_t {
    kIntegers,  ///< whose sums are exact in any order
    kNormal,
  };

  Product(Target target, const Spec& spec, Values values = Values::kIntegers);

  [[nodiscard]] dense::Args args() const;
  /// From the same `out` each time, which is NaN unless there is a beta. Returns its bits.
  [[nodiscard]] std::vector<std::uint32_t> run(int max_sms = 0) const;

  /// For kIntegers, after `run`: exact results, unless the activation rounds, and no other write.
  [[nodiscard]] testing::AssertionResult is_right() const;
  [[nodiscard]] bool wrote_nothing() const;

 private:
  [[nodiscard]] float expected(int row, int column) const;

  Target target_;
  Spec spec_;
  Array a_, b_, gate_, bias_, out_;
  std::vector<float> a_values_, b_values_, gate_values_;
};

}  // namespace dropforge::test
