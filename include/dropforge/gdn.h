// Gated DeltaNet. For each value head, with S its [V, K] state, token by token:
//
//   S <- decay * S      u = beta * (v - S k)      S <- S + u k^T      out = scale * S q
//
// Value head j reads query and key head j / (HV / H).
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "dropforge/tensor.h"

namespace dropforge::gdn {

/// How `g` gives the decay.
enum class DecayForm : std::uint8_t {
  kLog,      ///< exp(g)
  kLinear,   ///< g, which is not negative
  kRaw,      ///< exp(-exp(a_log) * softplus(g + dt_bias))
  kBounded,  ///< exp(lower_bound * sigmoid(exp(a_log) * (g + dt_bias)))
};

/// How `beta` gives the write strength.
enum class BetaForm : std::uint8_t {
  kLinear,        ///< beta
  kSigmoid,       ///< sigmoid(beta)
  kTwiceSigmoid,  ///< 2 * sigmoid(beta)
};

/// What a token writes to the state.
enum class UpdateRule : std::uint8_t {
  kDelta,     ///< u = beta * (v - S k)
  kAdditive,  ///< u = beta * v, as in plain and gated linear attention
};

/// What each sequence's first C tokens did, in fp32. From the initial state, S <- decay * S + u k^T
/// gives the state after any of them. Entries of padding, or past a sequence's count or length, are
/// not written. Strides are free, except that an axis of keys or values is contiguous.
struct Journal {
  Tensor decay;                  ///< [N, C, HV], or [N, C, HV, K] if g is per key
  Tensor k;                      ///< [N, C, H, K] or [N, C, HV, K], after any normalising
  Tensor u;                      ///< [N, C, HV, V]
  std::optional<Tensor> counts;  ///< [N] int32 or int64, clamped to [0, C]; by default C
  /// [N] int32 or int64: each sequence's row of decay, k and u, which may then have any number of
  /// rows. A sequence whose row is out of range has a count of 0.
  std::optional<Tensor> rows;
  bool log_decay = false;  ///< whether `decay` holds logarithms
};

/// States from inside a prefill, for a prefix cache. An entry is skipped if its slot is out of
/// range or null_slot, if its position is out of range, or if that is not above those that the row
/// has saved already. A checkpoint's slot must be one that the call does not otherwise read or
/// write.
struct Checkpoints {
  /// [N, C] int32 or int64, rising: after how many of the sequence's tokens, from 0 to all.
  Tensor positions;
  Tensor slots;                ///< [N, C] int32 or int64: where each state goes
  std::optional<Tensor> pool;  ///< laid out by the rules for `state`, which is the default
};

/// The arguments of prefill, decode and verify, all on one device.
///
/// `tokens` is one axis [T], or two axes [B, S] that one stride can walk. N counts sequences.
/// Token and head strides are free; the last axis of q, k, v, qkv and out is contiguous. What is
/// written must not overlap what is read, except that final_state may be state itself.
struct Args {
  // Give q, k and v, or else qkv. They and out share one floating dtype. K, V <= 256.
  std::optional<Tensor> q;  ///< [tokens, H, K]
  std::optional<Tensor> k;  ///< [tokens, H, K]
  std::optional<Tensor> v;  ///< [tokens, HV, V], HV a multiple of H
  /// [tokens, 2 H K + HV V]: the q heads, the k heads, the v heads. Needs a state, which gives K.
  std::optional<Tensor> qkv;
  /// [tokens, HV, V]. Rows of padding, and rows that no sequence covers, become zero.
  Tensor out;

  // Each gate has any floating dtype and any strides, except that an axis of keys is contiguous.
  /// [tokens, HV], or [tokens, HV, K] to decay each column of S apart. Without it nothing decays.
  std::optional<Tensor> g;
  std::optional<Tensor> beta;   ///< [tokens, HV]; without it beta is 1
  std::optional<Tensor> a_log;  ///< [HV], exactly when decay_form is kRaw or kBounded
  /// [HV], or [HV, K] if g is per key. Only with a_log; without it 0.
  std::optional<Tensor> dt_bias;

  /// Not in decode: [N + 1] int32 or int64, sequence n being tokens [offsets[n], offsets[n + 1]).
  /// A sequence is padding if either end is outside [0, T] or below an earlier offset that is
  /// inside. Without offsets, [T] is one sequence and [B, S] is B of them.
  std::optional<Tensor> offsets;

  /// [slots, HV, V, K] of any floating dtype, with any slot and head stride and either of the last
  /// two axes contiguous: pass a [K, V] pool as `pool.transposed()`. Without it all start from 0.
  std::optional<Tensor> state;
  /// [N] int32 or int64: each sequence's slot, by default its own number. A sequence whose slot is
  /// out of range or is null_slot is padding, and touches no state.
  std::optional<Tensor> state_indices;
  /// [N] bool. Where it is false the sequence starts from zero and its slot is not read.
  std::optional<Tensor> has_initial_state;
  /// Where final states go in place of `state`, under the same rules; its dtype and layout are
  /// its own. An empty sequence's final state is its initial one.
  std::optional<Tensor> final_state;
  /// [N] int32 or int64: the slot to write; one that is out of range or null_slot is skipped. By
  /// default, the sequence's own number in final_state, or else the slot that was read. No two
  /// sequences may write one slot, and none may write a slot that another reads.
  std::optional<Tensor> final_state_indices;

  DecayForm decay_form = DecayForm::kLog;
  float lower_bound = -5.0F;  ///< of the log decay, when decay_form is kBounded
  BetaForm beta_form = BetaForm::kLinear;
  UpdateRule update_rule = UpdateRule::kDelta;
  std::optional<float> scale;  ///< by default K^-0.5
  bool l2_norm = false;        ///< divide each q and k by sqrt(its sum of squares + l2_norm_eps)
  float l2_norm_eps = 1e-6F;
  bool update_state = true;     ///< whether `state` is written when there is no final_state
  std::int64_t null_slot = -1;  ///< an index in range that also marks padding: 0 in vLLM
  /// Whether a sequence's bits must not depend on its batch mates, its place among them or their
  /// number. It can slow prefill on CUDA; the CPU and the tuned decode always keep to it.
  bool batch_invariant = false;
  std::optional<Journal> journal;
  std::optional<Checkpoints> checkpoints;  ///< prefill only
  Backend backend = Backend::kAuto;
};

/// What verify keeps of each token, and how the tokens descend from one another. Tokens count from
/// their sequence's first. Each table is int32 or int64 and has its own C; a token past that is not
/// saved, or follows the one before it.
struct Drafts {
  /// [N, C]: the state after token t goes to this slot of `state`, unless that is out of range or
  /// null_slot. It may be the slot that the sequence starts from.
  std::optional<Tensor> slots;
  /// [N]: the sequence starts from slots[n, accepted[n] - 1], and is padding if that is no slot.
  /// It replaces state_indices, has_initial_state and the update of `state` in place.
  std::optional<Tensor> accepted;
  /// [rows, C, HV, V, K], in place of `slots`: the state after token t goes to [rows[n], t]. The
  /// last three axes follow the rules for `state`.
  std::optional<Tensor> states;
  /// [N]: by default the sequence's own number. A row that is out of range is skipped.
  std::optional<Tensor> rows;
  /// [N, C] with C <= 64, and not with `slots`: token t starts from the state after this one, or
  /// from the initial state if it is not in [0, t).
  std::optional<Tensor> parents;
};

/// The arguments of commit. Those that Args has too mean the same here.
struct CommitArgs {
  Journal journal;  ///< as verify left it
  /// [N] int32 or int64: the state becomes that after token accepted[n] - 1, or the initial one for
  /// 0. A sequence is padding if this is negative or above its count in the journal.
  Tensor accepted;
  Tensor state;  ///< as verify found it
  std::optional<Tensor> state_indices;
  std::optional<Tensor> has_initial_state;
  std::optional<Tensor> final_state;
  std::optional<Tensor> final_state_indices;
  std::optional<Tensor> parents;  ///< as in Drafts: only that token's ancestors are replayed
  std::int64_t null_slot = -1;
  Backend backend = Backend::kAuto;
};

/// The scratch that a prefill needs, whatever its tensors contain. A smaller batch can need more
/// than a larger one, but none needs more than its q, k and v, 48 bytes a sequence and 8 MiB.
/// If g is per key, add g, and 600 bytes for each sequence and each entry of the checkpoints.
std::size_t workspace_bytes(const Args& args);

/// Runs N sequences of any lengths.
void prefill(const Args& args, Workspace workspace = {}, Stream stream = nullptr);

/// Advances N sequences by one token each; `tokens` is [N] or [N, 1].
void decode(const Args& args, Stream stream = nullptr);

/// Advances N sequences by a few tokens each, given as in prefill, with decode's arithmetic. The
/// state after a sequence's last token is its final one: to leave the pool as it was, for `states`
/// or a journal, turn update_state off.
void verify(const Args& args, const Drafts& drafts = {}, Stream stream = nullptr);

/// Replays the accepted tokens of a journal into the pool.
void commit(const CommitArgs& args, Stream stream = nullptr);

}  // namespace dropforge::gdn
