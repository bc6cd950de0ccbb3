// The entry points that pack weights and read them back.
#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <string>
#include <vector>

#include "dropforge/gemm.h"
#include "gemm/convert/repack.h"
#include "gemm/convert/run.h"
#include "gemm/convert/survey.h"
#include "gemm/operands.h"

namespace dropforge::gemm {
namespace {

using convert::Findings;
using convert::Stored;
using std::to_string;

constexpr const char* kPackName = "gemm.pack";
constexpr int kMaxGatedRows = 1 << 29;

/// The shortest digits that give the same float.
std::string digits(float x) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), x).ptr};
}

bool same_bits(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

void check_like(const Checker& check, const char* name, const Matrix& m, Format format,
                Extent extent) {
  if (m.format != format) check.fail(name, format_name(format), format_name(m.format));
  if (m.extent == extent) return;
  const bool batched = extent.batch != 1 || m.extent.batch != 1;
  check.fail(name, "values of shape " + describe(extent, batched), describe(m.extent, batched));
}

Stored check_stored(const Checker& check, const Quantized& weights,
                    const std::optional<Quantized>& up, Use use) {
  const Matrix even = check_quantized(check, "weights", weights, use);
  if (!up) return {even, even, false};
  if (!even.is_fp4()) check.fail("up", "none with FP8 weights", "a matrix");
  const Matrix odd = check_quantized(check, "up", *up, use);
  check_like(check, "up", odd, even.format, even.extent);
  if (even.extent.rows > kMaxGatedRows) {
    check.fail("up", "at most 2^29 rows", to_string(even.extent.rows));
  }
  if (even.format == Format::kNvfp4 && up->divides != weights.divides) {
    check.fail("up.divides", weights.divides ? "true, as for weights" : "false, as for weights",
               up->divides ? "true" : "false");
  }
  return {even, odd, true};
}

/// All but what the values turn out to be.
Packing packing_for(const Checker& check, const PackArgs& args, const Stored& weights) {
  const Format format = weights.even.format;
  const DType activations = args.activations;
  if (activations != DType::kBFloat16 && activations != DType::kFloat16 &&
      (activations != DType::kFloat8E4M3 || format == Format::kNvfp4)) {
    check.fail("activations",
               format == Format::kNvfp4 ? "bfloat16 or float16 with NVFP4 weights"
                                        : "bfloat16, float16 or float8_e4m3fn",
               dtype_name(activations));
  }
  const Extent extent = weights.extent();
  const bool fp8 = format == Format::kFp8;
  return {.format = format,
          .activations = activations,
          .batch = extent.batch,
          .rows = extent.rows,
          .columns = extent.columns,
          .block_rows = fp8 ? args.weights.block_rows : 1,
          .block_columns = fp8 ? args.weights.block_columns : 1,
          .divides = format == Format::kNvfp4 && args.weights.divides};
}

Findings survey(const Stored& weights, std::uint8_t* peaks, Device device, Stream stream) {
  Findings findings;
  const auto work = [&](void* memory) {
    convert::run(convert::Survey{weights, peaks, static_cast<Findings*>(memory)}, device, stream);
  };
  if (convert::on_cpu(device)) {
    work(&findings);
  } else if constexpr (kHasCuda) {
    convert::collect(&findings, sizeof findings, stream, work);
  }
  return findings;
}

void record(const Findings& found, Packing& p) {
  p.highest_scale = found.highest_scale;
  p.lowest_scale =
      found.lowest_below_nan == 0 ? p.highest_scale : kNanE8M0 - found.lowest_below_nan;
  p.has_nan = found.has_nan != 0;
  p.fits_float16 = found.misfit.key == 0;
  p.folded =
      p.activations == DType::kFloat8E4M3 && !p.has_nan && found.widest_span < tiles::kFoldSpan;
}

[[noreturn]] void refuse_for_float16(const Checker& check, const Stored& weights,
                                     convert::Misfit misfit) {
  const Extent extent = weights.extent();
  const std::int64_t line = misfit.index() / extent.columns;
  const int row = line % extent.rows;
  const convert::StoredRow stored = weights.row(line / extent.rows, row);
  const Extent place{stored.l, stored.row, static_cast<int>(misfit.index() % extent.columns)};
  check.fail(weights.gated && row % 2 == 1 ? "up" : "weights",
             "values that float16 holds exactly, for float16 activations",
             digits(from_e2m1(misfit.code())) + " * 2^" + to_string(misfit.scale() - 127) + " at " +
                 describe(place, extent.batch != 1));
}

std::vector<float> read_floats(const void* data, std::int64_t count, Device device, Stream stream) {
  std::vector<float> values(count);
  if (convert::on_cpu(device)) {
    std::copy_n(static_cast<const float*>(data), count, values.begin());
  } else if constexpr (kHasCuda) {
    if (count > 0) convert::download(values.data(), data, count * sizeof(float), stream);
  }
  return values;
}

/// `to` has a place for each different tensor scale, in the sense in which that was packed.
void check_tensor_scales(const Checker& check, const Matrix& packed, const Stored& to,
                         Device device, Stream stream) {
  const Strides strides = packed.tensor_scale_strides;
  const std::vector<float> scales =
      read_floats(packed.tensor_scales, packed.extent.batch * strides.batch, device, stream);
  for (int l = 0; l < packed.extent.batch; ++l) {
    for (int row = 0; row < 2; ++row) {
      const Matrix& m = to.of(row);
      const bool is_up = to.gated && row == 1;
      const char* const name = is_up ? "up.tensor_scale" : "weights.tensor_scale";
      const float scale = scales[strides.at(l, row, 0)];
      if (m.tensor_scales == nullptr) {
        if (scale != 1.0F) check.fail(name, "a tensor for the scale " + digits(scale), "none");
        continue;
      }
      if (m.divides != packed.divides && scale != 1.0F) {
        check.fail(is_up ? "up.divides" : "weights.divides",
                   packed.divides ? "true, as packed" : "false, as packed",
                   m.divides ? "true" : "false");
      }
      if (!to.gated && !same_bits(scale, scales[strides.at(l, 0, 0)])) {
        check.fail("up", "a matrix for the odd rows, whose tensor scale is their own", "none");
      }
      if (m.tensor_scale_strides.batch == 0 && !same_bits(scale, scales[strides.at(0, row, 0)])) {
        check.fail(name, "an element for each matrix, as their scales differ", "one for all");
      }
    }
  }
}

void check_fp8_scales(const Checker& check, const Matrix& packed, const Matrix& to, Device device,
                      Stream stream) {
  const Extent extent = packed.extent;
  if (std::min(to.block_rows, extent.rows) != std::min(packed.block_rows, extent.rows) ||
      std::min(to.block_columns, extent.columns) !=
          std::min(packed.block_columns, extent.columns)) {
    check.fail(
        "weights",
        "blocks of " + to_string(packed.block_rows) + " x " + to_string(packed.block_columns),
        to_string(to.block_rows) + " x " + to_string(to.block_columns));
  }
  if (to.float_scales) return;
  for (const float scale :
       read_floats(packed.scales, extent.batch * packed.scale_strides.batch, device, stream)) {
    if (magnitude_bits(scale) > kInfinityBits || from_e8m0(to_e8m0(scale)) == scale) continue;
    check.fail("weights.scales", "dtype float32, as E8M0 cannot hold the scale " + digits(scale),
               "bytes");
  }
}

void copy_fp8(const Matrix& from, const Matrix& to, bool pads, Device device, Stream stream) {
  convert::run(convert::CopyFp8Codes{from, to, pads}, device, stream);
  convert::run(convert::CopyFp8Scales{from, to}, device, stream);
}

}  // namespace

std::size_t packed_bytes(const PackArgs& args) {
  const Checker check = checker_for(kPackName, "weights.codes", args.weights.codes);
  const Stored weights = check_stored(check, args.weights, args.up, Use::kRead);
  return view_packed(packing_for(check, args, weights), nullptr).bytes;
}

Packed pack(const PackArgs& args, const Tensor& bytes, Stream stream) {
  const Checker check = checker_for(kPackName, "weights.codes", args.weights.codes);
  const Stored weights = check_stored(check, args.weights, args.up, Use::kRead);
  Packing packing = packing_for(check, args, weights);
  const Matrix packed = check_packed_bytes(check, "bytes", packing, bytes);
  const Device device = bytes.device;
  const auto guard = convert::enter(device);

  if (packing.format == Format::kFp8) {
    copy_fp8(weights.even, packed, /*pads=*/true, device, stream);
  } else {
    // Only weights for FP8 activations have peaks, so nothing is written before a refusal.
    const Findings found = survey(weights, packed.peaks, device, stream);
    record(found, packing);
    if (packing.activations == DType::kFloat16 && !packing.fits_float16) {
      refuse_for_float16(check, weights, found.misfit);
    }
    convert::run_either<convert::PackTiles>(packing.folded, device, stream, weights, packed);
    if (packing.format == Format::kNvfp4) {
      convert::run(convert::PackTensorScales{weights, packed}, device, stream);
    }
  }
  if constexpr (kHasCuda) {
    if (!convert::on_cpu(device)) convert::wait_for(stream);
  }
  return {packing, bytes};
}

void unpack(const Packed& packed, const Quantized& weights, const std::optional<Quantized>& up,
            Stream stream) {
  const Checker check = checker_for("gemm.unpack", "packed.bytes", packed.bytes);
  const Matrix from = check_packed(check, "packed", packed);
  const Stored to = check_stored(check, weights, up, Use::kWrite);
  Extent extent = from.extent;
  if (up && extent.rows % 2 != 0) {
    check.fail("up", "none for " + to_string(extent.rows) + " rows, which is odd", "a matrix");
  }
  if (up) extent.rows /= 2;
  check_like(check, "weights", to.even, from.format, extent);
  if (weights.tensor_scale) check.writable("weights.tensor_scale", *weights.tensor_scale);
  if (up && up->tensor_scale) check.writable("up.tensor_scale", *up->tensor_scale);
  const Device device = packed.bytes.device;
  const auto guard = convert::enter(device);

  if (from.format == Format::kFp8) {
    check_fp8_scales(check, from, to.even, device, stream);
    return copy_fp8(from, to.even, /*pads=*/false, device, stream);
  }
  if (from.format == Format::kNvfp4) {
    check_tensor_scales(check, from, to, device, stream);
    convert::run(convert::UnpackTensorScales{from, to}, device, stream);
  }
  convert::run_either<convert::UnpackTiles>(packed.packing.folded, device, stream, from, to);
}

}  // namespace dropforge::gemm
