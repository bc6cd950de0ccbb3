#include "bench/contest.h"

#include <algorithm>
#include <vector>

#include "bench/bank.h"
#include "bench/codec.h"
#include "bench/domain.h"
#include "bench/random.h"
#include "dataset/safetensors.h"

namespace dropforge::bench {
namespace {

using Integers = std::vector<std::int64_t>;

/// No sequence is empty, if there are tokens enough.
Integers draw_offsets(std::int64_t sequences, std::int64_t tokens, std::uint64_t seed) {
  const RandomStream random(seed, "cu_seqlens");
  const std::int64_t least = tokens >= sequences ? 1 : 0;
  const std::int64_t spare = tokens - least * sequences;
  Integers offsets(sequences + 1);
  for (std::int64_t n = 1; n <= sequences; ++n) {
    offsets[n] = n == sequences ? spare : random.bits(n) % (spare + 1);
  }
  std::ranges::sort(offsets);
  for (std::int64_t n = 0; n <= sequences; ++n) offsets[n] += least * n;
  return offsets;
}

Integers read_offsets(const dataset::TensorSpec& spec) {
  if (const auto* offsets = std::get_if<dataset::Offsets>(&spec.source)) return offsets->values;
  const auto* stored = std::get_if<dataset::Stored>(&spec.source);
  if (stored == nullptr) return {};
  const Codec& codec = *find_codec(spec.dtype);
  Integers offsets(spec.shape.front());
  std::vector<std::byte> bytes(offsets.size() * codec.bytes);
  dataset::read_tensor(*stored, spec, bytes);
  for (std::size_t n = 0; n < offsets.size(); ++n) offsets[n] = codec.load(bytes.data(), n);
  return offsets;
}

}  // namespace

void settle_contest_prefill(dataset::Workload& workload) {
  if (dataset::TensorSpec* keys = find_open_input(workload, "k")) {
    keys->source = dataset::Random{dataset::Random::Fill::kUnitRows};
  }
  const dataset::Shape& tokens = workload.tensor("q").shape;
  const dataset::TensorSpec& cuts = workload.tensor("cu_seqlens");
  if (tokens.empty() || cuts.shape.size() != 1 || cuts.shape.front() == 0) return;  // no valid call
  const std::int64_t sequences = cuts.shape.front() - 1;
  if (dataset::TensorSpec* open = find_open_input(workload, "cu_seqlens")) {
    open->source = dataset::Offsets{draw_offsets(sequences, tokens.front(), workload.seed)};
  }

  const Integers offsets = read_offsets(cuts);
  if (!workload.tensors.contains("state") || std::ranges::adjacent_find(offsets) == offsets.end()) {
    return;
  }
  Integers has_tokens(sequences);
  for (std::int64_t n = 0; n < sequences; ++n) has_tokens[n] = offsets[n] != offsets[n + 1] ? 1 : 0;
  workload.tensors["has_initial_state"] = {"bool", {sequences}, dataset::Offsets{has_tokens}};
}

void settle_contest_moe(dataset::Workload& workload) {
  if (dataset::TensorSpec* bias = find_open_input(workload, "routing_bias")) {
    bias->source = dataset::Random{dataset::Random::Fill::kUniform, -0.1, 0.1};
  }
  for (const char* name : {"gemm1_weights", "gemm2_weights"}) {
    if (dataset::TensorSpec* weights = find_open_input(workload, name)) repeat_if_large(*weights);
  }
}

void settle_contest_attention(dataset::Workload& workload) {
  const auto extent = [&](std::initializer_list<const char*> names, std::size_t axis) {
    for (const char* name : names) {
      const auto found = workload.tensors.find(name);
      if (found == workload.tensors.end() || axis >= found->second.shape.size()) continue;
      return found->second.shape[axis];
    }
    return std::int64_t{0};
  };
  for (const auto& [name, size] : {std::pair("qo_indptr", extent({"q", "q_nope"}, 0)),
                                   std::pair("kv_indptr", extent({"k", "kv_indices"}, 0))}) {
    dataset::TensorSpec* open = find_open_input(workload, name);
    if (open == nullptr || open->shape.size() != 1 || open->shape.front() == 0) continue;
    open->source = dataset::Offsets{draw_offsets(open->shape.front() - 1, size, workload.seed)};
  }
  if (dataset::TensorSpec* scale = find_open_input(workload, "sm_scale")) {
    scale->source = dataset::Random{dataset::Random::Fill::kUniform, 0.05, 0.125};
  }
  if (dataset::TensorSpec* pages = find_open_input(workload, "kv_indices")) {
    const std::int64_t count = extent({"k_cache", "ckv_cache"}, 0);
    pages->range = {0, count, /*distinct=*/extent({"kv_indices"}, 0) <= count};
  }
  for (const char* name : {"kv_last_page_len", "last_page_len"}) {
    if (dataset::TensorSpec* lengths = find_open_input(workload, name)) {
      lengths->range = {1, extent({"k_cache", "ckv_cache"}, 1) + 1};
    }
  }
}

}  // namespace dropforge::bench
