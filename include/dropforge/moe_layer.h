// A whole mixture of experts, on the CPU and CUDA:
//
//   out[t] = sum over j of weights[t, j] (down[e] gate(gate_up[e] x[t] + b1[e]) + b2[e])
//
// where e is the expert of ids[t, j]. A slot whose expert is not here adds nothing. Both products
// are rounded to x's dtype, or to bfloat16 if x is quantised. The sum is in fp32, in the order of
// j.
#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "dropforge/grouped.h"
#include "dropforge/moe.h"

namespace dropforge::moe {

/// The E experts that this device holds.
struct Experts {
  gemm::Bank gate_up;                  ///< [E, 2 I, H]
  gemm::Bank down;                     ///< [E, H, I]
  std::optional<Tensor> gate_up_bias;  ///< [E, 2 I]
  /// [E, H]. Where ranks share an expert by splitting I, only one of them may have it.
  std::optional<Tensor> down_bias;
  gemm::Gate gate;
  /// Of the input of each product, unless that is an x which is quantised already.
  gemm::Quantize quantize = gemm::Quantize::kNone;
};

/// What a router chose earlier.
struct Routing {
  Tensor weights;  ///< [T, top-k], any floating dtype
  Tensor ids;      ///< [T, top-k], int32 or int64
};

struct LayerArgs {
  std::variant<Tensor, gemm::Quantized> x;  ///< [T, H]
  Experts experts;
  Tensor out;  ///< [T, H], any floating dtype and strides. It may be x.
  std::variant<Routing, RouteArgs> routing;
  /// For expert parallelism, either a vector that gives each id its place among `experts`, or -1,
  std::optional<Tensor> expert_map;
  int first_expert = 0;  ///< or the id of the first of them.
  /// On all ranks together. It affects only speed, and 0 infers it from the other arguments.
  int all_experts = 0;
  bool weigh_inputs = false;  ///< The weights multiply x, as in Llama 4, and not the results.
  Backend backend = Backend::kAuto;
};

/// The experts alone, between DeepEP's dispatch and its combine.
struct MaskedArgs {
  std::variant<Tensor, gemm::Quantized> x;  ///< [E, M, H]
  Experts experts;
  Tensor out;             ///< [E, M, H]. Rows past an expert's count are not written.
  Tensor counts;          ///< [E], int32 or int64
  int expected_rows = 0;  ///< for an expert. It affects only speed, and 0 means M.
  Backend backend = Backend::kAuto;
};

/// It grows with T * top-k * (H + I).
std::size_t workspace_bytes(const LayerArgs& args);
std::size_t workspace_bytes(const MaskedArgs& args);

void layer(const LayerArgs& args, Workspace workspace, Stream stream = nullptr);
void masked_layer(const MaskedArgs& args, Workspace workspace, Stream stream = nullptr);

}  // namespace dropforge::moe
