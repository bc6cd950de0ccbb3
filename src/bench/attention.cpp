#include "bench/attention.h"

#include <algorithm>
#include <string>

#include "bench/attention_reference.h"
#include "bench/bank.h"
#include "bench/contest.h"
#include "bench/heads.h"
#include "bench/requests.h"
#include "core/dtype.h"
#include "dropforge/attention.h"

namespace dropforge::bench {
namespace {

using attention::Args;

constexpr attention::Window kCausal{.right = 0};

/// Our definitions differ only in which inputs they have.
Args our_args(const Arguments& x) {
  Args args{.q = x.tensor("q"), .out = x.tensor("out"), .scale = x.scalar("scale")};
  if (x.has("cache")) {
    args.k = args.v = x.tensor("cache");
    args.v.shape[3] = std::min(args.out.shape[3], args.k.shape[3]);
  } else {
    args.k = x.tensor(x.has("k") ? "k" : "k_cache");
    args.v = x.tensor(x.has("v") ? "v" : "v_cache");
  }
  if (x.has("page_table")) {
    args.keys = attention::PageTable{x.tensor("page_table")};
    args.k_lengths = x.tensor("k_lengths");
  }
  if (x.has("q_offsets")) args.q_offsets = x.tensor("q_offsets");
  if (x.has("lse")) args.lse = x.tensor("lse");
  if (x.has("sinks")) args.sinks = x.find("sinks");
  if (x.has("softcap")) args.softcap = x.scalar("softcap");
  if (!x.has("causal") || x.scalar("causal") != 0) args.window = kCausal;
  if (x.has("window")) args.window.left = x.count("window") - 1;
  if (x.has("k_scale")) {
    args.k_scales = with_axis(x.tensor("k_scale"), 0, args.q.shape[0]);
    args.v_scales = with_axis(x.tensor("v_scale"), 0, args.q.shape[0]);
  }
  return args;
}

attention::PageLists page_lists(const Arguments& x) {
  attention::PageLists lists{x.tensor("kv_indptr"), x.tensor("kv_indices")};
  for (const char* name : {"kv_last_page_len", "last_page_len"}) {
    if (!x.has(name)) continue;
    Tensor& lengths = lists.last_page_lengths.emplace(x.tensor(name));
    // One published definition gives it an element to spare.
    lengths.shape[0] = std::min(lengths.shape[0], lists.offsets.shape[0] - 1);
  }
  return lists;
}

/// So do FlashInfer's. Those for decode have no axis of tokens, and MLA's cache has none of heads.
Args flashinfer_args(const Arguments& x) {
  const bool decode = !x.has("qo_indptr");
  const auto by_token = [&](const char* name) {
    return decode ? with_axis(x.tensor(name), 1) : x.tensor(name);
  };
  Args args{.q = by_token(x.has("q") ? "q" : "q_nope"),
            .out = by_token("output"),
            .lse = by_token("lse"),
            .window = kCausal,
            .lse_form = {.base_2 = true}};
  if (!decode) args.q_offsets = x.tensor("qo_indptr");
  if (x.has("ckv_cache")) {
    args.k = args.v = with_axis(x.tensor("ckv_cache"), 2);
    args.rotary = {by_token("q_pe"), with_axis(x.tensor("kpe_cache"), 2)};
  } else {
    args.k = x.tensor(x.has("k") ? "k" : "k_cache");
    args.v = x.tensor(x.has("v") ? "v" : "v_cache");
  }
  args.keys =
      x.has("k") ? attention::Keys(attention::Ragged{x.tensor("kv_indptr")}) : page_lists(x);
  // The schema of 2025 has the scale in a tensor, where only a factor of the keys can be read.
  const std::optional<Tensor> scale = x.find("sm_scale");
  args.scale = scale ? 1 : x.scalar("sm_scale");
  if (scale) {
    args.k_scales = with_axis(with_axis(*scale, 0, args.k.shape[x.has("k") ? 1 : 2]), 0,
                              x.tensor("kv_indptr").shape[0] - 1);
  }
  return args;
}

using ArgsOf = Args (*)(const Arguments&);

template <ArgsOf kArgsOf>
Call bind(const Arguments& x, Backend backend) {
  Args args = kArgsOf(x);
  args.backend = backend;
  return {attention::workspace_bytes(args), [args](Workspace workspace, Stream stream) {
            attention::attend(args, workspace, stream);
          }};
}

/// Only the keys that are seen count. So do q and the result, except beside a cache that decode
/// reads for grouped heads.
template <ArgsOf kArgsOf>
Cost cost(const Arguments& x) {
  const Args args = kArgsOf(x);
  attention::workspace_bytes(args);
  double keys = 0;
  double pairs = 0;
  for (const Request& request : requests_of(args)) {
    const std::int64_t queries = request.queries.size;
    if (queries == 0) continue;
    const Span last = request.visible(queries - 1, args.window);
    keys += last.first + last.size - request.visible(0, args.window).first;
    // A causal triangle has half of its diagonal.
    const double edge = args.window.right == 0 && queries > 1 ? 0.5 : 0;
    for (std::int64_t i = 0; i < queries; ++i) {
      pairs += std::max(request.visible(i, args.window).size - edge, 0.0);
    }
  }
  const auto width = [](const Tensor& t) { return t.shape[t.rank - 1]; };
  const auto heads = [](const Tensor& t) { return t.shape[t.rank - 2]; };
  const double key_width = width(args.k) + (args.rotary ? width(args.rotary->k) : 0);
  const bool latent = args.v.data == args.k.data;
  Cost cost{.bytes = keys * heads(args.k) * (key_width + (latent ? 0 : width(args.v))) *
                     dtype_size(args.k.dtype),
            .flop = 2 * pairs * heads(args.q) * (key_width + width(args.v))};
  if (latent || args.q_offsets || std::holds_alternative<attention::Batched>(args.keys)) {
    cost.bytes += bytes_of(args.q) * key_width / width(args.k) + bytes_of(args.out);
  }
  return cost;
}

bool tensor_cores(const Arguments& /*x*/, const Hardware* hardware, Backend backend) {
  return hardware == nullptr || (hardware->compute_capability == 90 && backend == Backend::kAuto);
}

template <ArgsOf kArgsOf>
Reference reference(const Arguments& x, std::uint64_t seed) {
  return sample_attention(
      kArgsOf(x), [&](const Tensor& t) { return x.period_of(t); }, x.has("out") ? "out" : "output",
      seed);
}

void repeat_large_inputs(dataset::Workload& workload) {
  for (auto& [name, spec] : workload.tensors) repeat_if_large(spec);
}

void settle_flashinfer(dataset::Workload& workload) {
  settle_contest_attention(workload);
  repeat_large_inputs(workload);
}

template <ArgsOf kArgsOf>
constexpr Operator attention_operator(decltype(Operator::settle) settle) {
  return {.cost = cost<kArgsOf>,
          .bind = bind<kArgsOf>,
          .tensor_cores = tensor_cores,
          .reference = reference<kArgsOf>,
          .settle = settle,
          .quick_limit = {.bytes = 4e6, .flop = 0.2e9},  // The CPU has only plain loops.
          .fp32_output = "lse"};
}

}  // namespace

const Operator* find_attention(std::string_view definition) {
  static constexpr Operator kOurs = attention_operator<our_args>(repeat_large_inputs);
  static constexpr Operator kFlashInfer = attention_operator<flashinfer_args>(settle_flashinfer);
  for (const char* name : {"attention_prefill", "attention_prefill_paged", "attention_decode",
                           "attention_decode_fp8", "mla_decode"}) {
    if (definition == name) return &kOurs;
  }
  for (const char* start :
       {"gqa_paged_decode_h", "gqa_paged_prefill_causal_h", "gqa_ragged_prefill_causal_h",
        "mla_paged_decode_h", "mla_paged_prefill_causal_h", "mla_ragged_prefill_causal_h",
        "batch_gqa_paged_decode_h", "batch_gqa_ragged_prefill_h"}) {
    if (definition.starts_with(start)) return &kFlashInfer;
  }
  return nullptr;
}

}  // namespace dropforge::bench
