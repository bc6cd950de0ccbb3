#include "bench/run.h"

#include <algorithm>
#include <array>
#include <map>

#include "bench/crew.h"
#include "bench/judge.h"

namespace dropforge::bench {
namespace {

/// Each worker holds PyTorch and a context on the card.
constexpr std::size_t kSolutionsAtOnce = 16;

/// By definition, workload and solution.
using Saved = std::map<std::array<std::string, 3>, const dataset::Trace*>;

/// Warming up may take this much of the time that is left.
Patience for_warming_up(Patience patience) {
  const Clock::time_point now = Clock::now();
  return {patience.timeout, now + (patience.deadline - now) / 5 * 4};
}

/// A failure here leaves the verdict alone.
void survey(Attempt attempt, Patience patience) {
  Result& result = *attempt.result;
  if (!result.passed()) return;
  const auto note = [&](const char* why) {
    result.log += (result.log.empty() ? "" : "; ") + std::string("no survey of launches: ") + why;
  };
  try {
    result.launches = attempt.worker->ask({{"do", "survey"}}, patience).get<Launches>();
  } catch (const Failure& failure) {
    note(failure.what());
  } catch (const Json::exception& error) {
    note(error.what());
  }
}

class TaskRun {
 public:
  TaskRun(const Task& task, const Run& run, const Saved& saved)
      : task_(task),
        run_(run),
        saved_(saved),
        judge_(task, run.hardware, run.launch, run.patience) {}

  void carry_out(std::span<const Entrant> entrants) {
    std::vector<Result> results;
    for (const Job& job : task_.jobs) {
      for (const Entrant& entrant : entrants) results.push_back(recall(job, entrant));
    }
    std::vector<const Result*> open;
    for (const Result& result : results) {
      if (result.timestamp.empty()) open.push_back(&result);
    }

    run_.on_step("starting the solutions of " + task_.definition->name);
    Crew crew(open, run_.launch);
    crew.warm_up(for_warming_up(run_.patience));
    for (std::size_t first = 0; first < results.size(); first += entrants.size()) {
      finish(std::span(results).subspan(first, entrants.size()), crew);
    }
  }

 private:
  Result recall(const Job& job, const Entrant& entrant) const {
    Result result{&task_, &job, &entrant};
    const auto found = saved_.find({task_.definition->name, job.workload->uuid, entrant.name});
    if (found != saved_.end()) resume(*found->second, result);
    return result;
  }

  /// `results` are of one workload.
  void finish(std::span<Result> results, Crew& crew) {
    const Job& job = *results.front().job;
    run_.on_step(job.workload->uuid);
    std::vector<Attempt> attempts;
    for (Result& result : results) {
      if (result.timestamp.empty()) attempts.push_back({&crew.worker_for(result), &result});
    }
    judge_.judge(job, attempts);
    if (run_.survey && run_.hardware.device.kind == Device::Kind::kCuda) {
      for (const Attempt& attempt : attempts) survey(attempt, run_.patience);
    }

    Best& best = best_[&job];
    for (Result& result : results) {
      if (!result.passed()) continue;
      if (result.entrant->yardstick) {
        if (!best.entrant || result.us < best.us) best = {result.entrant, result.us};
      } else if (best.entrant) {
        result.speedup = {best.entrant->name, best.us / result.us};
      }
    }
    run_.on_results(results);
  }

  /// The fastest yardstick so far. They all run before any other solution.
  struct Best {
    const Entrant* entrant = nullptr;
    double us = 0;
  };

  const Task& task_;
  const Run& run_;
  const Saved& saved_;
  Judge judge_;
  std::map<const Job*, Best> best_;
};

}  // namespace

void carry_out(const Plan& plan, const Run& run) {
  Saved saved;
  for (const dataset::Trace& trace : run.saved) {
    if (trace.hardware != run.hardware.name) continue;
    saved[{trace.definition, trace.uuid, trace.solution}] = &trace;
  }
  for (const Task& task : plan.tasks) {
    TaskRun task_run(task, run, saved);
    for (std::span rest(task.entrants); !rest.empty();) {
      const std::size_t count = std::min(rest.size(), kSolutionsAtOnce);
      task_run.carry_out(rest.first(count));
      rest = rest.subspan(count);
    }
  }
}

}  // namespace dropforge::bench
