// Describes a Gated DeltaNet test case. Every member has a plain default, so a case names only
// what it is about.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dropforge/gdn.h"

namespace dropforge::test {

using gdn::BetaForm;
using gdn::DecayForm;
using gdn::UpdateRule;
using Integers = std::vector<std::int64_t>;
using IntegerRows = std::vector<Integers>;  ///< one for each sequence, all of one length

constexpr DType kF32 = DType::kFloat32;
constexpr DType kF16 = DType::kFloat16;
constexpr DType kBF16 = DType::kBFloat16;

enum class Call : std::uint8_t {
  kPrefill,       ///< [T] with offsets
  kPrefillOne,    ///< [T], all one sequence
  kPrefillBatch,  ///< [B, S]
  kDecode,        ///< [N]
  kDecodeBatch,   ///< [N, 1]
  kVerify,        ///< [T] with offsets
  kVerifyBatch,   ///< [B, S]
};

enum class RowLayout : std::uint8_t {
  kDense,
  kPacked,     ///< qkv, with a gap after each token
  kStrided,    ///< gaps after each head and each token
  kHeadMajor,  ///< [heads, tokens, size] in memory
  kUnaligned,  ///< odd addresses and strides
  kPackedUnaligned,
};

enum class GateLayout : std::uint8_t {
  kDense,
  kHalves,       ///< g and beta are the halves of one [T, 2 HV] tensor
  kInterleaved,  ///< they are its even and odd columns
  kHeadMajor,
};

struct Heads {
  int key = 1;
  int value = 2;
  int key_size = 128;
  int value_size = 128;
};

struct GateSpec {
  std::optional<DecayForm> decay = DecayForm::kLog;
  std::optional<BetaForm> beta = BetaForm::kLinear;
  GateLayout layout = GateLayout::kDense;
  DType dtype = kF32;               ///< of g, and of beta unless it has its own
  std::optional<DType> beta_dtype;  ///< only in layouts where the two are apart
  DType a_log_dtype = kF32;
  std::optional<DType> dt_bias_dtype = kF32;
  /// Head h's log decay is about -rate * (0.001, 0.01, 0.1, 1)[h % 4] a token.
  float rate = 1.0F;
  float max_beta = 1.0F;  ///< when beta is linear
  bool per_key = false;   ///< g, which is then a tensor of its own
  bool dt_bias_per_key = false;
  float lower_bound = -5.0F;
};

/// Errors in a carried state last for hundreds of tokens,
constexpr GateSpec kSlowDecay{.rate = 0.01F};
/// and for thousands when little is overwritten either.
constexpr GateSpec kLongMemory{.rate = 0.01F, .max_beta = 0.04F};

struct PoolSpec {
  DType dtype = kF32;
  bool keys_last = true;  ///< [V, K] in memory, or else [K, V]
  int slots = 0;          ///< at least; there is always one for each sequence
  int gap = 0;            ///< elements after each head and each slot
  int line_gap = 0;       ///< elements after each contiguous run
};

struct JournalSpec {
  int capacity = 4;
  Integers counts;  ///< passed unless it is empty
  /// The three tensors lie side by side in one row for each sequence, as in ONNX Runtime.
  bool packed = false;
  Integers rows;  ///< passed unless it is empty, and then there are two rows for each sequence
  bool log_decay = false;
  bool repeats_keys = false;  ///< k has the value heads
};

struct CheckpointSpec {
  IntegerRows positions;
  IntegerRows slots;
  std::optional<PoolSpec> pool;
};

/// Each list is passed unless it is empty.
struct DraftSpec {
  IntegerRows slots;
  Integers accepted;
  std::optional<PoolSpec> states;  ///< whose `slots` counts rows
  int row_tokens = 4;
  Integers rows;
  IntegerRows parents;
};

struct Spec {
  Call call = Call::kPrefill;
  std::vector<int> lengths;  ///< in decode, ones
  Heads heads;
  DType dtype = kBF16;
  RowLayout rows = RowLayout::kDense;
  GateSpec gates;

  std::optional<PoolSpec> state = PoolSpec{};
  std::optional<PoolSpec> final_state;
  // Each is passed unless it is empty.
  Integers offsets;  ///< in place of those that `lengths` gives, which then sets only T
  Integers state_indices;
  Integers has_initial_state;
  Integers final_state_indices;
  DType index_dtype = DType::kInt32;
  int index_stride = 1;
  std::int64_t null_slot = -1;
  bool update_state = true;
  UpdateRule update_rule = UpdateRule::kDelta;
  std::optional<JournalSpec> journal;
  bool batch_invariant = false;
  std::optional<CheckpointSpec> checkpoints;
  DraftSpec drafts;

  bool l2_norm = false;  ///< without it, q and k come as unit vectors
  float l2_norm_eps = 1e-6F;
  std::optional<float> scale;
  float key_correlation = 0.0F;  ///< the cosine between any two keys of a head
  std::uint64_t seed = 1;

  [[nodiscard]] bool decodes() const { return call == Call::kDecode || call == Call::kDecodeBatch; }
  [[nodiscard]] bool verifies() const {
    return call == Call::kVerify || call == Call::kVerifyBatch;
  }
  [[nodiscard]] bool prefills() const { return !decodes() && !verifies(); }
  [[nodiscard]] const char* op() const {
    return decodes() ? "decode" : verifies() ? "verify" : "prefill";
  }
};

inline std::vector<int> repeated(int count, int length) { return std::vector<int>(count, length); }

}  // namespace dropforge::test
