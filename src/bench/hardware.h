// The processor that a run is for, and the times that it allows.
#pragma once

#include <limits>
#include <map>
#include <string>

#include "dropforge/tensor.h"

namespace dropforge::bench {

/// The work of one call.
struct Cost {
  double bytes = 0;
  double flop = 0;
  bool fp8 = false;  ///< Both sides of its products are FP8.
};

/// The rates that the best kernels reach.
struct Ceilings {
  double launch_us = 0;
  double bytes_per_us = 0;
  double flop_per_us = std::numeric_limits<double>::infinity();
  std::string basis;  ///< where they come from, in words

  /// FP8 is taken as twice as fast.
  [[nodiscard]] double flop_rate(Cost cost) const { return (cost.fp8 ? 2 : 1) * flop_per_us; }
  [[nodiscard]] double floor_us(Cost cost) const;
};

Ceilings h200_ceilings();

/// The datasheet's rates, which nothing passes.
struct Peaks {
  double bytes_per_us = 0;
  double flop_per_us = std::numeric_limits<double>::infinity();
  double cache_bytes = 0;  ///< so many of a replay's bytes may never reach memory

  /// For one call of a replay that holds `sets`.
  [[nodiscard]] double least_us(Cost cost, int sets) const;
};

/// A timed replay calls each of `sets` copies of the tensors in turn, `laps` times over.
struct Rotation {
  int sets = 1;
  int laps = 1;
};

struct Hardware {
  Device device;
  std::string name;
  int compute_capability = 0;
  std::map<std::string, std::string> versions;
  Ceilings ceilings;
  Peaks peaks;
  bool is_software = false;  ///< a WebGPU adapter that is really the CPU

  /// On a card, enough copies to exceed the L2. `bank_bytes` is the size of one, if it holds a bank
  /// of experts, and otherwise 0. A bank is copied only for a call that reads too little of it.
  [[nodiscard]] Rotation rotation(Cost cost, double bank_bytes) const;
};

/// With the threads that the library uses.
std::string cpu_name();

/// Throws DeviceError, with the reason, if it is a card or an adapter that cannot be used.
Hardware describe_hardware(Device device);

}  // namespace dropforge::bench
