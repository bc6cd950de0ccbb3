// Validated calls of the layer and its parts: what every backend takes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"
#include "dropforge/gdn_layer.h"
#include "gdn/params.h"

namespace dropforge::gdn {

constexpr int kMaxConvWidth = 8;

/// [sheets, channels, columns], which is how the convolution sees all its tensors. A sheet is a
/// batch row or a slot, and a column is a token or a tap. Strides count bytes, so that finding an
/// element does not depend on the dtype.
struct Sheets {
  std::byte* data = nullptr;
  std::int64_t sheet_bytes = 0;
  std::int64_t channel_bytes = 0;
  std::int64_t column_bytes = 0;
  int element_bytes = 0;  ///< 0 when the tensor is absent
  DType dtype = DType::kFloat32;

  /// From strides that count elements.
  static Sheets of(void* data, DType dtype, std::int64_t sheet, std::int64_t channel,
                   std::int64_t column) {
    const int size = dtype_size(dtype);
    return {
        static_cast<std::byte*>(data), sheet * size, channel * size, column * size, size, dtype};
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool exists() const { return element_bytes != 0; }

  /// The view that starts at this sheet and column.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Sheets from(std::int64_t sheet, int column = 0) const {
    Sheets rest = *this;
    rest.data += sheet * sheet_bytes + column * column_bytes;
    return rest;
  }

  /// An element of the first sheet.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::byte* at(int channel, int column = 0) const {
    return data + channel * channel_bytes + column * column_bytes;
  }
};

struct Windows {
  Sheets first;  ///< each row's window after token 0
  std::int64_t token_bytes = 0;
  Indices rows;
  std::int64_t row_count = 0;
  int tokens = 0;  ///< in a row; 0 when there are no windows
};

/// The convolution of a batch. A Params says which tokens and slots its sequences have.
struct ConvParams {
  Sheets x, out;  ///< a sheet for each sequence, or with offsets one for all
  Sheets weight, bias;
  Sheets source, target;  ///< both are the state
  Sheets checkpoints;
  Windows windows;
  int channels = 0;
  int width = 0;
  int state_columns = 0;
  Activation activation = Activation::kSilu;
  bool verifies = false;
  bool slot_is_in_drafts = false;  ///< in the first column of their slots
  bool zeroes_padding = true;      ///< the recurrence does not read those rows
};

struct NormParams {
  Rows x, z, out;
  Sheets weight;
  int tokens = 0;  ///< 0 also when a layer has no norm
  int heads = 0;
  int size = 0;
  float eps = 0.0F;
  Activation activation = Activation::kSilu;
  DType dtype = DType::kBFloat16;
};

struct ConvCall {
  Params batch;  ///< with only what sequence.h, drafts.h and checkpoints.h read
  ConvParams conv;
};

enum class Phase : std::uint8_t { kPrefill, kDecode, kVerify };

/// The sequences of a layer's call that are in one phase. Until `stage` gives the convolution an
/// output, the recurrence's q, k and v are the raw ones.
struct LayerParams {
  Phase phase = Phase::kPrefill;
  Params recurrence;
  ConvParams conv;
  NormParams norm;
};

}  // namespace dropforge::gdn
