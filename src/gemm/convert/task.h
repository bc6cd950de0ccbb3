// Runs a conversion on the CPU or on a card. Each is written once, as a task over independent
// items.
//
// An item belongs to a team of lanes. A task has `teams()`, and either `operator()(Item)`, or
// `peak(Item)` and then `operator()(Item, peak)`, which is given the greatest peak of its team.
// The CPU takes a team's lanes one after another, so it runs the very code that a card runs.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/device.h"
#include "core/host_device.h"
#include "core/indices.h"
#include "gemm/matrix.h"

namespace dropforge::gemm::convert {

constexpr int kMaxLanes = 256;

struct Teams {
  Extent items;
  int lanes = 1;   ///< a power of two
  Indices counts;  ///< If it has data, a matrix has only that many rows of items.

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool has(int l, int row) const {
    return l < items.batch && row < counts.at(l, items.rows);
  }
  [[nodiscard]] constexpr std::int64_t count() const {
    return std::int64_t{items.batch} * items.rows * items.columns;
  }
};

struct Item {
  int l;
  int row;
  int column;
  int lane;
};

template <class Task>
concept SharesPeak = requires(const Task& task, Item item) {
  task.peak(item);
};

/// Atomic among all items. Most calls change nothing, and those only read.
template <class Unsigned>
DROPFORGE_HOST_DEVICE void keep_max(Unsigned& kept, Unsigned value) {
#ifdef __CUDA_ARCH__
  if (value > __ldcg(&kept)) atomicMax(&kept, value);
#else
  const std::atomic_ref<Unsigned> shared(kept);
  Unsigned seen = shared.load();
  while (value > seen && !shared.compare_exchange_weak(seen, value)) {
  }
#endif
}

// The CUDA side, for the card that is current. task.cu lists the tasks.

template <class Task>
void launch_task(const Task& task, const DeviceFacts& device, Stream stream);
/// Lends `work` zeroed memory on the card, and then brings that to `result`.
void collect(void* result, std::size_t bytes, Stream stream,
             const std::function<void(void*)>& work);
void download(void* to, const void* from, std::size_t bytes, Stream stream);
void wait_for(Stream stream);

}  // namespace dropforge::gemm::convert
