#include "gdn/layer/plan.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/dtype.h"
#include "gdn/plan.h"

namespace dropforge::gdn {
namespace {

void* skip(const void* data, DType dtype, std::int64_t elements) {
  if (data == nullptr) return nullptr;
  return static_cast<std::byte*>(const_cast<void*>(data)) + elements * dtype_size(dtype);
}

void drop_first(Indices& indices, std::int64_t count) {
  indices.data = skip(indices.data, indices.dtype, count * indices.stride);
}

/// Without indices a sequence's slot is its number, so the pools lose their first slots.
void drop_first(Pool& pool, Sheets& histories, int count) {
  if (pool.indices.data != nullptr) return drop_first(pool.indices, count);
  if (pool.data == nullptr) return;
  pool.data = skip(pool.data, pool.dtype, count * pool.slot_stride);
  pool.slots -= count;
  histories = histories.from(count);
}

LayerParams first_sequences(LayerParams p, int count) {
  p.phase = Phase::kDecode;
  Params& batch = p.recurrence;
  batch.tokens = batch.sequences = count;
  batch.uniform_length = 1;
  batch.offsets = {};
  batch.checkpoints = {};
  p.conv.x.sheet_bytes = p.conv.x.column_bytes;
  p.norm.tokens = std::min(p.norm.tokens, count);
  return p;
}

LayerParams without_first_sequences(LayerParams p, int count) {
  Params& batch = p.recurrence;
  batch.sequences -= count;
  drop_first(batch.offsets, count);
  drop_first(batch.has_initial_state, count);
  drop_first(batch.source, p.conv.source, count);
  drop_first(batch.target, p.conv.target, count);
  for (Table* table : {&batch.checkpoints.positions, &batch.checkpoints.slots}) {
    drop_first(table->cells, count * table->row_stride);
  }
  p.norm.tokens = std::max(p.norm.tokens - count, 0);
  for (Rows* rows : {&p.norm.x, &p.norm.z, &p.norm.out}) {
    rows->data = skip(rows->data, p.norm.dtype, count * rows->token_stride);
  }
  return p;
}

constexpr int kVectorBytes = 16;

/// Whether a tensor with these strides, in bytes, can be moved `bytes` at a time.
bool movable(const void* data, int bytes, std::initializer_list<std::int64_t> strides) {
  return reinterpret_cast<std::uintptr_t>(data) % bytes == 0 &&
         std::ranges::all_of(strides, [&](std::int64_t stride) { return stride % bytes == 0; });
}

/// Whether a channel's taps can be fetched in one access.
bool has_tuned_filter(const ConvParams& p) {
  const Sheets& weight = p.weight;
  return p.width == kTunedConvWidth && weight.column_bytes == weight.element_bytes &&
         movable(weight.data, p.width * weight.element_bytes, {weight.channel_bytes});
}

}  // namespace

Phases split(const LayerParams& p, int decodes) {
  const Params& batch = p.recurrence;
  if (batch.tokens == 0 && batch.sequences == 0) return {};
  if (p.phase == Phase::kDecode) return {.decodes = p};
  if (decodes == 0) return {.rest = p};
  if (decodes == batch.tokens && decodes == batch.sequences) {
    return {.decodes = first_sequences(p, decodes)};
  }
  return {without_first_sequences(p, decodes), first_sequences(p, decodes)};
}

std::size_t staging_bytes(const LayerParams& p) {
  const std::size_t row = p.conv.channels * std::size_t{1} * dtype_size(p.recurrence.dtype);
  return ceil_div(p.recurrence.tokens * row, kStagingAlignment) * kStagingAlignment;
}

LayerParams stage(LayerParams p, void* staging) {
  Params& r = p.recurrence;
  const std::int64_t row = p.conv.channels;
  const std::int64_t keys = std::int64_t{r.key_heads} * r.key_size;
  p.conv.out = Sheets::of(staging, r.dtype, r.uniform_length * row, 1, row);
  r.q = {staging, row, r.key_size};
  r.k = {skip(staging, r.dtype, keys), row, r.key_size};
  r.v = {skip(staging, r.dtype, 2 * keys), row, r.value_size};
  return p;
}

bool has_conv_body(const Params& batch, const ConvParams& p) {
  const int longest = batch.offsets.data != nullptr ? batch.tokens : batch.uniform_length;
  return batch.sequences > 0 && longest > kShortTokens && p.x.data != p.out.data && !p.verifies;
}

bool has_one_narrow_dtype(const ConvParams& p) {
  const auto others = {p.weight, p.bias, p.source, p.checkpoints, p.windows.first};
  return p.x.element_bytes == 2 && std::ranges::all_of(others, [&](const Sheets& other) {
           return !other.exists() || other.dtype == p.x.dtype;
         });
}

bool fits_vector_conv(const ConvParams& p) {
  const auto fits = [&](const Sheets& x) {
    return x.element_bytes == 2 && x.channel_bytes == 2 &&
           movable(x.data, kVectorBytes,
                   {x.sheet_bytes, x.column_bytes, p.channels * x.channel_bytes});
  };
  return has_tuned_filter(p) && fits(p.x) && fits(p.out);
}

bool fits_vector_norm(const NormParams& p) {
  const auto fits = [&](const Rows& rows) {
    return movable(rows.data, kVectorBytes,
                   {2 * rows.token_stride, 2 * rows.head_stride, 2 * p.size});
  };
  return dtype_size(p.dtype) == 2 && p.size <= kMaxHeadSize && fits(p.x) && fits(p.z) &&
         fits(p.out);
}

bool fits_fused_decode(const LayerParams& p, const DeviceFacts& device) {
  const Params& r = p.recurrence;
  return p.phase == Phase::kDecode && device.compute_capability == 90 && has_tuned_filter(p.conv) &&
         fits_decode(stage(p, nullptr).recurrence) &&
         r.value_heads / r.key_heads <= kMaxClusterBlocks / kFusedBlocksPerHead;
}

}  // namespace dropforge::gdn
