// The tasks of quantize and choose_tensor_scale.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "gemm/convert/runs.h"
#include "gemm/rounding.h"

namespace dropforge::gemm::convert {

/// A team takes a scale's block. It reads that twice, the second time from the cache.
template <bool kAligned>
struct QuantizeBlocks {
  Dense x;
  Matrix out;
  Rule rule;
  Indices counts;
  Patches blocks{x.extent, out.block_rows, out.block_columns};

  [[nodiscard]] Teams teams() const { return blocks.teams(counts); }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t peak(Item item) const {
    std::uint32_t top = 0;
    blocks.for_each_row(item, [&](int row) {
      const ValueRow<kAligned> values(x, item.l, row);
      blocks.for_each_run<kAligned>(item, values, [&](Run /*run*/, const auto& fetched) {
        top = std::max(top, values.peak(fetched));
      });
    });
    return top;
  }

  DROPFORGE_HOST_DEVICE void operator()(Item item, std::uint32_t peak) const {
    const BlockScale scale = scale_for(item.l, peak);
    blocks.for_each_row(item, [&](int row) {
      const ValueRow<kAligned> values(x, item.l, row);
      std::uint8_t* const row_codes = out.codes + out.code_at(item.l, row, 0);
      blocks.for_each_run<kAligned>(item, values, [&](Run run, const auto& fetched) {
        const std::uint64_t codes = encode(values.widen(fetched), scale.multiplier);
        store_codes(row_codes, run, scale.multiplier == 0.0F ? 0 : codes);
      });
    });
    if (item.lane == 0) store_scale(item, scale.bits);
  }

 private:
  [[nodiscard]] DROPFORGE_HOST_DEVICE BlockScale scale_for(int l, std::uint32_t peak) const {
    if (out.format == Format::kFp8) return fp8_scale(peak, rule);
    if (out.format == Format::kMxfp4) return mxfp4_scale(peak, rule);
    const float factor = out.factor(l, 0);
    const float divisor =
        out.divides ? out.tensor_scales[l * out.tensor_scale_strides.batch] : 1.0F / factor;
    return nvfp4_scale(peak, divisor, factor);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint64_t encode(const Values& values,
                                                           float multiplier) const {
    std::uint64_t codes = 0;
    if (out.is_fp4()) {
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; ++i) codes |= to_e2m1(values[i] * multiplier) << 4 * i;
    } else {
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; i += 2) {
        const Pair scaled{values[i] * multiplier, values[i + 1] * multiplier};
        codes |= std::uint64_t{to_e4m3_pair(scaled)} << 8 * i;
      }
    }
    return codes;
  }

  DROPFORGE_HOST_DEVICE void store_codes(std::uint8_t* row, Run run, std::uint64_t codes) const {
    if constexpr (!kAligned) {
      std::uint8_t* const first = row + out.code_at(0, 0, run.column);
      const int bytes = out.is_fp4() ? run.size / 2 : run.size;
      for (int i = 0; i < bytes; ++i) first[i * out.code_strides.column] = codes >> 8 * i;
    } else if (out.is_fp4()) {
      *reinterpret_cast<std::uint32_t*>(row + (run.column >> 1)) = codes;
    } else {
      *reinterpret_cast<std::uint64_t*>(row + run.column) = codes;
    }
  }

  DROPFORGE_HOST_DEVICE void store_scale(Item item, std::uint32_t bits) const {
    const std::int64_t i = out.scale_at(item.l, blocks.top(item), blocks.left(item));
    const auto as_float = std::bit_cast<float>(bits);
    if (out.float_scales) {
      static_cast<float*>(out.scales)[i] = as_float;
    } else {
      static_cast<std::uint8_t*>(out.scales)[i] = out.is_fp4() ? bits : to_e8m0(as_float);
    }
  }
};

/// The output of choose_tensor_scale, which holds each matrix's peak until that is known.
struct Peaks {
  std::uint32_t* bits;
  std::int64_t stride;
};

template <bool kAligned>
struct FindPeaks {
  Dense x;
  Peaks peaks;
  Patches patches{x.extent, 16, 1024};

  [[nodiscard]] Teams teams() const { return patches.teams(); }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t peak(Item item) const {
    std::uint32_t top = 0;
    patches.for_each_row(item, [&](int row) {
      const ValueRow<kAligned> source(x, item.l, row);
      patches.for_each_run<kAligned>(item, source, [&](Run /*run*/, const auto& fetched) {
        const Values values = source.widen(fetched);
        DROPFORGE_UNROLL
        for (int i = 0; i < kRun; ++i) {
          const std::uint32_t bits = magnitude_bits(values[i]);
          if (bits < kInfinityBits) top = std::max(top, bits);
        }
      });
    });
    return top;
  }

  DROPFORGE_HOST_DEVICE void operator()(Item item, std::uint32_t peak) const {
    if (item.lane == 0) keep_max(peaks.bits[item.l * peaks.stride], peak);
  }
};

/// Runs before FindPeaks to clear the peaks, and after it to turn them into scales.
struct SetTensorScales {
  int batch;
  Peaks peaks;
  bool clears;

  [[nodiscard]] Teams teams() const { return {{batch, 1, 1}}; }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    std::uint32_t& bits = peaks.bits[item.l * peaks.stride];
    if (clears) {
      bits = 0;
      return;
    }
    bits = magnitude_bits(kLargestE2M1 * kLargestE4M3 / std::bit_cast<float>(bits));
    if (bits == kInfinityBits) bits = magnitude_bits(1.0F);
  }
};

}  // namespace dropforge::gemm::convert
