// Validated calls of the layer and its parts: what every backend takes. Strides count elements.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "dropforge/gdn_layer.h"
#include "gdn/params.h"

namespace dropforge::gdn {

constexpr int kMaxConvWidth = 8;

/// [sheets, channels, columns], which is how the convolution sees all its tensors. A sheet is a
/// batch row or a slot, and a column is a token or a tap. `data` is null when absent.
struct Sheets {
  void* data = nullptr;
  std::int64_t sheet_stride = 0;
  std::int64_t channel_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] DROPFORGE_HOST_DEVICE Sheets skip(std::int64_t elements) const {
    Sheets rest = *this;
    rest.data = static_cast<std::byte*>(data) + elements * (dtype == DType::kFloat32 ? 4 : 2);
    return rest;
  }
  /// The view that starts at this sheet and column.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Sheets from(std::int64_t sheet,
                                                  std::int64_t column = 0) const {
    return skip(sheet * sheet_stride + column * column_stride);
  }
  /// An element of the first sheet.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t at(int channel, int column = 0) const {
    return channel * channel_stride + column * column_stride;
  }
};

struct Windows {
  Sheets first;  ///< each row's window after token 0
  std::int64_t token_stride = 0;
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
  bool slot_is_in_drafts = false;  ///< in the first column of their slots
  bool zeroes_padding = true;      ///< the recurrence does not read those rows
};

struct NormParams {
  Rows x, z, out;
  Sheets weight;           ///< absent: no norm
  std::uint32_t rows = 0;  ///< tokens times heads
  std::uint32_t heads = 1;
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
