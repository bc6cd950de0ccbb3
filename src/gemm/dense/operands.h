// Which operands Hopper's kernels can read where they lie, and copies of the others.
#pragma once

#include <array>
#include <cstddef>

#include "core/device.h"
#include "gemm/dense/params.h"

namespace dropforge::dense {

/// Whether TMA can move the matrix with its rows as the contiguous axis.
bool has_aligned_rows(const Matrix& m);

/// Whether Hopper's kernels can take the call as it stands.
bool suits_hopper(const Call& call, const DeviceFacts& card);

/// Both are empty if there is nothing to do. Otherwise `to` has aligned rows, each padded to a
/// whole piece of 16 bytes.
struct Copy {
  Matrix from;
  Matrix to;
};

/// A call, and the copies that it reads.
struct Staged {
  Call call;
  std::array<Copy, 3> copies{};
  std::size_t workspace_bytes = 0;  ///< when laid out from a null pointer
};

/// Copies the operands that keep Hopper's kernels from taking the call, or none if that is no use.
/// `card` is null for the CPU.
Staged stage(const Call& call, const DeviceFacts* card, void* workspace = nullptr);

}  // namespace dropforge::dense
