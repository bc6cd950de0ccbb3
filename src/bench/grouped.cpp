#include "bench/grouped.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "bench/bank.h"
#include "bench/grouped_reference.h"
#include "dropforge/error.h"
#include "dropforge/moe.h"

namespace dropforge::bench {
namespace {

using gemm::Quantize;
using gemm::Quantized;

gemm::Groups groups_of(const Arguments& x) {
  if (x.has("offsets")) return gemm::Offsets{x.tensor("offsets")};
  if (x.has("counts")) return gemm::Masked{x.tensor("counts")};
  if (x.has("row_experts")) return gemm::Contiguous{x.tensor("row_experts"), x.count("alignment")};
  require_constant(x, "ids");
  const Tensor ids = x.tensor("ids");
  if (ids.rank != 2) throw ArgumentError("ids: expected 2 axes");
  return gemm::Choices{ids};
}

/// The definitions differ only in which inputs they have. Weights and ids are as they came.
gemm::GroupedArgs args_of(const Arguments& x, const Bank& bank) {
  gemm::GroupedArgs args{.b = bank.as_stored(), .out = x.tensor("out"), .groups = groups_of(x)};
  if (x.has("a")) {
    args.a = x.tensor("a");
  } else {
    Quantized a = operand(x, "a");
    if (x.has("a_block")) a.block_columns = x.count("a_block");
    args.a = a;
  }
  if (x.has("bias")) args.bias = x.find("bias");
  if (x.has("expected_rows")) args.expected_rows = x.count("expected_rows");
  if (x.has("per_token")) {
    args.quantize = x.scalar("per_token") != 0 ? Quantize::kFp8PerToken : Quantize::kFp8Per128;
  }
  return args;
}

bool has_fp8_activations(const gemm::GroupedArgs& args) {
  const auto* a = std::get_if<Quantized>(&args.a);
  return a != nullptr ? a->format == gemm::Format::kFp8 : args.quantize != Quantize::kNone;
}

/// Where the ids are to be sorted, in vectors that `take` gives.
moe::Alignment room_to_sort(const Tensor& ids, std::int64_t count, const auto& take) {
  const auto experts = static_cast<int>(std::clamp<std::int64_t>(count, 1, gemm::kMaxGroups));
  const std::int64_t slots = ids.shape[0] * ids.shape[1];
  const int block_size =
      gemm::suitable_block_size(static_cast<int>((slots + experts - 1) / experts));
  const std::int64_t capacity = moe::aligned_capacity(slots, experts, block_size);
  return {experts, block_size, take(capacity), take(capacity / block_size), take(1)};
}

gemm::Gathered gathered(const Tensor& ids, const moe::Alignment& sorted) {
  return {sorted.slots, sorted.block_experts, sorted.total, sorted.block_size,
          static_cast<int>(ids.shape[1])};
}

/// Constant ids are sorted here, as an engine has them sorted before either product.
Call load(const Arguments& x, Backend backend, Processor& processor) {
  const Bank bank(x, "b");
  gemm::GroupedArgs args = args_of(x, bank);
  Allocations memory(processor);
  args.b = bank.load(has_fp8_activations(args) ? DType::kFloat8E4M3 : DType::kBFloat16, memory);
  args.backend = backend;
  if (x.has("ids")) {
    const Tensor ids = x.tensor("ids");
    const moe::Alignment sorted = room_to_sort(
        ids, bank.experts(), [&](std::int64_t size) { return memory.take(DType::kInt32, {size}); });
    moe::align(ids, sorted, processor.stream());
    args.groups = gathered(ids, sorted);
  }
  return {gemm::workspace_bytes(args), [args, memory](Workspace workspace, Stream stream) {
            gemm::multiply(args, workspace, stream);
          }};
}

void validate(gemm::GroupedArgs args, const Bank& bank) {
  if (const auto* choices = std::get_if<gemm::Choices>(&args.groups)) {
    const Tensor ids = choices->ids;
    const auto unread = [&](std::int64_t size) {
      return Tensor::contiguous(ids.data, ids.dtype, {size});
    };
    args.groups = gathered(ids, room_to_sort(ids, bank.experts(), unread));
  }
  gemm::workspace_bytes(args);
}

/// Only the experts that have rows count, and only those rows.
Cost cost(const Arguments& x) {
  const Bank bank(x, "b");
  const gemm::GroupedArgs args = args_of(x, bank);
  validate(args, bank);
  double rows = 0;
  double experts = 0;
  for (const std::vector<Place>& own : rows_by_expert(args, bank.experts())) {
    rows += own.size();
    experts += own.empty() ? 0 : 1;
  }
  const auto* a = std::get_if<Quantized>(&args.a);
  const double activations =
      a != nullptr ? bytes_of(a->codes) + bytes_of(a->scales) : bytes_of(std::get<Tensor>(args.a));
  const Tensor& out = args.out;
  const double all_rows = out.shape[0] * (out.rank == 3 ? out.shape[1] : 1);
  return {.bytes = experts * (bank.bytes_of_expert() + bytes_of(args.bias) / bank.experts()) +
                   rows / std::max(all_rows, 1.0) * (activations + bytes_of(out)),
          .flop = 2 * rows * bank.rows() * bank.columns(),
          .fp8 = has_fp8_activations(args)};
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const Bank bank(x, "b");
  return sample_grouped(args_of(x, bank), bank, seed);
}

constexpr Operator grouped(decltype(Operator::bound) bound) {
  return {.cost = cost,
          .reference = reference,
          .settle = settle_banks,
          .load = load,
          .bound = bound,
          .quick_limit = kQuickProduct};
}

}  // namespace

const Operator* find_grouped(std::string_view definition) {
  static const std::map<std::string_view, Operator> operators{
      {"grouped_mxfp4", grouped(exact_bound)},
      {"grouped_mxfp4_fp8", grouped(fp8_bound)},
      {"grouped_mxfp4_fp8_contiguous", grouped(fp8_bound)},
      {"grouped_nvfp4_offsets", grouped(exact_bound)},
      {"grouped_nvfp4_nvfp4_offsets", grouped(exact_bound)},
      {"grouped_fp8_block_masked", grouped(fp8_bound)},
      {"grouped_bf16_offsets", grouped(exact_bound)}};
  const auto found = operators.find(definition);
  return found == operators.end() ? nullptr : &found->second;
}

}  // namespace dropforge::bench
