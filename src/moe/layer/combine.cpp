#include "moe/layer/combine.h"

#include <vector>

#include "core/dtype.h"

namespace dropforge::moe {

void run_reference(const CombineParams& p) {
  const auto value = [](const Table& t, int row, int column) {
    return load_float(t.data, t.dtype, t.index(row, column));
  };
#pragma omp parallel for schedule(static) if (p.out.rows > 1)
  for (int t = 0; t < p.out.rows; ++t) {
    std::vector<double> sums(p.out.columns);
    for (int j = 0; j < p.top_k; ++j) {
      if (p.experts.of(p.ids.at(t, j)) == kNoExpert) continue;
      const double weight = p.weights.data == nullptr ? 1 : value(p.weights, t, j);
      for (int h = 0; h < p.out.columns; ++h)
        sums[h] += weight * value(p.results, t * p.top_k + j, h);
    }
    for (int h = 0; h < p.out.columns; ++h) {
      store_float(p.out.data, p.out.dtype, p.out.index(t, h), static_cast<float>(sums[h]));
    }
  }
}

}  // namespace dropforge::moe
