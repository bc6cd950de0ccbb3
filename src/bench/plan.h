// Chooses what to run, and finds out beforehand whether it can be.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "bench/config.h"
#include "bench/entrant.h"
#include "bench/operator.h"
#include "bench/rule.h"
#include "dataset/dataset.h"

namespace dropforge::bench {

struct Job {
  Job(const dataset::Definition& definition, dataset::Workload settled)
      : workload(std::make_shared<const dataset::Workload>(std::move(settled))),
        layout(definition, *workload) {}

  std::shared_ptr<const dataset::Workload> workload;  ///< with every input's source settled
  Layout layout;
  Cost cost = {};             ///< behind the floor
  Cost least = {};            ///< what no solution can avoid
  std::string obstacle = {};  ///< why it cannot be run, or empty
};

/// All that is run of one definition. It borrows from the dataset.
struct Task {
  const dataset::Definition* definition;
  const Operator* op;  ///< null unless the library implements it
  const Rule* rule;    ///< null unless it has more than one right answer
  Settings settings;
  std::vector<Entrant> entrants = {};  ///< yardsticks first
  std::vector<Job> jobs = {};
};

/// Of the first three, an empty list lets everything through.
struct Choice {
  std::vector<std::string> definitions;
  std::vector<std::string> names;  ///< the uuid or the definition contains one of these
  std::vector<std::string> tags;   ///< the workload has one of these
  std::vector<std::string> solutions = {kLibrary};  ///< names, or "baseline", or "all"
  Device device = {};
  Backend backend = Backend::kAuto;
  bool quick = false;  ///< only what two cores check and time in about a second
};

struct Plan {
  std::vector<Task> tasks;
  std::size_t too_slow = 0;       ///< workloads left out by Choice::quick
  std::size_t unimplemented = 0;  ///< workloads that no chosen solution implements
};

/// Throws if a name is unknown or a chosen workload is unsound, so that none fails late for that.
Plan make_plan(const dataset::Dataset& dataset, const Choice& choice, const Config& config);

}  // namespace dropforge::bench
