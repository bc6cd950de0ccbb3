// Hands a task to its device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/device.h"
#include "gemm/convert/task.h"

namespace dropforge::gemm::convert {

inline bool on_cpu(Device device) { return device.kind == Device::Kind::kCpu; }

/// Makes the device current for a scope, if it is a card.
inline std::optional<DeviceGuard> enter(Device device) {
  if (on_cpu(device)) return std::nullopt;
  device_facts(device.index);  // Its errors name the card.
  return std::optional<DeviceGuard>(std::in_place, device.index);
}

template <class Task>
void run_team(const Task& task, int l, int row, int column, int lanes) {
  if constexpr (SharesPeak<Task>) {
    std::uint32_t peak = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      peak = std::max(peak, task.peak({l, row, column, lane}));
    }
    for (int lane = 0; lane < lanes; ++lane) task({l, row, column, lane}, peak);
  } else {
    for (int lane = 0; lane < lanes; ++lane) task({l, row, column, lane});
  }
}

template <class Task>
void run(const Task& task, Device device, Stream stream) {
  constexpr std::int64_t kThreadedLanes = 1 << 10;
  const Teams teams = task.teams();
  if (!on_cpu(device)) {
    if constexpr (kHasCuda) launch_task(task, device_facts(device.index), stream);
    return;
  }
#pragma omp parallel for collapse(3) if (teams.count() * teams.lanes >= kThreadedLanes)
  for (std::int64_t l = 0; l < teams.items.batch; ++l) {
    for (std::int64_t row = 0; row < teams.items.rows; ++row) {
      for (std::int64_t column = 0; column < teams.items.columns; ++column) {
        if (teams.has(l, row)) run_team(task, l, row, column, teams.lanes);
      }
    }
  }
}

/// Runs Task<true> or Task<false>.
template <template <bool> class Task, class... Members>
void run_either(bool which, Device device, Stream stream, const Members&... members) {
  if (which) return run(Task<true>{members...}, device, stream);
  run(Task<false>{members...}, device, stream);
}

}  // namespace dropforge::gemm::convert
