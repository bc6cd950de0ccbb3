// Exports of the grouped product and of the list of products. operands.h describes an operand.
#include "dropforge/grouped.h"

#include <optional>
#include <string>
#include <vector>

#include "dropforge/error.h"
#include "ffi/call.h"
#include "ffi/operands.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

/// A layout is its name, three tensors and three integers, with None for those that it lacks.
gemm::Groups read_groups(Call& call) {
  const auto layout = call.choice<int>(
      "groups", {"contiguous", "prefix_sums", "masked", "offsets", "gathered", "choices"});
  const auto then_skip = [&](auto value, int count) {
    call.skip_nones(count);
    return value;
  };
  const auto only_tensor = [&](const char* name) { return then_skip(call.tensor(name), 2); };
  const auto only_integer = [&](const char* name) { return then_skip(call.int32(name), 2); };
  // A braced list is evaluated from left to right.
  switch (layout) {
    case 0: return gemm::Contiguous{only_tensor("row_experts"), only_integer("alignment")};
    case 1: return gemm::PrefixSums{only_tensor("ends"), only_integer("alignment")};
    case 2: return then_skip(gemm::Masked{only_tensor("counts")}, 3);
    case 3: return then_skip(gemm::Offsets{only_tensor("offsets")}, 3);
    case 4:
      return gemm::Gathered{call.tensor("slots"), call.tensor("block_experts"),
                            call.tensor("total"), call.int32("block_size"),
                            call.int32("top_k"),  call.int32("first_expert")};
    default:
      return gemm::Choices{call.tensor("ids"), then_skip(call.optional_tensor("expert_map"), 1),
                           only_integer("first_expert")};
  }
}

Any grouped_multiply(PackedArgs packed) {
  Call call("grouped.multiply", packed);
  gemm::GroupedArgs args{.a = read_input(call, "a"),
                         .b = read_bank(call, "b"),
                         .out = call.tensor("out"),
                         .groups = read_groups(call),
                         .bias = call.optional_tensor("bias"),
                         .gate = call.optional("gate", 4, read_gate),
                         .input_weights = call.optional_tensor("input_weights"),
                         .expected_rows = call.int32("expected_rows")};
  read_product_options(call, args);
  const Scratch scratch(gemm::workspace_bytes(args), args.out.device);
  gemm::multiply(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

/// Takes the arguments of any number of products, one after another.
Any grouped_multiply_list(PackedArgs packed) {
  Call call("gemm.multiply", packed);
  std::vector<gemm::Args> list;
  while (!call.at_end()) {
    try {
      gemm::Args args{.a = read_input(call, "a"),
                      .b = read_weights(call, "b"),
                      .out = call.tensor("out"),
                      .bias = call.optional_tensor("bias"),
                      .gated = call.flag("gated")};
      read_product_options(call, args);
      list.push_back(args);
    } catch (const ArgumentError& error) {
      throw ArgumentError(error.what() + (" (in product " + std::to_string(list.size()) + ")"));
    }
  }
  if (list.empty()) return nullptr;
  const Device device = list[0].out.device;
  const Scratch scratch(gemm::workspace_bytes(list), device);
  gemm::multiply(list, scratch.workspace(), current_stream(device));
  return nullptr;
}

Any grouped_suitable_block_size(PackedArgs packed) {
  Call call("grouped.suitable_block_size", packed);
  return gemm::suitable_block_size(call.int32("expected_rows"));
}

}  // namespace

DROPFORGE_FFI_EXPORT(grouped_multiply)
DROPFORGE_FFI_EXPORT(grouped_multiply_list)
DROPFORGE_FFI_EXPORT(grouped_suitable_block_size)

}  // namespace dropforge::ffi
