#include "bench/explain.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace dropforge::bench {
namespace {

// Their places in kLimits.
enum {
  kMemory,
  kTensorCores,
  kLaunch,
  kFewBlocks,
  kLastWave,
  kManyKernels,
  kNone,
  kSlowMemory,
  kUnknown,
  kFewerBytes
};

// Shares of a call's time.
constexpr double kPastTheRoof = 1.1;  // The ceilings are rates that were reached, not bounds.
constexpr double kExplained = 0.7;
constexpr double kMost = 0.5;
constexpr double kNotableMemory = 0.3;
constexpr double kNotableIdle = 0.2;

/// Two warps for each of its schedulers.
constexpr int kThreadsToFillSm = 256;

std::string fixed(double value, int decimals = 0) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

std::string percent(double share) { return fixed(100 * share) + "%"; }

std::string counted(std::int64_t count, const std::string& one, const std::string& many) {
  return std::to_string(count) + " " + (count == 1 ? one : many);
}

/// What the call's work would take at the ceilings, as shares of its time.
struct Shares {
  double memory;
  double tensor_cores;  ///< 0 where FLOP are not counted
  double launch;
  int launches;

  [[nodiscard]] double roof() const { return std::max(memory, tensor_cores); }
  [[nodiscard]] double floor() const { return launch + roof(); }

  [[nodiscard]] std::string text() const {
    std::string text = "At the best rates, its bytes take " + percent(memory) + " of the time";
    if (tensor_cores > 0) text += ", its FLOP " + percent(tensor_cores);
    if (launch > 0) text += ", " + counted(launches, "launch", "launches") + " " + percent(launch);
    return text + ".";
  }
};

/// How a kernel's blocks cover the card, if they all take equally long.
class Cover {
 public:
  Cover(const Kernel& kernel, int multiprocessors) : kernel_(kernel), sms_(multiprocessors) {}

  [[nodiscard]] bool has_too_few() const { return kernel_.blocks < enough(); }
  /// The share of the call's time that full waves would save. While all blocks fit at once, the SMs
  /// that get one more than the others set the time.
  [[nodiscard]] double idle() const {
    if (has_too_few()) return kernel_.share * (1 - kernel_.blocks / enough());
    const double rounds = waves() > 1 ? waves() : kernel_.blocks / static_cast<double>(sms_);
    return kernel_.share * (1 - rounds / std::ceil(rounds));
  }

  [[nodiscard]] std::string text() const {
    return kernel_.name + ", with " + percent(kernel_.share) + " of the time, has " +
           counted(kernel_.blocks, "block", "blocks") + " of " + std::to_string(kernel_.threads) +
           " threads for " + std::to_string(sms_) + " SMs that hold " +
           std::to_string(kernel_.blocks_per_sm) + " each" +
           (waves() > 1 ? ": " + fixed(waves(), 2) + " waves." : ".");
  }

 private:
  [[nodiscard]] double enough() const {
    const double wanted = std::ceil(static_cast<double>(kThreadsToFillSm) / kernel_.threads);
    return sms_ * std::min<double>(wanted, kernel_.blocks_per_sm);
  }
  [[nodiscard]] double waves() const {
    return kernel_.blocks / (static_cast<double>(sms_) * kernel_.blocks_per_sm);
  }

  const Kernel& kernel_;
  int sms_;
};

/// The kernels of one kind of bad fit: their idle share in all, and the worst of them.
struct Loss {
  double idle = 0;
  std::optional<Cover> worst;

  void add(const Cover& cover) {
    idle += cover.idle();
    if (!worst || cover.idle() > worst->idle()) worst.emplace(cover);
  }
};

/// For a call that is far from its floor.
Explanation explain_by_grids(const Launches& launches, const Shares& shares) {
  Loss few;
  Loss tail;
  for (const Kernel& kernel : launches.kernels) {
    const Cover cover(kernel, launches.multiprocessors);
    (cover.has_too_few() ? few : tail).add(cover);
  }
  if (const Loss& loss = few.idle > tail.idle ? few : tail; loss.idle >= kNotableIdle) {
    return {kLimits[&loss == &few ? kFewBlocks : kLastWave],
            shares.text() + " " + loss.worst->text() + " Filling the card would save up to " +
                percent(std::min(loss.idle, 1 - shares.floor())) + "."};
  }

  const Kernel& longest = launches.kernels.front();
  const std::string facts = shares.text() + " " + Cover(longest, launches.multiprocessors).text();
  if (longest.share < kMost) {
    return {kLimits[kManyKernels],
            facts + " No kernel takes longer, and what they pass to each other is not counted."};
  }
  if (shares.memory >= std::max(kNotableMemory, 3 * shares.tensor_cores)) {
    return {kLimits[kSlowMemory],
            facts +
                " It probably keeps too few bytes in flight or moves extra ones, unless arithmetic "
                "that the floor leaves out holds it up."};
  }
  if (shares.tensor_cores == 0) {
    return {kLimits[kUnknown], facts + " It may be arithmetic, which the floor leaves out here."};
  }
  return {kLimits[kNone], facts +
                              " So the cause is inside its blocks, such as a serial chain, uneven "
                              "work, vector arithmetic or extra traffic. A profiler tells which."};
}

}  // namespace

void to_json(Json& json, const Explanation& explanation) {
  json = {{"limit", explanation.limit.name},
          {"reason", explanation.reason},
          {"page", explanation.limit.page}};
}

Explanation explain(double us, Cost cost, const Ceilings& ceilings,
                    const std::optional<Launches>& launches) {
  const int count = launches ? launches->count : 1;
  const Shares shares{.memory = cost.bytes / ceilings.bytes_per_us / us,
                      .tensor_cores = cost.flop / ceilings.flop_rate(cost) / us,
                      .launch = count * ceilings.launch_us / us,
                      .launches = count};

  if (shares.memory > kPastTheRoof) {
    return {kLimits[kFewerBytes],
            shares.text() + " So it finds some in a cache, or does not need them all."};
  }
  if (shares.floor() >= kExplained || shares.launch >= kMost) {
    const int nearer = shares.tensor_cores > shares.memory ? kTensorCores : kMemory;
    return {kLimits[shares.launch > shares.roof() ? kLaunch : nearer], shares.text()};
  }
  if (launches && !launches->kernels.empty()) return explain_by_grids(*launches, shares);
  return {kLimits[kUnknown], shares.text() + " Nothing is known of its kernels" +
                                 (shares.tensor_cores > 0 ? "." : ", and arithmetic is left out.")};
}

}  // namespace dropforge::bench
