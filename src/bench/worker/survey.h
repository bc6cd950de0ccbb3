// What a call launches on a card, read from its graph.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/worker/protocol.h"

namespace dropforge::bench {

class Callee;
class Processor;

/// All of a call's launches of one kernel on one grid.
struct Kernel {
  std::string name;
  std::int64_t blocks = 0;
  int threads = 0;        ///< of a block
  int blocks_per_sm = 0;  ///< that fit at once
  double share = 0;       ///< of the call's time
};

struct Launches {
  int multiprocessors = 0;
  int count = 0;                ///< of kernels, copies and fills
  std::vector<Kernel> kernels;  ///< the longest few, longest first
};

void to_json(Json& json, const Launches& launches);
void from_json(const Json& json, Launches& launches);

/// Records one call of a callee that has been timed on a card, and replays it with an event after
/// each launch. Throws DeviceError if that cannot be done.
Launches survey(Processor& processor, Callee& callee);

}  // namespace dropforge::bench
