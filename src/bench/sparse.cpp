#include "bench/sparse.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "bench/bank.h"
#include "bench/heads.h"
#include "bench/packed.h"
#include "bench/sparse_reference.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

using Shape = std::initializer_list<std::int64_t>;

/// The CPU has only plain loops.
constexpr Cost kSmall{.bytes = 4e6, .flop = 0.2e9};
/// Hopper's FP8 products are added in fewer bits than fp32 has.
constexpr double kFp8Bound = 5e-3;
constexpr double kFp32Bound = 1e-5;

Tensor typed(const Arguments& x, const std::string& name, Shape shape, DType dtype) {
  const Tensor t = x.shaped(name, shape);
  if (t.dtype == dtype) return t;
  throw ArgumentError(name + ": expected the dtype " + dtype_name(dtype) + ", got " +
                      dtype_name(t.dtype));
}

Tensor bf16(const Arguments& x, const std::string& name, Shape shape) {
  return typed(x, name, shape, DType::kBFloat16);
}

std::optional<Tensor> lengths_of(const Arguments& x, const std::string& name, std::int64_t rows) {
  return x.find(name) ? std::optional(typed(x, name, {rows}, DType::kInt32)) : std::nullopt;
}

Tensor packed(const Arguments& x, const std::string& name, std::int64_t width) {
  const Tensor t = typed(x, name, {-1, -1, 1, -1}, DType::kUInt8);
  const std::int64_t bytes = t.shape[3];
  if (t.shape[1] > 0 && width > 0 && Packing(bytes, t.shape[1]).width() == width &&
      t.strides[3] == 1 && t.strides[1] == bytes) {
    return t;
  }
  throw ArgumentError(name + ": expected pages without gaps, of a format with " +
                      std::to_string(width) + " columns");
}

/// Of [T, n] and [T], which all heads share.
void add_lists(const Tensor& indices, const std::optional<Tensor>& lengths,
               sparse::Selection& keys) {
  keys.indices = with_axis(indices, 1);
  if (lengths) keys.lengths = with_axis(*lengths, 1);
}

sparse::Selection our_keys(const Arguments& x, const std::string& prefix, const Tensor& q) {
  const std::int64_t tokens = q.shape[0], width = q.shape[2];
  sparse::Selection keys;
  if (x.has("k_cache")) {
    keys.k = bf16(x, "k_cache", {-1, -1, -1, width});
    const auto& shape = keys.k.shape;
    keys.v = bf16(x, "v_cache", {shape[0], shape[1], shape[2], width});
    if (shape[2] == 0 || q.shape[1] % shape[2] != 0) {
      throw ArgumentError("k_cache: expected a number of heads that divides q's");
    }
  } else if (const std::string name = prefix + "cache"; x.tensor(name).dtype == DType::kUInt8) {
    keys.k = packed(x, name, width);
  } else {
    keys.k = bf16(x, name, {-1, -1, 1, width});
  }
  add_lists(typed(x, prefix + "indices", {tokens, -1}, DType::kInt32),
            lengths_of(x, prefix + "lengths", tokens), keys);
  return keys;
}

/// Our definitions differ only in which inputs they have.
sparse::Args our_args(const Arguments& x) {
  const Tensor q = bf16(x, "q", {-1, -1, -1});
  const std::int64_t tokens = q.shape[0], heads = q.shape[1];
  const std::int64_t width = std::clamp<std::int64_t>(q.shape[2], 1, attention::kMaxValueWidth);
  sparse::Args args{.q = q,
                    .keys = our_keys(x, "", q),
                    .out = bf16(x, "out", {tokens, heads, width}),
                    .scale = x.scalar("scale")};
  if (q.shape[2] == 0) throw ArgumentError("q: expected heads that are not empty");
  if (x.has("extra_cache")) args.extra_keys = our_keys(x, "extra_", q);
  if (x.has("lse")) args.lse = typed(x, "lse", {tokens, heads}, DType::kFloat32);
  if (x.has("sinks") && x.find("sinks")) args.sinks = typed(x, "sinks", {heads}, DType::kFloat32);
  if (x.has("gate")) args.gate = {bf16(x, "gate", {tokens, heads, q.shape[2]}), /*sigmoid=*/true};
  return args;
}

sparse::Args flashinfer_args(const Arguments& x) {
  const Tensor q = bf16(x, "q_nope", {-1, -1, -1});
  const std::int64_t tokens = q.shape[0], heads = q.shape[1];
  sparse::Args args{.q = q,
                    .q_rotary = bf16(x, "q_pe", {tokens, heads, -1}),
                    .keys = {.k = with_axis(bf16(x, "ckv_cache", {-1, -1, q.shape[2]}), 2),
                             .k_rotary = with_axis(bf16(x, "kpe_cache", {-1, -1, -1}), 2)},
                    .out = bf16(x, "output", {tokens, heads, q.shape[2]}),
                    .lse = x.shaped("lse", {tokens, heads}),
                    .scale = x.scalar("sm_scale"),
                    .lse_form = {.base_2 = true}};
  add_lists(typed(x, "sparse_indices", {tokens, -1}, DType::kInt32), {}, args.keys);
  return args;
}

using ArgsOf = sparse::Args (*)(const Arguments&);

template <ArgsOf kArgsOf>
Call bind_attention(const Arguments& x, Backend /*backend*/) {
  return {0, [args = kArgsOf(x)](Workspace, Stream stream) { sparse::attend(args, stream); }};
}

/// A slot counts once, however many tokens choose it. As in dense decode, q and the result count
/// only beside a latent cache.
Cost attention_cost(const sparse::Args& args) {
  const double key_width = args.q.shape[2] + (args.q_rotary ? args.q_rotary->shape[2] : 0);
  Cost cost;
  for (const auto& keys : {std::optional(args.keys), args.extra_keys}) {
    if (!keys) continue;
    std::vector<bool> seen(keys->k.shape[0] * keys->k.shape[1]);
    const double bytes = bytes_of(keys->k) + bytes_of(keys->v) + bytes_of(keys->k_rotary);
    for (std::int64_t token = 0; token < args.q.shape[0]; ++token) {
      const std::vector<std::int64_t> slots = chosen_slots(*keys, token);
      for (const std::int64_t slot : slots) seen[slot] = true;
      cost.flop += 2.0 * slots.size() * args.q.shape[1] * (key_width + args.out.shape[2]);
    }
    if (!seen.empty()) cost.bytes += bytes / seen.size() * std::ranges::count(seen, true);
  }
  if (!args.keys.v) cost.bytes += bytes_of(args.q) + bytes_of(args.q_rotary) + bytes_of(args.out);
  return cost;
}

/// At least 128 values at a time.
std::vector<Group> rows_of(const Tensor& t) {
  const std::int64_t width = std::max<std::int64_t>(t.shape[t.rank - 1], 1);
  const auto count = static_cast<std::int64_t>(bytes_of(t)) / dtype_size(t.dtype);
  std::vector<Group> groups;
  for (const Span span : cut(count, (127 / width + 1) * width)) {
    groups.push_back({span.first, 1, span.size, 0});
  }
  return groups;
}

/// A packed cache cannot repeat, since a period would cut its pages anywhere.
void repeat_large_floats(dataset::Workload& workload) {
  for (auto& [name, spec] : workload.tensors) {
    if (spec.dtype == "bfloat16") repeat_if_large(spec);
  }
}

struct Scoring {
  sparse::Indexer indexer;
  sparse::Ranges ranges;
  Tensor out;

  [[nodiscard]] std::int64_t keys() const {
    return indexer.paging->table.shape[1] * indexer.k.shape[1];
  }
};

/// What a definition calls q, the cache, the lengths and the table. One with a `group` is QSA's,
/// and the others are DeepSeek's.
Scoring scoring_of(const Arguments& x, const std::array<const char*, 4>& names) {
  const bool pooled = x.has("group");
  const Tensor q = typed(x, names[0], {-1, -1, -1}, pooled ? DType::kBFloat16 : DType::kFloat8E4M3);
  const Tensor table = typed(x, names[3], {-1, -1}, DType::kInt32);
  if (q.shape[0] != 0 && (table.shape[0] == 0 || q.shape[0] % table.shape[0] != 0)) {
    throw ArgumentError(std::string(names[3]) + ": expected a number of rows that divides q's");
  }
  Scoring s{.indexer = {.q = q, .paging = {{table}}},
            .ranges = {.lengths = typed(x, names[2], {q.shape[0]}, DType::kInt32)}};
  if (pooled) {
    s.indexer.k = bf16(x, names[1], {-1, -1, 1, q.shape[2]});
    s.indexer.scale = static_cast<float>(x.scalar("scale"));
    s.ranges.group = x.count("group");
    if (s.ranges.group == 0) throw ArgumentError("group: expected at least 1");
  } else {
    s.indexer.k = packed(x, names[1], q.shape[2]);
    s.indexer.weights = typed(x, "weights", {q.shape[0], q.shape[1]}, DType::kFloat32);
  }
  return s;
}

Scoring our_scoring(const Arguments& x) {
  Scoring s = scoring_of(x, {"q", "cache", "lengths", "page_table"});
  s.out = typed(x, "scores", {s.indexer.q.shape[0], s.keys()}, DType::kFloat32);
  return s;
}

Scoring flashinfer_scoring(const Arguments& x) {
  Scoring s = scoring_of(x, {"q_index_fp8", "k_index_cache_fp8", "seq_lens", "block_table"});
  s.out = x.shaped("topk_indices", {s.indexer.q.shape[0], -1});
  return s;
}

/// Each key that any token sees, once, and the result.
Cost scoring_cost(const Scoring& s) {
  const Tensor &q = s.indexer.q, &cache = s.indexer.k;
  const std::int64_t page_size = cache.shape[1];
  std::vector<std::int64_t> rows_seen(cache.shape[0]);
  Cost cost{.bytes = bytes_of(s.out), .fp8 = q.dtype == DType::kFloat8E4M3};
  for (std::int64_t row = 0; row < q.shape[0]; ++row) {
    const std::int64_t length = keys_at(s.ranges, row, s.keys());
    for (std::int64_t key = 0; key < length; key += page_size) {
      const std::int64_t slot = slot_of(s.indexer, row, key);
      if (slot < 0) continue;
      const std::int64_t rows = std::min(page_size, length - key);
      rows_seen[slot / page_size] = std::max(rows_seen[slot / page_size], rows);
      cost.flop += 2.0 * rows * q.shape[1] * q.shape[2];
    }
  }
  for (const std::int64_t rows : rows_seen)
    cost.bytes += rows * cache.shape[3] * dtype_size(cache.dtype);
  return cost;
}

Call bind_scores(const Arguments& x, Backend /*backend*/) {
  return {0, [s = our_scoring(x)](Workspace, Stream stream) {
            sparse::score(s.indexer, s.ranges, {s.out}, stream);
          }};
}

Call bind_select(const Arguments& x, Backend /*backend*/) {
  const Scoring s = flashinfer_scoring(x);
  const sparse::Choice choice{.indices = s.out,
                              .paging = s.indexer.paging,
                              .page_size = static_cast<int>(s.indexer.k.shape[1])};
  return {sparse::workspace_bytes(s.indexer, s.ranges, choice),
          [=](Workspace workspace, Stream stream) {
            sparse::select(s.indexer, s.ranges, choice, workspace, stream);
          }};
}

struct Ranking {
  explicit Ranking(const Arguments& x)
      : scores(typed(x, "scores", {-1, -1}, DType::kFloat32)),
        lengths(lengths_of(x, "lengths", scores.shape[0])),
        indices(x.shaped("indices", {scores.shape[0], -1})) {}

  Tensor scores;
  std::optional<Tensor> lengths;
  Tensor indices;
};

Cost top_k_cost(const Arguments& x) {
  const Ranking r(x);
  Cost cost;
  for (std::int64_t row = 0; row < r.scores.shape[0]; ++row) {
    cost.bytes += sizeof(float) * length_at(r.lengths, row, r.scores.shape[1]);
  }
  return cost;
}

Call bind_top_k(const Arguments& x, Backend /*backend*/) {
  return {0, [r = Ranking(x)](Workspace, Stream stream) {
            sparse::top_k(r.scores, {.lengths = r.lengths}, {r.indices}, stream);
          }};
}

struct Appending {
  explicit Appending(const Arguments& x)
      : tokens(bf16(x, "x", {-1, -1})),
        slots(typed(x, "slots", {tokens.shape[0]}, DType::kInt64)),
        cache(packed(x, "cache", tokens.shape[1])) {
    if (x.shaped("new_cache", {cache.shape[0], cache.shape[1], 1, cache.shape[3]}).data !=
        cache.data) {
      throw ArgumentError("new_cache: expected it in place of cache");
    }
  }

  Tensor tokens, slots, cache;
};

Cost append_cost(const Arguments& x) {
  const Appending a(x);
  Cost cost;
  for (std::int64_t t = 0; t < a.tokens.shape[0]; ++t) {
    if (index_at(a.slots, t) >= 0) cost.bytes += 2 * a.tokens.shape[1] + a.cache.shape[3];
  }
  return cost;
}

Call bind_append(const Arguments& x, Backend /*backend*/) {
  return {0, [a = Appending(x)](Workspace, Stream stream) {
            sparse::append(a.tokens, a.slots, a.cache, stream);
          }};
}

/// Other solutions may use them on any card. These operators have no choice of backend.
bool tensor_cores(const Arguments& /*x*/, const Hardware* hardware, Backend /*backend*/) {
  return hardware == nullptr || hardware->compute_capability == 90;
}

bool no_products(const Arguments& /*x*/, const Hardware* /*hardware*/, Backend /*backend*/) {
  return false;
}

double fp8_scores_bound(const Hardware* hardware, Backend /*backend*/) {
  if (hardware == nullptr) return kTensorCoreBound;
  return hardware->compute_capability == 90 ? kFp8Bound : kFp32Bound;
}

constexpr Operator kAttention{
    .cost = [](const Arguments& x) { return attention_cost(our_args(x)); },
    .bind = bind_attention<our_args>,
    .tensor_cores = tensor_cores,
    .reference =
        [](const Arguments& x, std::uint64_t seed) {
          return sample_sparse_attention(
              our_args(x), [&](const Tensor& t) { return x.period_of(t); }, seed);
        },
    .settle = repeat_large_floats,
    .quick_limit = kSmall,
    .fp32_output = "lse"};

constexpr Operator kFlashInferAttention{
    .cost = [](const Arguments& x) { return attention_cost(flashinfer_args(x)); },
    .bind = bind_attention<flashinfer_args>,
    .tensor_cores = tensor_cores,
    .groups = [](const Arguments& x) -> Groups {
      return {{"output", rows_of(x.tensor("output"))}, {"lse", rows_of(x.tensor("lse"))}};
    },
    .settle = repeat_large_floats,
    .quick_limit = kSmall,
    .fp32_output = "lse"};

constexpr Operator scores(decltype(Operator::bound) bound) {
  return {.cost = [](const Arguments& x) { return scoring_cost(our_scoring(x)); },
          .bind = bind_scores,
          .tensor_cores = tensor_cores,
          .reference =
              [](const Arguments& x, std::uint64_t seed) {
                const Scoring s = our_scoring(x);
                return sample_scores(s.indexer, s.ranges, s.keys(), seed);
              },
          .bound = bound,
          .quick_limit = kSmall};
}

constexpr Operator kFp8Scores = scores(fp8_scores_bound);
constexpr Operator kPooledScores = scores(nullptr);

/// The rule of indexer.h judges it.
constexpr Operator kFlashInferIndexer{
    .cost = [](const Arguments& x) { return scoring_cost(flashinfer_scoring(x)); },
    .bind = bind_select,
    .tensor_cores = tensor_cores,
    .groups = [](const Arguments& x) -> Groups {
      return {{"topk_indices", rows_of(x.tensor("topk_indices"))}};
    },
    .quick_limit = kSmall};

constexpr Operator kTopK{.cost = top_k_cost,
                         .bind = bind_top_k,
                         .tensor_cores = no_products,
                         .reference =
                             [](const Arguments& x, std::uint64_t /*seed*/) {
                               const Ranking r(x);
                               return solve_top_k(r.scores, r.lengths, r.indices.shape[1]);
                             },
                         .quick_limit = kSmall};

constexpr Operator kAppend{.cost = append_cost,
                           .bind = bind_append,
                           .tensor_cores = no_products,
                           .reference =
                               [](const Arguments& x, std::uint64_t /*seed*/) {
                                 const Appending a(x);
                                 return solve_append(a.tokens, a.slots, a.cache);
                               },
                           .quick_limit = kSmall};

}  // namespace

const Operator* find_sparse(std::string_view definition) {
  for (const char* name :
       {"sparse_mla", "sparse_mla_fp8", "mixed_mla_fp8", "mixed_mla_fp4", "qsa_attention"}) {
    if (definition == name) return &kAttention;
  }
  if (definition == "indexer_scores_fp8") return &kFp8Scores;
  if (definition == "indexer_scores_pooled") return &kPooledScores;
  if (definition == "exact_top_k") return &kTopK;
  if (definition == "packed_append") return &kAppend;
  if (definition.starts_with("dsa_sparse_attention_h")) return &kFlashInferAttention;
  return definition.starts_with("dsa_topk_indexer_fp8_h") ? &kFlashInferIndexer : nullptr;
}

}  // namespace dropforge::bench
