// The top-k on the CPU, and the choice of a backend.
#include "attention/sparse/top_k/rank.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/dtype.h"

namespace dropforge::sparse {
namespace {

void rank_on_cpu(const RankedRow& row) {
  std::vector<std::uint32_t> merits(row.size());
  for (int key = 0; key < row.size(); ++key) {
    merits[key] = merit_of(load_float(row.scores().data, row.scores().dtype, row.offset(key)));
  }
  std::vector<int> keys(row.size());
  std::iota(keys.begin(), keys.end(), 0);
  const auto cut = keys.begin() + row.wanted();
  std::nth_element(keys.begin(), cut, keys.end(), [&](int a, int b) {
    return merits[a] != merits[b] ? merits[a] > merits[b] : a < b;
  });
  std::sort(keys.begin(), cut);
  for (int place = 0; place < row.wanted(); ++place) row.choose(place, keys[place]);
  row.finish(0, 1);
}

}  // namespace

void rank(const Ranking& p, Device device, Stream stream) {
  if (p.rows == 0) return;
  if (const DeviceFacts* card = card_of(device)) {
    const DeviceGuard guard(device.index);
    if constexpr (kHasCuda) {
      const int keys = p.scores.heads;
      if (keys <= cuda::kShortRow) return cuda::launch_short_rows(p, *card, stream);
      cuda::launch_long_rows(p, cuda::plan_long_rows(p.rows, keys, p.k, *card), device, stream);
    }
    return;
  }
#pragma omp parallel for schedule(dynamic) if (p.rows > 1)
  for (int row = 0; row < p.rows; ++row) rank_on_cpu(RankedRow(p, row));
}

}  // namespace dropforge::sparse
