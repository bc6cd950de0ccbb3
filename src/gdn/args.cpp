#include "gdn/args.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "core/check.h"
#include "core/dtype.h"
#include "gdn/saves.h"
#include "gdn/views.h"

namespace dropforge::gdn {
namespace {

/// Fills Params from Args, one group of arguments at a time.
class Validator {
 public:
  Validator(const char* op, const Args& args)
      : Validator(op, args,
                  args.q     ? args.q->device
                  : args.qkv ? args.qkv->device
                             : Device{}) {}
  Validator(const char* op, const Args& args, Device device) : args_(args), check_(op, device) {}

  Params prefill() {
    read_rows();
    read_sequences();
    read_rest();
    read_checkpoints(check_, args_, p_);
    return p_;
  }

  Params decode() {
    read_rows();
    if (token_shape_.size() == 2 && token_shape_[1] != 1) {
      check_.fail(lead_name(), "token axes of shape [N] or [N, 1]", describe(token_shape_));
    }
    if (args_.offsets) check_.fail("offsets", "none, as each sequence has one token", "a tensor");
    set_sequences(lead_name(), p_.tokens);
    p_.uniform_length = 1;
    refuse_checkpoints();
    read_rest();
    return p_;
  }

  Params verify(const Drafts& drafts) {
    read_rows();
    read_sequences();
    refuse_checkpoints();
    starts_from_drafts_ = drafts.accepted.has_value();
    read_rest();
    read_drafts(check_, args_, drafts, p_);
    return p_;
  }

  /// The Args hold the pools and options of `commit`.
  Params commit(const CommitArgs& commit) {
    const Tensor& k = commit.journal.k;
    read_sizes(commit.state);
    check_.floats("journal.k", k);
    if (k.rank != 4 || k.shape[2] < 1 || p_.value_heads % k.shape[2] != 0) {
      check_.fail(
          "journal.k",
          "shape [N, C, H, K] with H dividing state's " + std::to_string(p_.value_heads) + " heads",
          describe(shape_of(k)));
    }
    p_.key_heads = static_cast<int>(k.shape[2]);
    p_.device = commit.state.device;
    p_.g.per_key = commit.journal.decay.rank == 4;
    const Tensor& accepted = commit.accepted;
    if (accepted.rank != 1)
      check_.fail("accepted", "shape [N]", std::to_string(accepted.rank) + " axes");
    p_.drafts.accepted = check_.indices("accepted", accepted, accepted.shape[0]);
    set_sequences("accepted", accepted.shape[0]);
    read_states();
    read_options();
    read_journal(check_, commit.journal, p_);
    if (commit.parents) read_parents(check_, "parents", *commit.parents, p_);
    return p_;
  }

 private:
  /// The argument that sets the device, the dtype and the token axes.
  [[nodiscard]] const char* lead_name() const { return args_.qkv ? "qkv" : "q"; }

  void read_rest() {
    read_gates();
    read_states();
    read_options();
    if (args_.journal) read_journal(check_, *args_.journal, p_);
  }

  void read_sequences() {
    if (args_.offsets) return read_offsets(*args_.offsets);
    set_sequences(lead_name(), token_shape_.size() == 2 ? token_shape_[0] : 1);
    p_.uniform_length = static_cast<int>(token_shape_.back());
  }

  void read_sizes(const Tensor& state) {
    check_pool_rank(check_, "state", state);
    p_.value_heads = head_count("state", state.shape[1]);
    p_.value_size = head_size("state", state.shape[2]);
    p_.key_size = head_size("state", state.shape[3]);
  }

  void read_rows() {
    if (args_.qkv) {
      read_packed(*args_.qkv);
    } else {
      read_separate();
    }
    p_.out = rows("out", args_.out, p_.value_heads, p_.value_size);
    check_.writable("out", args_.out);
    void* const out = p_.out.data;
    if (p_.tokens > 0 && (out == p_.q.data || out == p_.k.data || out == p_.v.data)) {
      check_.fail("out", "memory of its own", "that of an input");
    }
  }

  void read_separate() {
    if (!args_.q || !args_.k || !args_.v) {
      check_.fail(!args_.q ? "q" : !args_.k ? "k" : "v", "q, k and v, or else qkv", "none");
    }
    const Tensor& q = *args_.q;
    const Tensor& v = *args_.v;
    read_token_axes(q, 2, "shape [T, H, K] or [B, S, H, K]");
    check_.floats("v", v);
    if (v.rank != q.rank) {
      check_.fail("v", "a shape of " + std::to_string(q.rank) + " axes, like q's",
                  describe(shape_of(v)));
    }
    p_.key_heads = head_count("q", q.shape[q.rank - 2]);
    p_.key_size = head_size("q", q.shape[q.rank - 1]);
    p_.value_heads = head_count("v", v.shape[v.rank - 2]);
    p_.value_size = head_size("v", v.shape[v.rank - 1]);
    if (p_.value_heads % p_.key_heads != 0) {
      check_.fail("v", "a multiple of q's " + std::to_string(p_.key_heads) + " heads",
                  "shape " + describe(shape_of(v)));
    }
    p_.q = rows("q", q, p_.key_heads, p_.key_size);
    p_.k = rows("k", *args_.k, p_.key_heads, p_.key_size);
    p_.v = rows("v", v, p_.value_heads, p_.value_size);
  }

  void read_packed(const Tensor& qkv) {
    if (args_.q || args_.k || args_.v) check_.fail("qkv", "it alone, or else q, k and v", "both");
    if (!args_.state) check_.fail("state", "one with qkv, as it gives the head sizes", "none");
    read_token_axes(qkv, 1, "shape [T, C] or [B, S, C]");
    const Tensor& state = *args_.state;
    read_sizes(state);

    const std::int64_t width = qkv.shape[qkv.rank - 1];
    const std::int64_t key_width = width - std::int64_t{p_.value_heads} * p_.value_size;
    const std::int64_t heads = key_width / (2 * p_.key_size);
    if (heads < 1 || key_width % (2 * p_.key_size) != 0 || p_.value_heads % heads != 0) {
      check_.fail("qkv",
                  "a width of 2 H K + HV V with H dividing HV, where state gives [HV, V, K] = " +
                      describe(shape_of(state).subspan(1)),
                  "shape " + describe(shape_of(qkv)));
    }
    p_.key_heads = static_cast<int>(heads);

    check_last_axis(check_, "qkv", qkv);
    const std::int64_t stride = token_stride("qkv", qkv, width);
    const auto column = [&](std::int64_t first) -> void* {
      if (p_.tokens == 0) return nullptr;
      return static_cast<std::byte*>(qkv.data) + first * dtype_size(qkv.dtype);
    };
    p_.q = {column(0), stride, p_.key_size};
    p_.k = {column(key_width / 2), stride, p_.key_size};
    p_.v = {column(key_width), stride, p_.value_size};
  }

  void read_token_axes(const Tensor& lead, int other_axes, const char* expected) {
    check_.floats(lead_name(), lead);
    const int axes = lead.rank - other_axes;
    if (axes != 1 && axes != 2) check_.fail(lead_name(), expected, describe(shape_of(lead)));
    token_shape_ = shape_of(lead).first(axes);
    const std::int64_t batch = axes == 2 ? token_shape_[0] : 1;
    const std::int64_t length = token_shape_.back();
    if (batch > kMaxCount || length > kMaxCount || batch * length > kMaxCount) {
      check_.fail(lead_name(), "fewer than 2^31 tokens", "shape " + describe(shape_of(lead)));
    }
    p_.tokens = static_cast<int>(batch * length);
    p_.dtype = lead.dtype;
    p_.device = lead.device;
  }

  void read_offsets(const Tensor& offsets) {
    if (offsets.rank != 1 || offsets.shape[0] < 1) {
      check_.fail(
          "offsets", "shape [N + 1]",
          offsets.rank == 1 ? describe(shape_of(offsets)) : std::to_string(offsets.rank) + " axes");
    }
    p_.offsets = check_.indices("offsets", offsets, offsets.shape[0]);
    set_sequences("offsets", offsets.shape[0] - 1);
  }

  void set_sequences(const char* name, std::int64_t count) {
    constexpr std::int64_t kMaxPairs = 1 << 30;
    if (count >= kMaxPairs || count * p_.value_heads >= kMaxPairs) {
      check_.fail(name, "fewer than 2^30 pairs of a sequence and a value head",
                  std::to_string(count) + " sequences");
    }
    p_.sequences = static_cast<int>(count);
  }

  void read_gates() {
    const bool bounded = args_.decay_form == DecayForm::kBounded;
    const bool has_rate = bounded || args_.decay_form == DecayForm::kRaw;
    if (has_rate && (!args_.g || !args_.a_log)) {
      check_.fail(args_.g ? "a_log" : "g",
                  std::string("a tensor, as the decay form is ") + (bounded ? "bounded" : "raw"),
                  "none");
    }
    if (!has_rate && (args_.a_log || args_.dt_bias)) {
      check_.fail(args_.a_log ? "a_log" : "dt_bias", "none unless the decay form is raw or bounded",
                  "a tensor");
    }
    // An absent gate keeps Params' default form, under which 0 is no decay and 1 is a beta of 1.
    if (args_.g) {
      p_.g = gate("g", *args_.g, token_shape_, true);
      p_.decay_form = check_.known("decay_form", args_.decay_form, DecayForm::kBounded);
    }
    if (args_.beta) {
      p_.beta = gate("beta", *args_.beta, token_shape_, false);
      p_.beta_form = check_.known("beta_form", args_.beta_form, BetaForm::kTwiceSigmoid);
    }
    if (args_.a_log) p_.a_log = gate("a_log", *args_.a_log, {}, false);
    if (args_.dt_bias) p_.dt_bias = gate("dt_bias", *args_.dt_bias, {}, p_.g.per_key);
  }

  void read_states() {
    if (args_.state) {
      p_.source = read_pool(check_, p_, "state", *args_.state);
      if (!starts_from_drafts_)
        index_pool(p_.source, "state", "state_indices", args_.state_indices);
      if (args_.has_initial_state) {
        p_.has_initial_state =
            check_.flags("has_initial_state", *args_.has_initial_state, p_.sequences);
      }
    } else if (args_.state_indices || args_.has_initial_state) {
      check_.fail(args_.state_indices ? "state_indices" : "has_initial_state",
                  "none without a state", "a tensor");
    }

    if (args_.final_state) {
      p_.target = read_pool(check_, p_, "final_state", *args_.final_state);
      check_.writable("final_state", *args_.final_state);
      index_pool(p_.target, "final_state", "final_state_indices", args_.final_state_indices);
      check_aliased(check_, p_, "final_state", *args_.final_state, p_.target);
    } else if (args_.state && args_.update_state && !starts_from_drafts_) {
      p_.target = p_.source;
      check_.writable("state", *args_.state);
      if (args_.final_state_indices) {
        index_pool(p_.target, "state", "final_state_indices", args_.final_state_indices);
      }
    } else if (args_.final_state_indices) {
      check_.fail("final_state_indices", "none when no state is written", "a tensor");
    }
  }

  void read_options() {
    p_.scale = args_.scale ? *args_.scale : 1.0F / std::sqrt(static_cast<float>(p_.key_size));
    check_.finite("scale", p_.scale);
    p_.l2_norm = args_.l2_norm;
    p_.l2_norm_eps = args_.l2_norm_eps;
    check_.not_negative("l2_norm_eps", p_.l2_norm_eps);
    p_.lower_bound = args_.lower_bound;
    if (!std::isfinite(p_.lower_bound) || p_.lower_bound > 0) {
      check_.fail("lower_bound", "a finite number, at most 0", std::to_string(p_.lower_bound));
    }
    p_.batch_invariant = args_.batch_invariant;
    p_.null_slot = args_.null_slot;
    p_.backend = check_.known("backend", args_.backend, Backend::kGeneral);
    p_.update_rule = check_.known("update_rule", args_.update_rule, UpdateRule::kAdditive);
  }

  void refuse_checkpoints() const {
    if (args_.checkpoints) check_.fail("checkpoints", "none outside prefill", "some");
  }

  [[nodiscard]] int head_count(const char* name, std::int64_t count) const {
    if (count >= 1 && count <= kMaxCount) return static_cast<int>(count);
    check_.fail(name, "a shape with 1 to 2^31 - 1 heads", std::to_string(count));
  }

  [[nodiscard]] int head_size(const char* name, std::int64_t size) const {
    if (size >= 1 && size <= kMaxHeadSize) return static_cast<int>(size);
    check_.fail(name, "a head size of 1 to " + std::to_string(kMaxHeadSize), std::to_string(size));
  }

  /// The one stride that walks the token axes of `t`.
  [[nodiscard]] std::int64_t token_stride(const char* name, const Tensor& t,
                                          std::int64_t dense) const {
    if (p_.tokens <= 1) return dense;
    if (token_shape_.size() == 1 || t.shape[1] == 1) return t.strides[0];
    if (t.shape[0] == 1 || t.strides[0] == t.shape[1] * t.strides[1]) return t.strides[1];
    check_.fail(name, "token axes " + describe(token_shape_) + " that one stride can walk",
                "strides " + describe(strides_of(t)));
  }

  [[nodiscard]] Rows rows(const char* name, const Tensor& t, int heads, int size) const {
    check_.floats(name, t);
    check_.dtype(name, t, p_.dtype);
    check_.shape(name, t, token_shape_, {heads, size});
    check_last_axis(check_, name, t);
    const std::int64_t head_stride = stride_or(t, t.rank - 2, size);
    const std::int64_t dense = heads * std::max<std::int64_t>(head_stride, size);
    return {t.data, token_stride(name, t, dense), head_stride};
  }

  /// [tokens, HV], where `tokens` may be no axes, and then an axis of keys if `may_be_per_key`.
  [[nodiscard]] Gate gate(const char* name, const Tensor& t, Extents tokens,
                          bool may_be_per_key) const {
    check_.floats(name, t);
    const int head_axis = static_cast<int>(tokens.size());
    const bool per_key = may_be_per_key && t.rank == head_axis + 2;
    if (per_key) {
      check_.shape(name, t, tokens, {p_.value_heads, p_.key_size});
      check_last_axis(check_, name, t);
    } else {
      check_.shape(name, t, tokens, {p_.value_heads});
    }
    const std::int64_t head_stride = stride_or(t, head_axis, per_key ? p_.key_size : 1);
    return {t.data, tokens.empty() ? 0 : token_stride(name, t, p_.value_heads * head_stride),
            head_stride, t.dtype, per_key};
  }

  void index_pool(Pool& view, const char* name, const char* indices_name,
                  const std::optional<Tensor>& indices) const {
    if (indices) {
      view.indices = check_.indices(indices_name, *indices, p_.sequences);
    } else if (view.slots < p_.sequences) {
      check_.fail(name,
                  "a slot for each of " + std::to_string(p_.sequences) + " sequences, or else " +
                      indices_name,
                  std::to_string(view.slots));
    }
  }

  const Args& args_;
  const Checker check_;
  Extents token_shape_;  ///< [T] or [B, S]
  bool starts_from_drafts_ = false;
  Params p_;
};

}  // namespace

Params validate_prefill(const Args& args, const char* op) { return Validator(op, args).prefill(); }
Params validate_decode(const Args& args, const char* op) { return Validator(op, args).decode(); }

Params validate_verify(const Args& args, const Drafts& drafts, const char* op) {
  return Validator(op, args).verify(drafts);
}

Params validate_commit(const CommitArgs& args) {
  const Args shared{.state = args.state,
                    .state_indices = args.state_indices,
                    .has_initial_state = args.has_initial_state,
                    .final_state = args.final_state,
                    .final_state_indices = args.final_state_indices,
                    .null_slot = args.null_slot,
                    .backend = args.backend};
  return Validator("gdn.commit", shared, args.state.device).commit(args);
}

}  // namespace dropforge::gdn
