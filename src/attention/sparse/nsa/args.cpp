#include "attention/sparse/nsa/args.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "attention/requests.h"
#include "attention/sparse/nsa/views.h"
#include "attention/sparse/operands.h"

namespace dropforge::sparse::native {
namespace {

/// Of tokens, and of sequences. Dense attention then has room for two requests to a block.
constexpr int kMostTokens = 1 << 26;

class Validator {
 public:
  explicit Validator(const NsaArgs& args)
      : args_(args), check_(checker_for(kName, "q", args.q)), rank_(args.offsets ? 3 : 4) {}

  void run() {
    check_operands();
    check_gates();
    check_blocks();
    if (args_.scale) check_.positive("scale", *args_.scale);
  }

 private:
  [[nodiscard]] Extents tokens() const { return shape_of(args_.q).first(rank_ - 2); }

  [[nodiscard]] Heads check_like_q(const char* name, const Tensor& t) const {
    check_.dtype(name, t, args_.q.dtype);
    return attention::check_heads(check_, name, t, rank_);
  }

  void check_operands() {
    const Heads q = attention::check_heads(check_, "q", args_.q, rank_);
    const std::int64_t count = std::int64_t{q.outer} * q.rows;
    check_.range("q", count, 0, kMostTokens, " tokens");
    check_.range("q", count * q.heads, 0, attention::kNoBound, " tokens times heads");
    check_.range("q", q.width, 1, attention::kMaxKeyWidth, " as the head size");
    heads_ = q.heads;

    kv_heads_ = check_like_q("k", args_.k).heads;
    check_.shape("k", args_.k, tokens(), {kv_heads_, q.width});
    if (kv_heads_ == 0 || heads_ % kv_heads_ != 0) {
      check_.fail("k", "a number of heads that divides q's " + std::to_string(heads_),
                  std::to_string(kv_heads_));
    }
    const int width = check_like_q("v", args_.v).width;
    check_.shape("v", args_.v, tokens(), {kv_heads_, width});
    check_.range("v", width, 1, attention::kMaxValueWidth, " as the head size");
    check_.range("q", std::int64_t{heads_} * std::max(q.width, width), 0, kMostIndices,
                 " values for a token");
    attention::check_output(check_, "out", args_.out, args_.q, width);
    check_.dtype("out", args_.out, q.dtype);

    if (!args_.offsets) return;
    const std::int64_t size = args_.offsets->shape[0];
    check_integers(check_, "offsets", args_.offsets, {}, {size});
    check_.range("offsets", size, 1, kMostTokens, " elements");
  }

  void check_gates() const {
    const auto check_gate = [&](const char* name, const std::optional<Tensor>& gate) {
      if (!gate) return;
      check_.floats(name, *gate, tokens(), {heads_});
    };
    check_gate("g_cmp", args_.g_cmp);
    check_gate("g_slc", args_.g_slc);
    check_gate("g_swa", args_.g_swa);
    check_.range("window_size", args_.window_size, 0, attention::kNoBound);
    if (args_.window_size > 0 && !args_.g_swa) {
      check_.fail("g_swa", "a tensor, as there is a window", "none");
    }
  }

  void check_blocks() const {
    const auto heads_of = [&](const std::optional<Tensor>& t) {
      return t && t->shape[rank_ - 2] == 1 ? 1 : kv_heads_;
    };
    check_.range("block_size", args_.block_size, 1, kMostTokens);
    check_.range("max_blocks", args_.max_blocks, 0, kMostIndices);
    check_integers(check_, "block_counts", args_.block_counts, tokens(),
                   {heads_of(args_.block_counts)});
    if (const std::optional<Tensor>& indices = args_.block_indices) {
      check_.rank("block_indices", *indices, rank_);
      const std::int64_t count = indices->shape[rank_ - 1];
      check_integers(check_, "block_indices", indices, tokens(), {heads_of(indices), count});
      check_.range("block_indices", count, 0, kMostIndices / args_.block_size, " for a token");
    } else if (!args_.g_cmp) {
      check_.fail("block_indices", "a tensor, as there is no g_cmp", "none");
    }
  }

  const NsaArgs& args_;
  Checker check_;
  int rank_;
  int heads_ = 0;
  int kv_heads_ = 0;
};

/// Replaces each tensor that starts with the tokens by `view` of it.
template <class View>
Call with_tokens(Call call, View view) {
  for (Tensor* t : {&call.q, &call.k, &call.v, &call.out}) *t = view(*t);
  for (auto* t : {&call.g_cmp, &call.g_slc, &call.g_swa, &call.block_indices, &call.block_counts}) {
    if (*t) *t = view(**t);
  }
  return call;
}

}  // namespace

std::vector<Call> validate(const NsaArgs& args) {
  Validator(args).run();
  if (is_empty(args.out)) return {};
  Call call = args.offsets ? with_tokens({args}, as_batch) : Call{args};
  call.scale = args.scale.value_or(1 / std::sqrt(static_cast<float>(call.q.shape[3])));
  if (call.window_size == 0) call.g_swa.reset();
  if (!call.g_cmp || (can_flatten(call.q) && can_flatten(call.out) &&
                      (!call.block_counts || can_flatten(*call.block_counts)))) {
    return {call};
  }
  std::vector<Call> calls;
  for (std::int64_t b = 0; b < call.q.shape[0]; ++b) {
    calls.push_back(with_tokens(call, [&](const Tensor& t) { return narrowed(t, 0, b); }));
  }
  return calls;
}

}  // namespace dropforge::sparse::native
