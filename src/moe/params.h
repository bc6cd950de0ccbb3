// Validated calls, as every backend sees them.
#pragma once

#include <cstdint>

#include "core/choices.h"
#include "core/host_device.h"
#include "core/indices.h"
#include "dropforge/moe.h"

namespace dropforge::moe {

constexpr float kLeastSum = 1e-20F;  ///< added to the weights' sum

/// A matrix, or a vector as its one row.
struct Table {
  void* data = nullptr;  ///< null when the argument is absent
  DType dtype = DType::kFloat32;
  int rows = 0;
  int columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] constexpr std::int64_t index(int row, int column) const {
    return row * row_stride + column * column_stride;
  }
  template <class T>
  [[nodiscard]] constexpr T& at(int row, int column) const {
    return static_cast<T*>(data)[index(row, column)];
  }
};

struct RouteParams {
  Table logits;
  Table bias;
  Table shared_logits;
  Table weights;
  Table ids;
  Indices is_padding;
  Score score = Score::kSoftmax;
  int top_k = 0;  ///< A further column of `ids` is the shared expert's.
  int groups = 1;
  int top_groups = 1;
  int group_size = 0;
  bool renormalize = false;
  float scale = 1.0F;
  float shared_weight = 0.0F;
};

struct AlignParams {
  Table ids;
  Table slots;
  Table block_experts;
  Table kept;
  int* total = nullptr;
  Indices expert_map;
  int experts = 0;
  int block_size = 0;
  bool drop_absent = false;  ///< only with a map

  [[nodiscard]] constexpr int slot_count() const { return ids.rows * ids.columns; }

  [[nodiscard]] constexpr bool has_even_strides() const {
    return ids.row_stride == ids.columns * ids.column_stride;
  }

  [[nodiscard]] constexpr std::int64_t index_of(int slot) const {
    const int row = has_even_strides() ? 0 : slot / ids.columns;
    return ids.index(row, slot - row * ids.columns);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t id_of(int slot) const {
    return Indices{ids.data, 1, ids.dtype}.at(index_of(slot), kNoExpert);
  }

  /// What a slot with this id sorts by, or kNoExpert.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int key_of(std::int64_t id) const {
    const int expert = checked(id);
    return drop_absent && expert != kNoExpert ? mapped(expert) : expert;
  }

  DROPFORGE_HOST_DEVICE void note_kept(int slot, int key) const {
    if (kept.data != nullptr) kept.at<int>(0, slot) = key != kNoExpert ? slot : -1;
  }

  /// What `block_experts` says of a key's blocks.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int label_of(int key) const {
    return drop_absent ? key : mapped(key);
  }

 private:
  [[nodiscard]] constexpr int checked(std::int64_t id) const {
    return id >= 0 && id < experts ? static_cast<int>(id) : kNoExpert;
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE int mapped(int expert) const {
    return checked(expert_map.at(expert, expert));
  }
};

}  // namespace dropforge::moe
