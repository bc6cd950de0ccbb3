// Checks a product's arguments, once for every backend.
#pragma once

#include <variant>

#include "core/check.h"
#include "gemm/params.h"

namespace dropforge::gemm {

constexpr const char* kMultiplyName = "gemm.multiply";

Call validate(const Args& args);

// Its parts, which the grouped product shares.

using Input = std::variant<Tensor, Quantized>;

/// The tensor that gives a call its device and its rank.
const Tensor& leader_of(const Input& a);
Call start_call(const Checker& check, const Input& a, Quantize quantize, Backend backend);
void add_weights(const Checker& check, const Packed& b, Call& call);
void add_weights(const Checker& check, const Quantized& b, Call& call);
void check_pairs(const Checker& check, int rows);
Dense check_bias(const Checker& check, const Tensor& bias, Extent b, bool batched);

}  // namespace dropforge::gemm
