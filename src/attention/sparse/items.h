// Runs work that is a grid of independent items: a thread for each on a card, and loops on the CPU.
//
// The work has `rows`, `columns` and `run<Real>(row, column)`, with sums in that type.
#pragma once

#include "core/device.h"

namespace dropforge::sparse {
namespace cuda {

template <class Work>
void launch_items(const Work& work, const DeviceFacts& card, Stream stream);

}  // namespace cuda

template <class Work>
void run_items(const Work& work, Device device, Stream stream) {
  if (work.rows == 0 || work.columns == 0) return;
  if (const DeviceFacts* card = card_of(device)) {
    const DeviceGuard guard(device.index);
    if constexpr (kHasCuda) cuda::launch_items(work, *card, stream);
    return;
  }
#pragma omp parallel for collapse(2) schedule(static, 64)
  for (int row = 0; row < work.rows; ++row) {
    for (int column = 0; column < work.columns; ++column) work.template run<double>(row, column);
  }
}

}  // namespace dropforge::sparse
