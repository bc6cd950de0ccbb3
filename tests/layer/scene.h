// Seeded calls of the convolution and the layer, on tensors as untidy as an engine's.
#pragma once

#include <cstdint>
#include <vector>

#include "dropforge/gdn_layer.h"
#include "support/array.h"
#include "support/random.h"

namespace dropforge::test::layer {

using gdn::Activation;
using Integers = std::vector<std::int64_t>;

enum class Mode : std::uint8_t {
  kPlain,
  kCheckpoints,     ///< into the state pools
  kOwnCheckpoints,  ///< into pools of their own
  kAccepted,        ///< vLLM's verify
  kWindows,         ///< SGLang's, for a chain, with windows that overlap
  kTree,            ///< SGLang's, for a tree
};

struct Spec {
  std::uint64_t seed = 1;
  std::vector<int> lengths = {70, 0, 1, 2, 5};
  bool packed = true;  ///< by offsets; otherwise [B, S], and the lengths are equal
  int spare_rows = 0;  ///< after the last sequence, and as many before the first if it is no decode
  int decodes = 0;
  Mode mode = Mode::kPlain;

  int key_heads = 2;
  int value_heads = 4;
  int key_size = 128;
  int value_size = 128;
  int width = 4;

  DType dtype = DType::kBFloat16;
  DType weight_dtype = DType::kBFloat16;
  DType history_dtype = DType::kBFloat16;
  DType state_dtype = DType::kFloat32;
  DType index_dtype = DType::kInt32;
  int slack = 0;               ///< elements between rows, and before each tensor
  bool tokens_last = false;    ///< x is stored [B, C, S]
  bool channels_last = false;  ///< histories are stored [slots, L, C]
  bool values_last = false;    ///< states are stored [K, V]

  bool bias = false;
  Activation activation = Activation::kSilu;
  bool norm = true;
  Activation norm_activation = Activation::kSilu;
  bool per_key = false;
  bool indexed = true;
  bool flags = false;  ///< some sequences have no initial state
  bool moves = false;  ///< final states go to other slots
  bool update_state = true;
  bool in_place = false;  ///< the convolution alone
  std::int64_t null_slot = -1;
  bool nonsense = false;  ///< about one entry in five of each index tensor

  [[nodiscard]] int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  [[nodiscard]] bool verifies() const { return mode >= Mode::kAccepted; }
};

/// A Spec with every choice made by the seed. Sizes are small unless `tuned`.
Spec random_spec(std::uint64_t seed, bool tuned);

/// [sequences, columns] integers. A vector has no columns.
struct Table {
  Array array;
  int columns = 0;
  Integers values;

  explicit operator bool() const { return static_cast<bool>(array); }
  [[nodiscard]] std::int64_t at(int n, int column = 0) const {
    return values.at(n * std::max(columns, 1) + column);
  }
  [[nodiscard]] std::optional<Tensor> on_device() const;
};

/// The tensors of a call. Two scenes of one Spec hold the same values.
struct Scene {
  Scene(const Spec& described, Target target);

  [[nodiscard]] gdn::ConvArgs conv_args() const;
  [[nodiscard]] gdn::LayerArgs layer_args() const;
  void upload() const;
  void download() const;
  [[nodiscard]] std::vector<const Array*> arrays() const;

  /// The index of a token and channel in `x` or `convolved`.
  [[nodiscard]] Array::Index place(int token, int channel) const;

  Spec spec;
  Device device;
  Backend backend;
  int tokens = 0;
  int sequences = 0;
  int longest = 0;
  int slots = 0;

  Array x, convolved, weight, bias, histories, windows, saved_histories;
  Array g, beta, a_log, dt_bias, states, draft_states, saved_states, z, norm_weight, out;
  Table offsets, indices, flags, final_indices;
  Table positions, checkpoint_slots, draft_slots, accepted, rows, parents;

 private:
  void make_rows();
  void make_pools();
  void make_tables();
  Array make(DType dtype, const Integers& shape, const std::vector<int>& order, float spread,
             int slack);
  Table make_table(Integers values, int columns, const Integers& nonsense);
  [[nodiscard]] std::optional<Tensor> by_tokens(const Array& array) const;

  Random random_;
};

}  // namespace dropforge::test::layer
