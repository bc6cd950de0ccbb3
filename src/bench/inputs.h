// Fills a workload's block for one trial.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "bench/layout.h"
#include "dataset/workload.h"

namespace dropforge::bench {

/// Which values a call gets. Only plain N(0, 1) inputs, and the logits behind a softmax, change
/// their distribution: any other fill is there to keep an input in its domain.
struct Trial {
  enum class Kind : std::uint8_t {
    kUsual,
    kSmall,    ///< N(0, 1) / 32, and stored floats halved
    kShifted,  ///< 2 N(0, 1) + 1
    kRedrawn,  ///< the usual distributions, and stored floats halved
  };
  Kind kind = Kind::kUsual;
  int draw = 0;  ///< 0 is the workload's own

  [[nodiscard]] std::uint64_t seed(const dataset::Workload& workload) const {
    return workload.seed + (std::uint64_t{1} << 32) * draw;
  }
};

/// Throws FileError if an input could not be made as the workload asks.
void check_sources(const dataset::Workload& workload, const Layout& layout);

/// The values depend on the workload's seed, the trial and the name, never on the thread count. A
/// constant input has the workload's own in every trial.
void fill_input(const dataset::Workload& workload, const std::string& name, const Array& array,
                Trial trial, std::byte* block);

/// Fills the inputs, custom ones aside, and poisons all else.
void fill_block(const dataset::Workload& workload, const Layout& layout, Trial trial,
                std::byte* block);

}  // namespace dropforge::bench
