// Chooses a CUDA kernel and its schedule. Whatever decides a sum's order follows from the operands
// and the card alone: max_sms only changes which block takes which job.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "gemm/dense/operands.h"
#include "gemm/dense/params.h"
#include "gemm/dense/schedule.h"

namespace dropforge::dense {

enum class Path : std::uint8_t {
  kGeneral,
  kWide,    ///< for results that fill the card with large tiles
  kNarrow,  ///< for the rest, which are bound by reading an operand
};

struct Plan {
  Path path = Path::kGeneral;
  int width = 0;               ///< the rows of R that a block holds: 16, 64, 96, 128, 192 or 256
  bool swapped = false;        ///< L is B, and R is A.
  bool stores_pieces = false;  ///< `out` has 16 bits, and its rows are aligned pieces.
  bool capped = false;         ///< by max_sms, to less than the card
  Schedule schedule;
};

/// For a call whose `out` is not empty.
Plan make_plan(const Call& call, const DeviceFacts& card);

/// For one of its copies. Only the schedule and the cap mean anything.
Plan plan_copy(const Copy& copy, const Call& call, const DeviceFacts& card);

}  // namespace dropforge::dense
