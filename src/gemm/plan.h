// Chooses a product's kernel and its schedule from shapes, alignments and what `pack` found.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/device.h"
#include "gemm/params.h"
#include "gemm/schedule.h"

namespace dropforge::gemm {

/// All but the first are Hopper's, by how they treat the weights.
enum class Path : std::uint8_t {
  kGeneral,
  kPlain,    ///< 16-bit, which only the grouped product takes
  kMxfp4,    ///< packed, widened to 16 bits
  kNvfp4,    ///< the same
  kAiter,    ///< as aiter holds them, widened to bfloat16; the kernel quantises A
  kFolded,   ///< packed MXFP4, widened to FP8
  kFp8,      ///< read as they are
  kUpright,  ///< the same for many tokens, with the schedule of the transposed product
};

/// Before the product, A may be quantised, and then it may be written out in 16 bits. Both results
/// lie in the workspace.
struct Plan {
  Path path = Path::kGeneral;
  std::optional<Matrix> quantized_a;
  std::optional<Dense> dense_a;
  std::size_t workspace_bytes = 0;
  Params params;             ///< as the product's kernel sees them
  int shift = 0;             ///< kMxfp4 widens weights to 2^-shift times their value
  bool wide_stores = false;  ///< `out` is 16-bit, and takes the results of four rows in one store
  Schedule schedule;
  /// A second launch for the last tokens, which would otherwise be a wave that leaves SMs idle.
  std::optional<Schedule> tail;
};

/// `card` is null on the CPU. The workspace's address changes nothing but the addresses in it.
Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace = nullptr);

// Its parts, which the grouped product shares.

/// The finest scales that a kernel takes on FP8 tensor cores.
struct Reach {
  int folded_span = kStep;  ///< A's columns to a scale, with MXFP4 weights
  bool row_scales = false;  ///< FP8 weights with one for each row
};

bool may_use_hopper(const Call& call, const DeviceFacts* card);
bool suits_tma(const Dense& a);
Path choose_path(const Call& call, Reach reach);
/// All of a plan but its schedule.
Plan plan_operands(const Call& call, Path path, bool kernel_quantizes, void* workspace);

/// Whether the kernel is built in this shape.
constexpr bool has_instance(Path path, TileShape shape) {
  if (path == Path::kUpright) return shape.is_persistent();
  return path != Path::kAiter || !shape.is_persistent();
}

}  // namespace dropforge::gemm
