// Carries out a plan.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bench/result.h"

namespace dropforge::bench {

struct Run {
  Hardware hardware;
  Launch launch;
  Patience patience;
  std::vector<dataset::Trace> saved;  ///< Those that still hold are not run again.
  bool survey = false;                ///< Results that pass on a card get their launches.
  std::function<void(const std::string&)> on_step;
  /// Gets some solutions' results on one workload, as soon as they are known.
  std::function<void(std::span<const Result>)> on_results;
};

void carry_out(const Plan& plan, const Run& run);

}  // namespace dropforge::bench
