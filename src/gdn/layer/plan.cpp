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
  histories.data = skip(histories.data, histories.dtype, count * histories.sheet_stride);
}

LayerParams first_sequences(LayerParams p, int count) {
  p.phase = Phase::kDecode;
  Params& batch = p.recurrence;
  batch.tokens = batch.sequences = count;
  batch.uniform_length = 1;
  batch.offsets = {};
  batch.checkpoints = {};
  p.conv.x.sheet_stride = p.conv.x.column_stride;
  p.norm.rows = p.norm.rows == 0 ? 0 : count * p.norm.heads;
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
  if (p.norm.rows == 0) return p;
  p.norm.rows -= count * p.norm.heads;
  for (Rows* rows : {&p.norm.x, &p.norm.z, &p.norm.out}) {
    rows->data = skip(rows->data, p.norm.dtype, count * rows->token_stride);
  }
  return p;
}

/// Whether a tensor can be moved `count` elements at a time.
bool movable(const void* data, DType dtype, int count,
             std::initializer_list<std::int64_t> strides) {
  return reinterpret_cast<std::uintptr_t>(data) % (count * dtype_size(dtype)) == 0 &&
         std::ranges::all_of(strides, [&](std::int64_t stride) { return stride % count == 0; });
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
  p.conv.out = {staging, r.uniform_length * row, 1, row, r.dtype};
  r.q = {staging, row, r.key_size};
  r.k = {skip(staging, r.dtype, keys), row, r.key_size};
  r.v = {skip(staging, r.dtype, 2 * keys), row, r.value_size};
  return p;
}

bool fits_vector_conv(const ConvParams& p) {
  constexpr int kCount = 8;
  const auto rows_fit = [](const Sheets& x) {
    return x.channel_stride == 1 &&
           movable(x.data, x.dtype, kCount, {x.sheet_stride, x.column_stride});
  };
  return p.x.dtype != DType::kFloat32 && p.channels % kCount == 0 && rows_fit(p.x) &&
         rows_fit(p.out) && p.width == kTunedConvWidth && p.weight.column_stride == 1 &&
         p.weight.channel_stride == p.width && movable(p.weight.data, p.weight.dtype, p.width, {});
}

bool fits_vector_norm(const NormParams& p) {
  constexpr int kCount = 8;
  const auto fits = [&](const Rows& rows) {
    return movable(rows.data, p.dtype, kCount, {rows.token_stride, rows.head_stride, p.size});
  };
  return p.dtype != DType::kFloat32 && p.size <= kMaxHeadSize && fits(p.x) && fits(p.z) &&
         fits(p.out);
}

}  // namespace dropforge::gdn
