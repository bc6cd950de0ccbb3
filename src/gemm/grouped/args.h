// Checks a grouped product's arguments, once for every backend.
#pragma once

#include "gemm/grouping.h"
#include "gemm/params.h"

namespace dropforge::gemm::grouped {

constexpr const char* kName = "grouped.multiply";

struct Call {
  gemm::Call product;
  Grouping grouping;
  bool chained = false;

  [[nodiscard]] bool has_no_work() const {
    return is_empty(product.params.out.extent) || grouping.runs == 0;
  }
};

Call validate(const GroupedArgs& args);

}  // namespace dropforge::gemm::grouped
