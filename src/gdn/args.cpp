#include "gdn/args.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <string>

#include "core/check.h"
#include "core/dtype.h"

namespace dropforge::gdn {
namespace {

constexpr std::int64_t kMaxCount = std::numeric_limits<int>::max();

/// The stride of an axis. One that is never stepped along gets `dense`, so kernels can trust it.
std::int64_t stride_or(const Tensor& t, int axis, std::int64_t dense) {
  return t.shape[axis] > 1 && !is_empty(t) ? t.strides[axis] : dense;
}

bool is_contiguous(const Tensor& t, int axis) { return stride_or(t, axis, 1) == 1; }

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
    if (args_.checkpoints) read_checkpoints(*args_.checkpoints);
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
    if (drafts.slots || drafts.accepted) read_draft_slots(drafts);
    if (drafts.states || drafts.rows) read_draft_states(drafts);
    if (drafts.parents) read_parents("drafts.parents", *drafts.parents);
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
    read_journal(commit.journal);
    if (commit.parents) read_parents("parents", *commit.parents);
    return p_;
  }

 private:
  /// The argument that sets the device, the dtype and the token axes.
  [[nodiscard]] const char* lead_name() const { return args_.qkv ? "qkv" : "q"; }

  void read_rest() {
    read_gates();
    read_states();
    read_options();
    if (args_.journal) read_journal(*args_.journal);
  }

  void read_sequences() {
    if (args_.offsets) return read_offsets(*args_.offsets);
    set_sequences(lead_name(), token_shape_.size() == 2 ? token_shape_[0] : 1);
    p_.uniform_length = static_cast<int>(token_shape_.back());
  }

  void read_sizes(const Tensor& state) {
    check_pool_rank("state", state);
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

    check_last_axis("qkv", qkv);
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
      p_.decay_form = known("decay_form", args_.decay_form, DecayForm::kBounded);
    }
    if (args_.beta) {
      p_.beta = gate("beta", *args_.beta, token_shape_, false);
      p_.beta_form = known("beta_form", args_.beta_form, BetaForm::kTwiceSigmoid);
    }
    if (args_.a_log) p_.a_log = gate("a_log", *args_.a_log, {}, false);
    if (args_.dt_bias) p_.dt_bias = gate("dt_bias", *args_.dt_bias, {}, p_.g.per_key);
  }

  void read_states() {
    if (args_.state) {
      p_.source = pool("state", *args_.state);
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
      p_.target = pool("final_state", *args_.final_state);
      check_.writable("final_state", *args_.final_state);
      index_pool(p_.target, "final_state", "final_state_indices", args_.final_state_indices);
      check_aliased("final_state", *args_.final_state, p_.target);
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

  /// Kernels cut a head between workers, which is safe in place only if the two views agree.
  void check_aliased(const char* name, const Tensor& t, const Pool& to) const {
    const Pool& from = p_.source;
    if (from.slots == 0 || to.slots == 0 || from.data != to.data) return;
    if (from.dtype != to.dtype || from.head_stride != to.head_stride ||
        from.value_stride != to.value_stride || from.key_stride != to.key_stride) {
      check_.fail(name, "state's dtype and strides, as it shares state's memory",
                  dtype_name(to.dtype) + (" with strides " + describe(strides_of(t))));
    }
  }

  void read_options() {
    p_.scale = args_.scale ? *args_.scale : 1.0F / std::sqrt(static_cast<float>(p_.key_size));
    if (!std::isfinite(p_.scale)) check_.fail("scale", "a finite number", std::to_string(p_.scale));
    p_.l2_norm = args_.l2_norm;
    p_.l2_norm_eps = args_.l2_norm_eps;
    if (!std::isfinite(p_.l2_norm_eps) || p_.l2_norm_eps < 0) {
      check_.fail("l2_norm_eps", "a finite number, at least 0", std::to_string(p_.l2_norm_eps));
    }
    p_.lower_bound = args_.lower_bound;
    if (!std::isfinite(p_.lower_bound) || p_.lower_bound > 0) {
      check_.fail("lower_bound", "a finite number, at most 0", std::to_string(p_.lower_bound));
    }
    p_.batch_invariant = args_.batch_invariant;
    p_.null_slot = args_.null_slot;
    p_.backend = known("backend", args_.backend, Backend::kGeneral);
    p_.update_rule = known("update_rule", args_.update_rule, UpdateRule::kAdditive);
  }

  void read_journal(const Journal& journal) {
    check_.floats("journal.decay", journal.decay);
    if (journal.decay.rank != (p_.g.per_key ? 4 : 3) || journal.decay.shape[1] > kMaxCount) {
      check_.fail("journal.decay", p_.g.per_key ? "shape [N, C, HV, K]" : "shape [N, C, HV]",
                  describe(shape_of(journal.decay)));
    }
    JournalView& view = p_.journal;
    view.capacity = static_cast<int>(journal.decay.shape[1]);
    view.row_count = journal.rows ? journal.decay.shape[0] : p_.sequences;
    view.log_decay = journal.log_decay;
    const bool repeats_keys = journal.k.rank == 4 && journal.k.shape[2] == p_.value_heads;
    const int key_heads = repeats_keys ? p_.value_heads : p_.key_heads;
    view.group = p_.value_heads / key_heads;
    view.decay = p_.g.per_key
                     ? entries("journal.decay", journal.decay, {p_.value_heads, p_.key_size})
                     : entries("journal.decay", journal.decay, {p_.value_heads});
    view.k = entries("journal.k", journal.k, {key_heads, p_.key_size});
    view.u = entries("journal.u", journal.u, {p_.value_heads, p_.value_size});
    if (journal.counts) {
      view.counts = check_.indices("journal.counts", *journal.counts, p_.sequences);
    }
    if (journal.rows) view.rows = check_.indices("journal.rows", *journal.rows, p_.sequences);
  }

  void read_checkpoints(const Checkpoints& checkpoints) {
    CheckpointsView& view = p_.checkpoints;
    view.positions = table("checkpoints.positions", checkpoints.positions);
    view.slots = table("checkpoints.slots", checkpoints.slots);
    check_.shape("checkpoints.slots", checkpoints.slots, shape_of(checkpoints.positions), {});
    if (!checkpoints.pool && !args_.state) {
      check_.fail("checkpoints.pool", "a tensor, as there is no state", "none");
    }
    const char* name = checkpoints.pool ? "checkpoints.pool" : "state";
    const Tensor& t = checkpoints.pool ? *checkpoints.pool : *args_.state;
    view.pool = pool(name, t);
    check_.writable(name, t);
    check_aliased(name, t, view.pool);
  }

  void refuse_checkpoints() const {
    if (args_.checkpoints) check_.fail("checkpoints", "none outside prefill", "some");
  }

  void read_draft_slots(const Drafts& drafts) {
    if (!drafts.slots) check_.fail("drafts.accepted", "none without drafts.slots", "a tensor");
    if (!args_.state) check_.fail("drafts.slots", "none without a state", "a tensor");
    if (drafts.states || drafts.parents) {
      check_.fail(drafts.states ? "drafts.states" : "drafts.parents", "none with drafts.slots",
                  "a tensor");
    }
    p_.drafts.slots = table("drafts.slots", *drafts.slots);
    p_.drafts.pool = p_.source;
    check_.writable("state", *args_.state);
    if (!drafts.accepted) return;
    if (args_.state_indices || args_.has_initial_state) {
      check_.fail(args_.state_indices ? "state_indices" : "has_initial_state",
                  "none with drafts.accepted", "a tensor");
    }
    p_.drafts.accepted = check_.indices("drafts.accepted", *drafts.accepted, p_.sequences);
  }

  void read_draft_states(const Drafts& drafts) {
    constexpr const char* kName = "drafts.states";
    if (!drafts.states) check_.fail("drafts.rows", "none without drafts.states", "a tensor");
    const Tensor& t = *drafts.states;
    check_.floats(kName, t);
    if (t.rank != 5 || t.shape[1] > kMaxCount) {
      check_.fail(kName, "shape [rows, C, HV, V, K]", describe(shape_of(t)));
    }
    check_.shape(kName, t, shape_of(t).first(2), {p_.value_heads, p_.value_size, p_.key_size});
    check_.writable(kName, t);
    DraftsView& view = p_.drafts;
    view.row_count = t.shape[0];
    if (drafts.rows) {
      view.rows = check_.indices("drafts.rows", *drafts.rows, p_.sequences);
    } else if (view.row_count < p_.sequences) {
      check_.fail(
          kName,
          "a row for each of " + std::to_string(p_.sequences) + " sequences, or else drafts.rows",
          std::to_string(view.row_count));
    }
    if (is_empty(t)) return;
    if (t.data == p_.source.data) check_.fail(kName, "memory of its own", "that of state");

    Tensor row = t;
    std::shift_left(row.shape.begin(), row.shape.end(), 1);
    std::shift_left(row.strides.begin(), row.strides.end(), 1);
    row.rank = 4;
    view.pool = pool(kName, row);
    const std::int64_t token_stride = view.pool.slot_stride;
    const std::int64_t row_stride = stride_or(t, 0, token_stride);
    view.pool.slot_stride = std::gcd(row_stride, token_stride);
    view.row_step = row_stride / view.pool.slot_stride;
    view.token_step = token_stride / view.pool.slot_stride;
    view.row_tokens = static_cast<int>(t.shape[1]);
  }

  void read_parents(const char* name, const Tensor& parents) {
    p_.drafts.parents = table(name, parents);
    if (parents.shape[1] <= kMaxTreeTokens) return;
    check_.fail(name, "trees of at most " + std::to_string(kMaxTreeTokens) + " tokens",
                "shape " + describe(shape_of(parents)));
  }

  template <typename Enum>
  Enum known(const char* name, Enum value, Enum last) const {
    if (value <= last) return value;
    check_.fail(name, "one of its enumerators", std::to_string(static_cast<int>(value)));
  }

  [[nodiscard]] int head_count(const char* name, std::int64_t count) const {
    if (count >= 1 && count <= kMaxCount) return static_cast<int>(count);
    check_.fail(name, "a shape with 1 to 2^31 - 1 heads", std::to_string(count));
  }

  [[nodiscard]] int head_size(const char* name, std::int64_t size) const {
    if (size >= 1 && size <= kMaxHeadSize) return static_cast<int>(size);
    check_.fail(name, "a head size of 1 to " + std::to_string(kMaxHeadSize), std::to_string(size));
  }

  void check_last_axis(const char* name, const Tensor& t) const {
    if (is_contiguous(t, t.rank - 1)) return;
    check_.fail(name, "a contiguous last axis", "strides " + describe(strides_of(t)));
  }

  void check_pool_rank(const char* name, const Tensor& t) const {
    check_.floats(name, t);
    if (t.rank != 4) check_.fail(name, "shape [slots, HV, V, K]", describe(shape_of(t)));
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
    check_last_axis(name, t);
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
      check_last_axis(name, t);
    } else {
      check_.shape(name, t, tokens, {p_.value_heads});
    }
    const std::int64_t head_stride = stride_or(t, head_axis, per_key ? p_.key_size : 1);
    return {t.data, tokens.empty() ? 0 : token_stride(name, t, p_.value_heads * head_stride),
            head_stride, t.dtype, per_key};
  }

  [[nodiscard]] Entries entries(const char* name, const Tensor& t,
                                std::initializer_list<std::int64_t> entry) const {
    check_.floats(name, t);
    check_.dtype(name, t, DType::kFloat32);
    check_.shape(name, t, std::array<std::int64_t, 2>{p_.journal.row_count, p_.journal.capacity},
                 entry);
    if (entry.size() == 2) check_last_axis(name, t);
    check_.writable(name, t);
    return {static_cast<float*>(t.data), stride_or(t, 0, 0), stride_or(t, 1, 0),
            stride_or(t, 2, 0)};
  }

  [[nodiscard]] Table table(const char* name, const Tensor& t) const {
    return read_table(check_, name, t, p_.sequences);
  }

  [[nodiscard]] Pool pool(const char* name, const Tensor& t) const {
    check_pool_rank(name, t);
    check_.shape(name, t, shape_of(t).first(1), {p_.value_heads, p_.value_size, p_.key_size});
    if (!is_contiguous(t, 2) && !is_contiguous(t, 3)) {
      check_.fail(name, "one of the last two axes to be contiguous",
                  "strides " + describe(strides_of(t)));
    }
    Pool view{.data = t.data, .slots = t.shape[0], .dtype = t.dtype};
    view.key_stride = stride_or(t, 3, 1);
    view.value_stride = stride_or(t, 2, view.key_stride == 1 ? p_.key_size : 1);
    view.head_stride =
        stride_or(t, 1, std::max(p_.value_size * view.value_stride, p_.key_size * view.key_stride));
    view.slot_stride = stride_or(t, 0, p_.value_heads * view.head_stride);
    return view;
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

Table read_table(const Checker& check, const char* name, const Tensor& t, int sequences) {
  if (t.rank != 2) check.fail(name, "shape [N, C]", std::to_string(t.rank) + " axes");
  if (t.shape[1] < 0 || t.shape[1] > kMaxCount) {
    check.fail(name, "0 to 2^31 - 1 columns", std::to_string(t.shape[1]));
  }
  check.shape(name, t, {}, {sequences, t.shape[1]});
  const auto stride_along = [&](int axis) {
    Tensor line{.data = t.data, .dtype = t.dtype, .device = t.device, .rank = 1};
    line.shape[0] = is_empty(t) ? 0 : t.shape[axis];
    line.strides[0] = t.strides[axis];
    return check.indices(name, line, line.shape[0]).stride;
  };
  return {{t.data, 1, t.dtype}, stride_along(0), stride_along(1), static_cast<int>(t.shape[1])};
}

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
