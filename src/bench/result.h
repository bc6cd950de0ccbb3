// What became of a solution on a workload, and the trace that records it.
#pragma once

#include <optional>
#include <string>

#include "bench/explain.h"
#include "bench/plan.h"
#include "dataset/traces.h"

namespace dropforge::bench {

struct Speedup {
  std::string over;
  double factor = 0;
};

struct Result {
  const Task* task;
  const Job* job;
  const Entrant* entrant;
  Status status = Status::kPassed;
  std::string log = {};
  std::optional<double> error = {};  ///< the worst, if there were results to compare
  double us = 0;                     ///< if it passed
  std::optional<Speedup> speedup = {};
  std::optional<Launches> launches = {};
  Json correctness = {};  ///< as in a trace
  Json libs = Json::object();
  std::string timestamp = {};  ///< of a result that an earlier run saved; else empty

  [[nodiscard]] bool passed() const { return status == Status::kPassed; }
  /// It passed, but not by the speed-up that the settings ask for.
  [[nodiscard]] bool too_slow() const;
};

/// Sets the result's `error` and `correctness`.
void record(const Verdict& verdict, const Reference& reference, Result& result);

/// Of a result that passed.
Explanation explain(const Result& result, const Ceilings& ceilings);

Json trace_of(const Result& result, const Hardware& hardware);

/// Takes over a saved trace of this solution, workload and hardware, unless they, the settings or
/// this program have changed since. True if it did.
bool resume(const dataset::Trace& trace, Result& result);

}  // namespace dropforge::bench
