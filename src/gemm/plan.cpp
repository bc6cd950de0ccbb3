#include "gemm/plan.h"

#include <algorithm>

#include "core/carver.h"
#include "gemm/costs.h"

namespace dropforge::gemm {
namespace {

constexpr int kTmaAlignment = 16;
constexpr std::int64_t kTmaMaxStride = std::int64_t{1} << 40;
/// Keeps the kernel's counts of tiles and blocks inside an int.
constexpr std::int64_t kMaxTiles = 1 << 26;
/// The same for TMA's place in aiter's layout, which has 2 words for each column.
constexpr int kMaxAiterColumns = 1 << 29;

bool is_aligned(const void* data, int element_bytes, Extent extent, Strides strides) {
  const auto steps_well = [&](int size, std::int64_t stride) {
    const std::int64_t bytes = stride * element_bytes;
    return size == 1 || (bytes > 0 && bytes % kTmaAlignment == 0 && bytes < kTmaMaxStride);
  };
  return reinterpret_cast<std::uintptr_t>(data) % kTmaAlignment == 0 &&
         (extent.columns == 1 || strides.column == 1) && steps_well(extent.rows, strides.row) &&
         steps_well(extent.batch, strides.batch);
}

/// FP8 tensor cores take codes in pieces of 16 bytes, and one scale for each `span` columns.
bool suits_fp8_cores(const Matrix& m, int span) {
  return m.format == Format::kFp8 && is_aligned(m.codes, 1, m.extent, m.code_strides) &&
         (m.block_columns % span == 0 || m.block_columns >= m.extent.columns);
}

/// One multiplication widens an MXFP4 code only up to the scale byte 128.
int shift_of(const Packing& packing) { return std::max(packing.highest_scale - 128, 0); }

/// Shifted weights must stay exact in float16, and far enough from float32's least for their sums.
bool survives_shift(const Packing& packing, bool float16) {
  const int shift = shift_of(packing);
  return shift == 0 || packing.lowest_scale - shift >= (float16 ? 104 : 64);
}

Matrix carve_quantized(Quantize how, Extent extent, Carver& carver) {
  const bool fp8 = how != Quantize::kMxfp4;
  Matrix m{.format = fp8 ? Format::kFp8 : Format::kMxfp4, .float_scales = fp8, .extent = extent};
  if (fp8) m.block_columns = how == Quantize::kFp8Per128 ? kStep : std::max(extent.columns, 1);
  const std::int64_t row_bytes = round_up(fp8 ? extent.columns : extent.columns / 2, kTmaAlignment);
  const std::int64_t blocks = m.blocks_per_row();
  m.code_strides = {extent.rows * row_bytes, row_bytes, 1};
  m.scale_strides = {extent.rows * blocks, blocks, 1};
  m.codes = carver.take<std::uint8_t>(extent.batch * m.code_strides.batch);
  m.scales = carver.take<std::uint8_t>(extent.batch * m.scale_strides.batch * (fp8 ? 4 : 1));
  return m;
}

Dense carve_dense(DType dtype, Extent extent, Carver& carver) {
  const std::int64_t row = round_up(extent.columns, kTmaAlignment / 2);
  const Strides strides{extent.rows * row, row, 1};
  return {carver.take<std::uint16_t>(extent.batch * strides.batch), dtype, extent, strides};
}

bool takes_wide_stores(const Params& p) {
  const Dense& out = p.out;
  const auto bytes =
      reinterpret_cast<std::intptr_t>(out.data) | 2 * (out.strides.batch | out.strides.row);
  return out.dtype != DType::kFloat32 && out.strides.column == 1 && bytes % (p.gated ? 4 : 8) == 0;
}

std::int64_t count_tiles(TileShape shape, int tokens, Extent b) {
  return b.batch * divide_up(b.rows, shape.rows()) * divide_up(tokens, shape.tokens);
}

/// The kernel of upright.cu reads a float for each step, and stores by TMA, which writes whole
/// pieces of 16 bytes even past the end of a row.
bool suits_upright(const Params& p) {
  const auto has_one_for_each_step = [](const Matrix& m) {
    return m.float_scales && (m.block_columns == kStep || m.blocks_per_row() == 1);
  };
  const Matrix& a = p.a.quantized;
  return has_one_for_each_step(a) && has_one_for_each_step(p.b) && a.block_rows == 1 &&
         (p.b.block_rows == tiles::kSide || p.b.block_rows >= p.b.extent.rows) && !p.gated &&
         p.out.dtype != DType::kFloat32 && suits_tma(p.out) &&
         p.out.extent.columns % (kTmaAlignment / 2) == 0;
}

}  // namespace

bool suits_tma(const Dense& a) { return is_aligned(a.data, 2, a.extent, a.strides); }

bool may_use_hopper(const Call& call, const DeviceFacts* card) {
  return card != nullptr && card->compute_capability == 90 && call.backend == Backend::kAuto &&
         call.params.b.extent.columns > 0;
}

Path choose_path(const Call& call, Reach reach) {
  const Activations& a = call.params.a;
  const Matrix& b = call.params.b;
  if (call.params.has_plain_b()) {
    return suits_tma(call.params.plain_b) ? Path::kPlain : Path::kGeneral;
  }
  const auto fp8_a = [&](int span) {
    return a.is_quantized ? suits_fp8_cores(a.quantized, span)
                          : call.quantize >= Quantize::kFp8PerToken;
  };
  if (b.format == Format::kFp8) {
    const bool one_scale = b.block_rows % tiles::kSide == 0 || b.block_rows >= b.extent.rows ||
                           (reach.row_scales && b.blocks_per_row() == 1);
    return fp8_a(kStep) && one_scale && suits_fp8_cores(b, kStep) ? Path::kFp8 : Path::kGeneral;
  }
  if (b.order == Order::kAiter) {
    const Extent as_bytes{b.extent.batch, 1, 1};
    const bool mapped = is_aligned(b.codes, 1, as_bytes, b.code_strides) &&
                        is_aligned(b.scales, 1, as_bytes, b.scale_strides);
    const bool mxfp4_a =
        a.is_quantized ? a.quantized.format == Format::kMxfp4 : call.quantize == Quantize::kMxfp4;
    return mapped && mxfp4_a && b.extent.columns <= kMaxAiterColumns ? Path::kAiter
                                                                     : Path::kGeneral;
  }
  if (!call.packing || call.packing->has_nan) return Path::kGeneral;
  if (call.packing->folded) return fp8_a(reach.folded_span) ? Path::kFolded : Path::kGeneral;
  if (b.format == Format::kNvfp4) return Path::kNvfp4;
  const bool float16 =
      !a.is_quantized && call.quantize == Quantize::kNone && a.dense.dtype == DType::kFloat16;
  return survives_shift(*call.packing, float16) ? Path::kMxfp4 : Path::kGeneral;
}

Plan plan_operands(const Call& call, Path path, bool kernel_quantizes, void* workspace) {
  Plan plan{.path = path, .params = call.params, .wide_stores = takes_wide_stores(call.params)};
  if (path == Path::kMxfp4) plan.shift = shift_of(*call.packing);
  const Activations& given = call.params.a;
  const bool as_given = !given.is_quantized && suits_tma(given.dense);
  const bool quantizes = call.quantize != Quantize::kNone && !kernel_quantizes;
  const bool in_16_bits = path >= Path::kPlain && path <= Path::kAiter;
  const bool writes_out = in_16_bits && (quantizes || !as_given);

  const auto lay_out = [&](void* start) {
    Carver carver(start);
    Activations& a = plan.params.a = given;
    if (quantizes) {
      a.quantized = plan.quantized_a.emplace(carve_quantized(call.quantize, a.extent(), carver));
      a.is_quantized = true;
    }
    if (writes_out) {
      const DType dtype = a.is_quantized ? DType::kBFloat16 : a.dense.dtype;
      a.dense = plan.dense_a.emplace(carve_dense(dtype, a.extent(), carver));
      a.is_quantized = false;
    }
    return carver.measured_bytes();
  };
  plan.workspace_bytes = lay_out(nullptr);
  if (plan.workspace_bytes != 0) lay_out(workspace);
  return plan;
}

Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace) {
  if (is_empty(call.params.out.extent)) return {.params = call.params};
  const Activations& a = call.params.a;
  const Extent b = call.params.b.extent;
  const int tokens = a.extent().rows;
  const bool fits = count_tiles(kTileShapes[0], tokens, b) <= kMaxTiles;
  const Path path = fits && may_use_hopper(call, card) ? choose_path(call, {}) : Path::kGeneral;
  // kAiter quantises what it is given. That leaves an A which was staged as MXFP4 as it is.
  const bool fused = path == Path::kAiter && !a.is_quantized && suits_tma(a.dense) &&
                     a.dense.dtype == DType::kBFloat16;
  Plan plan = plan_operands(call, path, fused, workspace);
  if (path == Path::kGeneral) return plan;

  Choice choice = choose_schedule(plan.path, tokens, b, card->multiprocessors);
  if (plan.path == Path::kFp8 && suits_upright(plan.params)) {
    const Choice upright = choose_schedule(Path::kUpright, b.rows, {b.batch, tokens, b.columns},
                                           card->multiprocessors);
    if (upright.us < choice.us) {
      plan.path = Path::kUpright;
      choice = upright;
    }
  }
  plan.schedule = choice.schedule;
  plan.tail = choice.tail;
  return plan;
}

}  // namespace dropforge::gemm
