#include "gdn/layer/args.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "core/check.h"
#include "gdn/args.h"

namespace dropforge::gdn {
namespace {

constexpr std::int64_t kMaxCount = std::numeric_limits<int>::max();

/// The stride of an axis, or 0 if it is never stepped along.
std::int64_t stride_of(const Tensor& t, int axis) {
  return axis >= 0 && t.shape[axis] > 1 && !is_empty(t) ? t.strides[axis] : 0;
}

/// The number of elements in the first `axes` of `t`.
int count_of(const Checker& check, const char* name, const Tensor& t, int axes) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape_of(t).first(axes)) {
    if (size > kMaxCount || (count *= size) > kMaxCount) {
      check.fail(name, "fewer than 2^31 rows", "shape " + describe(shape_of(t)));
    }
  }
  return static_cast<int>(count);
}

/// The one stride that walks the first `axes` of `t`, of which there are one or two.
std::int64_t token_stride(const Checker& check, const char* name, const Tensor& t, int axes) {
  if (axes == 1 || t.shape[1] == 1 || is_empty(t)) return stride_of(t, 0);
  if (t.shape[0] == 1 || t.strides[0] == t.shape[1] * t.strides[1]) return t.strides[1];
  check.fail(name, "token axes " + describe(shape_of(t).first(2)) + " that one stride can walk",
             "strides " + describe(strides_of(t)));
}

/// A vector with an element for each channel.
Sheets read_vector(const Checker& check, const char* name, const Tensor& t, std::int64_t size) {
  check.floats(name, t, {}, {size});
  return Sheets::of(t.data, t.dtype, 0, stride_of(t, 0), 0);
}

/// Fills ConvParams from a Conv, for a batch that has been read already.
class ConvReader {
 public:
  ConvReader(const Checker& check, const Conv& conv, const Params& batch)
      : check_(check), conv_(conv), batch_(batch) {}

  /// `x` is known to be [T, C] or [B, S, C].
  [[nodiscard]] Sheets rows(const char* name, const Tensor& x) const {
    const int axes = x.rank - 1;
    const bool packed = batch_.offsets.data != nullptr;
    return Sheets::of(x.data, x.dtype, stride_of(x, axes - 2), stride_of(x, axes),
                      packed ? token_stride(check_, name, x, axes) : stride_of(x, axes - 1));
  }

  ConvParams read(const char* name, const Tensor& x, const std::optional<Drafts>& drafts,
                  const std::optional<Checkpoints>& checkpoints) {
    p_.x = rows(name, x);
    read_filter(name, x.shape[x.rank - 1]);
    if (conv_.state) read_state(*conv_.state);
    read_drafts(drafts);
    read_checkpoints(checkpoints);
    return p_;
  }

 private:
  void read_filter(const char* name, std::int64_t channels) {
    constexpr std::int64_t kMaxChannels = 1 << 30;
    if (channels < 1 || channels > kMaxChannels) {
      check_.fail(name, "1 to 2^30 channels", std::to_string(channels));
    }
    const Tensor& weight = conv_.weight;
    check_.floats("conv.weight", weight);
    if (weight.rank != 2 || weight.shape[1] < 1 || weight.shape[1] > kMaxConvWidth) {
      check_.fail("conv.weight", "shape [C, W] with W from 1 to " + std::to_string(kMaxConvWidth),
                  describe(shape_of(weight)));
    }
    check_.shape("conv.weight", weight, {}, {channels, weight.shape[1]});
    p_.channels = static_cast<int>(channels);
    p_.width = static_cast<int>(weight.shape[1]);
    p_.weight =
        Sheets::of(weight.data, weight.dtype, 0, stride_of(weight, 0), stride_of(weight, 1));
    if (conv_.bias) p_.bias = read_vector(check_, "conv.bias", *conv_.bias, channels);
    p_.activation = check_.known("conv.activation", conv_.activation, Activation::kSigmoid);
  }

  void read_state(const Tensor& state) {
    p_.source = p_.target = pool("conv.state", state, batch_.source.slots);
    p_.state_columns = static_cast<int>(std::min(state.shape[2], kMaxCount / 2));
    if (batch_.target.slots > 0 || batch_.drafts.slots.columns > 0) {
      check_.writable("conv.state", state);
    }
  }

  void read_drafts(const std::optional<Drafts>& drafts) {
    p_.verifies = drafts.has_value();
    if (conv_.windows && !drafts) check_.fail("conv.windows", "none without drafts", "a tensor");
    if (conv_.windows) read_windows(*conv_.windows, *drafts);
    if (!drafts || !drafts->accepted) return;
    if (!conv_.state) check_.fail("conv.state", "a tensor, as drafts.accepted is given", "none");
    p_.slot_is_in_drafts = drafts->slots.has_value();
    const std::int64_t tokens = std::max(batch_.uniform_length, batch_.drafts.slots.columns);
    if (p_.state_columns < p_.width - 2 + tokens) {
      check_.fail("conv.state",
                  "at least " + std::to_string(p_.width - 2 + tokens) + " columns, to verify " +
                      std::to_string(tokens) + " tokens",
                  "shape " + describe(shape_of(*conv_.state)));
    }
  }

  void read_windows(const Tensor& t, const Drafts& drafts) {
    constexpr const char* kName = "conv.windows";
    check_.floats(kName, t);
    if (t.rank != 4 || t.shape[1] > kMaxCount) {
      check_.fail(kName, "shape [rows, D, C, W - 1]", describe(shape_of(t)));
    }
    check_.shape(kName, t, shape_of(t).first(2), {p_.channels, p_.width - 1});
    Tensor distinct = t;
    if (!drafts.parents && t.strides[1] == t.strides[3] && !is_empty(t)) {
      distinct.shape[3] += distinct.shape[1] - 1;
      distinct.shape[1] = 1;
    }
    check_.writable(kName, distinct);
    p_.windows = {
        .first = Sheets::of(t.data, t.dtype, stride_of(t, 0), stride_of(t, 2), stride_of(t, 3)),
        .token_bytes = stride_of(t, 1) * dtype_size(t.dtype),
        .row_count = t.shape[0],
        .tokens = static_cast<int>(t.shape[1])};
    if (drafts.rows) {
      p_.windows.rows = check_.indices("drafts.rows", *drafts.rows, batch_.sequences);
    } else if (t.shape[0] < batch_.sequences) {
      check_.fail(kName,
                  "a row for each of " + std::to_string(batch_.sequences) +
                      " sequences, or else drafts.rows",
                  std::to_string(t.shape[0]));
    }
  }

  void read_checkpoints(const std::optional<Checkpoints>& checkpoints) {
    const bool own = conv_.checkpoint_pool.has_value();
    const char* name = own ? "conv.checkpoint_pool" : "conv.state";
    if (own && !checkpoints) check_.fail(name, "none without checkpoints", "a tensor");
    if (!checkpoints || (!own && checkpoints->pool)) return;
    if (!own && !conv_.state) check_.fail(name, "a tensor, for the checkpoints", "none");
    const Tensor& t = own ? *conv_.checkpoint_pool : *conv_.state;
    p_.checkpoints = pool(name, t, batch_.checkpoints.pool.slots);
    check_.writable(name, t);
  }

  [[nodiscard]] Sheets pool(const char* name, const Tensor& t, std::int64_t slots) const {
    check_.floats(name, t);
    if (t.rank != 3 || t.shape[2] < p_.width - 1) {
      check_.fail(name, "shape [slots, C, L] with L at least " + std::to_string(p_.width - 1),
                  describe(shape_of(t)));
    }
    check_.shape(name, t, {}, {slots, p_.channels, t.shape[2]});
    return Sheets::of(t.data, t.dtype, stride_of(t, 0), stride_of(t, 1), stride_of(t, 2));
  }

  const Checker& check_;
  const Conv& conv_;
  const Params& batch_;
  ConvParams p_;
};

/// Fills in the batch of a convolution that has no recurrence to share one with.
class BatchReader {
 public:
  BatchReader(const Checker& check, const ConvArgs& args) : check_(check), args_(args) {}

  Params read() {
    read_sequences();
    read_slots();
    if (args_.checkpoints) read_checkpoints(*args_.checkpoints);
    if (args_.drafts) read_drafts(*args_.drafts);
    return p_;
  }

 private:
  void read_sequences() {
    const Tensor& x = args_.x;
    check_.floats("x", x);
    if (x.rank != 2 && x.rank != 3) {
      check_.fail("x", "shape [T, C] or [B, S, C]", describe(shape_of(x)));
    }
    p_.device = x.device;
    p_.tokens = count_of(check_, "x", x, x.rank - 1);
    std::int64_t sequences = x.rank == 3 ? x.shape[0] : 1;
    if (const std::optional<Tensor>& offsets = args_.offsets) {
      const std::int64_t size = std::max<std::int64_t>(offsets->shape[0], 1);
      p_.offsets = check_.indices("offsets", *offsets, size);
      sequences = size - 1;
    } else {
      p_.uniform_length = static_cast<int>(x.shape[x.rank - 2]);
    }
    if (sequences > kMaxCount / 2) {
      check_.fail(args_.offsets ? "offsets" : "x", "fewer than 2^30 sequences",
                  std::to_string(sequences));
    }
    p_.sequences = static_cast<int>(sequences);
  }

  void read_slots() {
    p_.null_slot = args_.null_slot;
    const bool writes = args_.conv.state && args_.update_state;
    refuse_unless(writes, "final_state_indices", args_.final_state_indices,
                  "when no state is written");
    const bool reads = args_.conv.state.has_value();
    refuse_unless(reads, "state_indices", args_.state_indices, "without a state");
    refuse_unless(reads, "has_initial_state", args_.has_initial_state, "without a state");
    if (!reads) return;

    p_.source.slots = args_.conv.state->shape[0];
    if (args_.state_indices) {
      p_.source.indices = check_.indices("state_indices", *args_.state_indices, p_.sequences);
    } else if (p_.source.slots < p_.sequences) {
      check_.fail("conv.state",
                  "a slot for each of " + std::to_string(p_.sequences) +
                      " sequences, or else state_indices",
                  std::to_string(p_.source.slots));
    }
    if (args_.has_initial_state) {
      p_.has_initial_state =
          check_.flags("has_initial_state", *args_.has_initial_state, p_.sequences);
    }
    if (writes) p_.target = p_.source;
    if (args_.final_state_indices) {
      p_.target.indices =
          check_.indices("final_state_indices", *args_.final_state_indices, p_.sequences);
    }
  }

  void read_checkpoints(const Checkpoints& checkpoints) {
    if (args_.drafts) check_.fail("checkpoints", "none with drafts", "some");
    refuse_unless(false, "checkpoints.pool", checkpoints.pool, "here, but conv.checkpoint_pool");
    p_.checkpoints.positions = table("checkpoints.positions", checkpoints.positions);
    p_.checkpoints.slots = table("checkpoints.slots", checkpoints.slots);
    check_.shape("checkpoints.slots", checkpoints.slots, shape_of(checkpoints.positions), {});
    const auto& pool = args_.conv.checkpoint_pool;
    p_.checkpoints.pool.slots = pool ? pool->shape[0] : p_.source.slots;
  }

  void read_drafts(const Drafts& drafts) {
    refuse_unless(false, "drafts.slots", drafts.slots, "here, but state_indices");
    refuse_unless(false, "drafts.states", drafts.states, "here, but conv.windows");
    refuse_unless(args_.conv.windows.has_value(), "drafts.rows", drafts.rows,
                  "without conv.windows");
    refuse_unless(!drafts.accepted, "drafts.parents", drafts.parents, "with drafts.accepted");
    if (drafts.parents) p_.drafts.parents = table("drafts.parents", *drafts.parents);
    if (drafts.accepted) {
      p_.drafts.accepted = check_.indices("drafts.accepted", *drafts.accepted, p_.sequences);
    }
  }

  void refuse_unless(bool allowed, const char* name, const std::optional<Tensor>& t,
                     const char* when) const {
    if (t && !allowed) check_.fail(name, std::string("none ") + when, "a tensor");
  }

  [[nodiscard]] Table table(const char* name, const Tensor& t) const {
    return read_table(check_, name, t, p_.sequences);
  }

  const Checker& check_;
  const ConvArgs& args_;
  Params p_;
};

/// `x` is a well-formed view.
NormParams read_norm(const Checker& check, const char* name, const Tensor& x, const Norm& norm,
                     const Tensor& out) {
  if (x.rank < 2 || x.rank > 4 || x.shape[x.rank - 1] < 1 || x.shape[x.rank - 1] > kMaxCount / 2) {
    check.fail(name, "shape [T, V], [T, heads, V] or [B, S, heads, V] with V from 1 to 2^30 - 1",
               describe(shape_of(x)));
  }
  const int token_axes = x.rank == 4 ? 2 : 1;
  const int head_axis = x.rank == 2 ? -1 : token_axes;
  const auto rows = [&](const char* own_name, const Tensor& t) -> Rows {
    check.floats(own_name, t);
    check.dtype(own_name, t, x.dtype);
    check.shape(own_name, t, shape_of(x), {});
    if (t.shape[t.rank - 1] > 1 && !is_empty(t) && t.strides[t.rank - 1] != 1) {
      check.fail(own_name, "a contiguous last axis", "strides " + describe(strides_of(t)));
    }
    return {t.data, token_stride(check, own_name, t, token_axes), stride_of(t, head_axis)};
  };
  NormParams p{.x = rows(name, x), .z = rows("norm.z", norm.z), .out = rows("out", out)};
  check.writable("out", out);
  if (count_of(check, name, x, x.rank - 1) > 0) {
    p.tokens = count_of(check, name, x, token_axes);
    p.heads = head_axis < 0 ? 1 : static_cast<int>(x.shape[head_axis]);
  }
  p.size = static_cast<int>(x.shape[x.rank - 1]);
  p.weight = read_vector(check, "norm.weight", norm.weight, p.size);
  p.dtype = x.dtype;
  p.activation = check.known("norm.activation", norm.activation, Activation::kSigmoid);
  p.eps = norm.eps;
  check.not_negative("norm.eps", p.eps);
  if (p.tokens > 0 && p.out.data == p.z.data)
    check.fail("out", "memory of its own", "that of norm.z");
  return p;
}

/// An output may be the input itself, but no other view of it.
void check_in_place(const Checker& check, const Tensor& x, const Tensor& out) {
  for (int axis = 0; axis < x.rank && x.data == out.data; ++axis) {
    if (stride_of(x, axis) == stride_of(out, axis)) continue;
    check.fail("out", "x's strides, as it shares x's memory", describe(strides_of(out)));
  }
}

Phase phase_of(const LayerArgs& args) {
  const Args& recurrence = args.recurrence;
  const Tensor& qkv = *recurrence.qkv;
  if (args.drafts) return Phase::kVerify;
  if (recurrence.offsets || recurrence.checkpoints) return Phase::kPrefill;
  const bool single =
      qkv.rank == 3 ? qkv.shape[1] == 1 : args.decodes > 0 && args.decodes == qkv.shape[0];
  return single ? Phase::kDecode : Phase::kPrefill;
}

Params read_recurrence(const LayerArgs& args, Phase phase) {
  if (phase == Phase::kPrefill) return validate_prefill(args.recurrence, kLayerName);
  if (phase == Phase::kDecode) return validate_decode(args.recurrence, kLayerName);
  Drafts drafts = *args.drafts;
  if (args.conv.windows && !drafts.states) drafts.rows.reset();  // They are the windows' alone.
  return validate_verify(args.recurrence, drafts, kLayerName);
}

void check_decodes(const Checker& check, const LayerArgs& args, const Params& p) {
  if (args.decodes == 0) return;
  const std::string got = std::to_string(args.decodes);
  if (args.drafts) check.fail("decodes", "0 with drafts", got);
  if (!args.recurrence.offsets) {
    if (args.decodes == p.tokens && p.uniform_length == 1) return;
    check.fail("decodes",
               "0 or all " + std::to_string(p.tokens) + " tokens as [N] or [N, 1], without offsets",
               got);
  }
  const int most = std::min(p.tokens, p.sequences);
  if (args.decodes < 0 || args.decodes > most) {
    check.fail("decodes", "0 to " + std::to_string(most), got);
  }
  if (args.recurrence.journal) check.fail("decodes", "0 with a journal and offsets", got);
}

}  // namespace

ConvCall validate_conv(const ConvArgs& args) {
  const Checker check = checker_for(kConvName, "x", args.x);
  ConvCall call{BatchReader(check, args).read()};
  ConvReader reader(check, args.conv, call.batch);
  call.conv = reader.read("x", args.x, args.drafts, args.checkpoints);
  check.floats("out", args.out);
  check.dtype("out", args.out, args.x.dtype);
  check.shape("out", args.out, shape_of(args.x), {});
  check.writable("out", args.out);
  check_in_place(check, args.x, args.out);
  if (args.drafts && args.drafts->parents && args.x.data == args.out.data && !is_empty(args.x)) {
    check.fail("out", "memory of its own, with drafts.parents", "that of x");
  }
  call.conv.out = reader.rows("out", args.out);
  return call;
}

NormParams validate_norm(const Tensor& x, const Norm& norm, const Tensor& out) {
  const Checker check = checker_for(kNormName, "x", x);
  check.floats("x", x);
  const NormParams p = read_norm(check, "x", x, norm, out);
  check_in_place(check, x, out);
  return p;
}

LayerParams validate_layer(const LayerArgs& args) {
  const Args& recurrence = args.recurrence;
  const Checker check = checker_for(kLayerName, "qkv", recurrence.qkv.value_or(Tensor{}));
  if (!recurrence.qkv) check.fail("qkv", "a tensor", "none");
  if (recurrence.final_state)
    check.fail("final_state", "none, but final_state_indices", "a tensor");

  LayerParams p{phase_of(args)};
  p.recurrence = read_recurrence(args, p.phase);
  check_decodes(check, args, p.recurrence);
  p.conv = ConvReader(check, args.conv, p.recurrence)
               .read("qkv", *recurrence.qkv, args.drafts, recurrence.checkpoints);
  const Rows& rows = p.recurrence.q;
  p.conv.x = Sheets::of(rows.data, p.recurrence.dtype,
                        p.recurrence.uniform_length * rows.token_stride, 1, rows.token_stride);
  // A verify can be padding to the convolution alone.
  p.conv.zeroes_padding = p.phase == Phase::kVerify;
  if (args.norm) p.norm = read_norm(check, "out", recurrence.out, *args.norm, recurrence.out);
  return p;
}

}  // namespace dropforge::gdn
