// Describes one call of gemm::multiply, and lists the pairs of operands that the tests go through.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>
#include <vector>

#include "gemm/multiply/coded.h"

namespace dropforge::test {

struct Shape {
  int m = 5;
  int n = 144;
  int k = 256;
  std::optional<int> batch;  ///< without it, tensors have no axis L
};

struct Spec {
  const char* name = "";

  DType a = DType::kBFloat16;
  std::optional<Coding> coded_a;  ///< takes the place of `a`
  Quantize quantize = Quantize::kNone;
  Coding b;
  std::optional<DType> packed_for;  ///< without it, the call takes the weights as they are

  Shape shape;
  DType out = DType::kFloat32;
  std::optional<DType> bias;
  bool bias_for_each_matrix = false;
  bool gated = false;
  bool two_matrices = false;  ///< B's odd rows come from a matrix of their own, which `pack` joins
  View a_view = View::kDense;
  View out_view = View::kDense;
  View bias_view = View::kDense;
  std::uint16_t junk = 0xFFFF;  ///< in every gap, and in the workspace
  std::uint64_t seed = 1;

  /// With N and K raised, where they must be, to the next sizes that the operands can have.
  [[nodiscard]] Spec with(Shape wanted) const;
  [[nodiscard]] bool has_fp8_activations() const;
  [[nodiscard]] bool uses_a_as_it_is() const { return !coded_a && quantize == Quantize::kNone; }
};

std::ostream& operator<<(std::ostream& stream, const Spec& spec);

/// Each kind of activations with each kind of weights that Hopper's kernel takes them with.
const std::vector<Spec>& tuned_pairs();
/// Those, and some that only the general kernel takes.
const std::vector<Spec>& all_pairs();
const Spec& pair_named(std::string_view name);

}  // namespace dropforge::test
