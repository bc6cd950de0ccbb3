// What limits a result, reasoned from its figures.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "bench/hardware.h"
#include "bench/worker/survey.h"

namespace dropforge::bench {

struct Limit {
  const char* name;
  const char* page;  ///< of the wiki
};

inline constexpr std::array kLimits{
    Limit{"memory", "pattern-memory-bound"},
    Limit{"tensor cores", "pattern-compute-bound"},
    Limit{"launch", "hw-pdl-gdc"},
    Limit{"too few blocks", "pattern-low-sm-utilization"},
    Limit{"a partial last wave", "pattern-tail-effect"},
    Limit{"many kernels", "technique-epilogue-fusion"},
    Limit{"none of those measured", "pattern-low-sm-utilization"},
    Limit{"memory, below its best rate", "pattern-memory-bound"},
    Limit{"unknown", "pattern-compute-bound"},
    Limit{"fewer bytes than counted", "technique-benchmarking"},
};

struct Explanation {
  Limit limit;
  std::string reason;  ///< in sentences
};

void to_json(Json& json, const Explanation& explanation);

/// For a call that took `us`, which is positive.
Explanation explain(double us, Cost cost, const Ceilings& ceilings,
                    const std::optional<Launches>& launches);

}  // namespace dropforge::bench
