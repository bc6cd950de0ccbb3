// Runs the library on a workload in this process, and judges results that a test has spoilt.
#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "bench/inputs.h"
#include "bench/plan.h"
#include "core/dtype.h"

namespace dropforge::bench {

/// One workload of the project's dataset, with its inputs drawn.
class Drawn {
 public:
  explicit Drawn(const std::string& uuid, Trial trial = {})
      : plan_(make_plan(dataset(), {.names = {uuid}}, Config({}, {}))),
        problem_(layout().problem(1)),
        block_(layout().bytes()) {
    fill_block(layout().workload(), layout(), trial, block_.data());
  }

  [[nodiscard]] const Operator& op() const { return *plan_.tasks.at(0).op; }
  [[nodiscard]] const Layout& layout() const { return plan_.tasks.at(0).jobs.at(0).layout; }
  [[nodiscard]] Cost cost() const { return plan_.tasks.at(0).jobs.at(0).cost; }
  [[nodiscard]] Arguments arguments() { return {problem_, block_.data()}; }

  [[nodiscard]] std::vector<std::byte> bytes(const std::string& name) const {
    const Array& array = *layout().find(name);
    return {&block_[array.offset], &block_[array.offset + array.bytes]};
  }

  /// Runs the library, lets `spoil` at its results, and gives the faults that are found.
  std::string faults(const std::function<void(const Arguments&)>& spoil) {
    const Reference reference = op().reference(arguments(), 0);
    std::vector<std::byte> after = block_;
    const Arguments x(problem_, after.data());
    const Call call = op().load != nullptr ? op().load(x, Backend::kAuto, *open_cpu())
                                           : op().bind(x, Backend::kAuto);
    std::vector<std::byte> scratch(call.workspace_bytes);
    call.run({scratch.data(), scratch.size()}, nullptr);
    spoil(x);
    const Hardware cpu;
    Bounds bounds;
    for (const auto& [name, groups] : reference.groups) {
      bounds.relative_l2[name] = op().bound(&cpu, Backend::kAuto);
    }
    const Verdict verdict = compare(layout(), block_.data(), after.data(), reference, bounds);
    return std::accumulate(verdict.faults.begin(), verdict.faults.end(), std::string());
  }

 private:
  static const dataset::Dataset& dataset() {
    static const dataset::Dataset read = dataset::read_dataset(DATASET);
    return read;
  }

  Plan plan_;
  Json problem_;
  std::vector<std::byte> block_;
};

/// Changes one result, counted in row-major order.
inline auto scaling(std::int64_t i, float factor) {
  return [=](const Arguments& x) {
    const Tensor out = x.tensor("out");
    store_float(out.data, out.dtype, i, factor * load_float(out.data, out.dtype, i));
  };
}

}  // namespace dropforge::bench
