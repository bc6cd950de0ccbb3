// A validated Gated DeltaNet call: what every backend takes. Strides count elements.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "dropforge/gdn.h"

namespace dropforge::gdn {

constexpr int kMaxHeadSize = 256;

/// [tokens, heads, size] in the call's dtype, with a contiguous last axis.
struct Rows {
  void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
};

/// [tokens, value heads], or [value heads] with no token stride. `data` is null when absent.
struct Gate {
  const void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  DType dtype = DType::kFloat32;
  bool per_key = false;  ///< a contiguous axis of K follows the heads
};

/// The element of a gate that applies to one key.
DROPFORGE_HOST_DEVICE std::int64_t gate_index(const Gate& gate, int token, int head, int key) {
  return token * gate.token_stride + head * gate.head_stride + (gate.per_key ? key : 0);
}

/// [slots, value heads, V, K]; value_stride or key_stride is 1. `data` is null when absent.
struct Pool {
  void* data = nullptr;
  std::int64_t slots = 0;
  std::int64_t slot_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t value_stride = 0;
  std::int64_t key_stride = 0;
  Indices indices;  ///< absent: sequence n has slot n
  DType dtype = DType::kFloat32;
};

/// The stride of whichever of a state's two axes is not contiguous.
inline std::int64_t line_stride(const Pool& pool) {
  return pool.key_stride == 1 ? pool.value_stride : pool.key_stride;
}

/// [rows, capacity, heads] of a journal, and any last axis after them contiguous.
struct Entries {
  float* data = nullptr;
  std::int64_t sequence_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  /// `step` counts from the sequence's first token.
  [[nodiscard]] DROPFORGE_HOST_DEVICE float* at(std::int64_t row, int step, int head) const {
    return data + row * sequence_stride + step * token_stride + head * head_stride;
  }
};

struct JournalView {
  Entries decay, k, u;
  Indices counts;
  int capacity = 0;  ///< 0 when there is no journal
  int group = 1;     ///< how many value heads share one of k's heads
  Indices rows;
  std::int64_t row_count = 0;
  bool log_decay = false;

  /// In range wherever count() is not 0.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t row(int sequence) const {
    return rows.at(sequence, sequence);
  }

  /// How many of a sequence's tokens are recorded, if it has that many.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int count(int sequence) const {
    const std::int64_t asked = counts.at(sequence, capacity);
    const std::int64_t place = row(sequence);
    if (place < 0 || place >= row_count) return 0;
    return asked < 0 ? 0 : asked < capacity ? static_cast<int>(asked) : capacity;
  }
};

/// [sequences, columns] integers.
struct Table {
  Indices cells;  ///< with a stride of 1
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  int columns = 0;  ///< 0 when there is no table

  /// `absent` for a column that the table does not have.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t at(int sequence, std::int64_t column,
                                                      std::int64_t absent) const {
    if (column < 0 || column >= columns) return absent;
    return cells.at(sequence * row_stride + column * column_stride, absent);
  }
};

/// Read it through checkpoints.h.
struct CheckpointsView {
  Table positions, slots;
  Pool pool;
};

constexpr int kMaxTreeTokens = 64;

/// Read it through drafts.h.
struct DraftsView {
  Table slots, parents;
  Indices accepted;
  /// Where each token's state goes. For Drafts::states, [row, t] is slot row * row_step +
  /// t * token_step of it.
  Pool pool;
  Indices rows;
  std::int64_t row_count = 0;
  std::int64_t row_step = 0;
  std::int64_t token_step = 0;
  int row_tokens = 0;
};

/// For commit, only the pools, the sizes, g.per_key, the journal and the drafts are set.
struct Params {
  Rows q, k, v, out;
  Gate g, beta, a_log, dt_bias;
  Pool source;  ///< initial states
  Pool target;  ///< final states; a copy of `source` for an update in place
  Indices has_initial_state;
  Indices offsets;
  std::int64_t null_slot = -1;

  int tokens = 0;
  int sequences = 0;
  int uniform_length = 0;  ///< every sequence's length when there are no offsets; 1 in decode
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;

  float scale = 1.0F;
  float l2_norm_eps = 0.0F;
  float lower_bound = 0.0F;
  bool l2_norm = false;
  DecayForm decay_form = DecayForm::kLog;
  BetaForm beta_form = BetaForm::kLinear;
  DType dtype = DType::kBFloat16;
  UpdateRule update_rule = UpdateRule::kDelta;
  Backend backend = Backend::kAuto;
  bool batch_invariant = false;
  Device device;
  JournalView journal;
  CheckpointsView checkpoints;
  DraftsView drafts;
};

DROPFORGE_HOST_DEVICE bool has_checkpoints(const Params& p) {
  return p.checkpoints.positions.columns > 0;
}

DROPFORGE_HOST_DEVICE bool has_drafts(const Params& p) {
  const DraftsView& drafts = p.drafts;
  return drafts.pool.data != nullptr || drafts.accepted.data != nullptr ||
         drafts.parents.columns > 0;
}

/// Whether a call is the delta rule with one decay a head and no journal.
inline bool has_plain_tokens(const Params& p) {
  return p.update_rule == UpdateRule::kDelta && !p.g.per_key && p.journal.capacity == 0;
}

/// Whether, besides, it runs its tokens in order and saves only final states.
inline bool is_plain(const Params& p) {
  return has_plain_tokens(p) && !has_checkpoints(p) && !has_drafts(p);
}

}  // namespace dropforge::gdn
