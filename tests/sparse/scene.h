// A seeded call of sparse attention, with NaN wherever it must not look, and its result in fp64.
#pragma once

#include <vector>

#include "dropforge/sparse.h"
#include "support/array.h"
#include "support/random.h"

namespace dropforge::test {

struct SparseSpec {
  struct List {
    int count;      ///< of a token's indices
    int bytes = 0;  ///< of a packed cache's token
  };

  /// Tokens take turns at having all their keys, some, a short list, only the last few, and none.
  int tokens = 5;
  int heads = 8;
  int kv_heads = 1;
  int width = 576;  ///< From 512 on, the values are the keys' first 512 columns.
  std::vector<List> lists{{70}};
  DType dtype = DType::kBFloat16;
  bool fp8 = false;
  bool gated = false;  ///< It then accumulates too.
  int page_size = 6;   ///< a divisor of 144
  int run = 1;         ///< With more, each token has a start and an end too.
};

class SparseScene {
 public:
  SparseScene(Device device, const SparseSpec& spec);

  [[nodiscard]] sparse::Args args() const;
  /// Checks each head's output, LSE and highest score, and that nothing else was written.
  [[nodiscard]] testing::AssertionResult run() const;

 private:
  struct Source {
    Array k, v, indices, lengths, starts, ends;
    std::vector<float> keys, values;      ///< [slot, head, column], decoded
    std::vector<std::vector<int>> slots;  ///< each token's valid ones
  };

  [[nodiscard]] Array make(DType dtype, const std::vector<std::int64_t>& shape) const;
  Array make_normal(DType dtype, const std::vector<std::int64_t>& shape);
  Array make_cache(int bytes, std::vector<float>& decoded);
  void choose(Source& source, int count);
  [[nodiscard]] testing::AssertionResult check(int token, int head) const;

  Device device_;
  SparseSpec spec_;
  Random random_{1};
  Array q_, gate_, out_, lse_, max_logits_;
  std::vector<Source> sources_;
};

}  // namespace dropforge::test
