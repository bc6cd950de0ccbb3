#include "bench/plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <tuple>

#include "bench/custom.h"
#include "bench/domain.h"
#include "bench/indexer.h"
#include "bench/inputs.h"
#include "bench/sampler.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

using dataset::Workload;

constexpr const char* kAll = "all";

bool has(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

void check_names(const dataset::Dataset& dataset, const Choice& choice) {
  for (const std::string& name : choice.definitions) {
    if (!dataset.definitions.contains(name)) {
      throw std::invalid_argument("the dataset has no definition named " + name);
    }
  }
  std::vector<std::string> known{kLibrary, kBaseline, kAll};
  for (const dataset::Solution& solution : dataset.solutions) known.push_back(solution.name);
  for (const std::string& name : choice.solutions) {
    if (!has(known, name)) throw std::invalid_argument("the dataset has no solution named " + name);
  }
  std::set<std::string> tags;
  for (const Workload& each : dataset.workloads) tags.insert(each.tags.begin(), each.tags.end());
  for (const std::string& tag : choice.tags) {
    if (tags.contains(tag)) continue;
    std::string message = "no workload has the tag " + tag + (tags.empty() ? "" : "; there are");
    for (const std::string& other : tags) message.append(" ").append(other);
    throw std::invalid_argument(message);
  }
}

bool matches(const Workload& workload, const Choice& choice) {
  const auto named = [&](const std::string& part) {
    return workload.uuid.find(part) != std::string::npos ||
           workload.definition.find(part) != std::string::npos;
  };
  const auto tagged = [&](const std::string& tag) { return workload.tags.contains(tag); };
  return (choice.definitions.empty() || has(choice.definitions, workload.definition)) &&
         (choice.names.empty() || std::ranges::any_of(choice.names, named)) &&
         (choice.tags.empty() || std::ranges::any_of(choice.tags, tagged));
}

/// Those that were chosen, and with them those that the settings measure them against.
std::vector<Entrant> entrants_of(const Task& task, const dataset::Dataset& dataset,
                                 const Choice& choice) {
  const Settings& settings = task.settings;
  std::vector<Entrant> entrants;
  bool any_chosen = false;
  const auto consider = [&](const std::string& name, bool baseline, const auto& make) {
    const bool chosen = has(choice.solutions, name) || has(choice.solutions, kAll) ||
                        (baseline && has(choice.solutions, kBaseline));
    const bool yardstick = settings.baseline.empty() ? baseline : name == settings.baseline;
    const bool needed = yardstick && (settings.min_speedup || !settings.baseline.empty());
    any_chosen |= chosen;
    if (chosen || needed) entrants.emplace_back(make()).yardstick = yardstick;
  };
  if (task.op != nullptr)
    consider(kLibrary, false, [&] { return library_entrant(choice.backend); });
  for (const dataset::Solution& solution : dataset.solutions) {
    if (solution.definition != task.definition->name) continue;
    consider(solution.name, solution.author == kBaseline,
             [&] { return solution_entrant(solution, choice.device); });
  }
  if (!any_chosen) return {};

  std::ranges::stable_sort(entrants, std::greater(), &Entrant::yardstick);
  if ((settings.min_speedup || !settings.baseline.empty()) && !entrants.front().yardstick) {
    throw std::invalid_argument(task.definition->name + " has no baseline solution" +
                                (settings.baseline.empty() ? "" : " named " + settings.baseline));
  }
  return entrants;
}

Cost library_cost(const Operator& op, const Job& job) {
  // Address space only: of these pages, just those that the cost reads are ever touched.
  Mapping memory;
  std::byte* const block = memory.reserve(job.layout.bytes());
  for (const auto& [name, array] : job.layout.arrays()) {
    const bool is_index =
        !array.is_output() && !array.codec->is_float() && array.spec->dtype != "int8";
    if (is_index || std::ranges::count(op.cost_reads, name) != 0) {
      fill_input(*job.workload, name, array, {}, block);
    }
  }
  try {
    return op.cost(Arguments(job.layout.problem(1), block));
  } catch (const ArgumentError& error) {
    throw dataset::FileError(job.workload->place + ": " + error.what());
  }
}

/// What the files ask for that cannot be honoured, by name; or nothing.
std::string obstacle_of(const Task& task, const Job& job) {
  if (!task.definition->custom_correctness.empty()) {
    return "custom_correctness_entrypoint is not supported";
  }
  for (const auto& [name, spec] : job.workload->tensors) {
    if (std::holds_alternative<dataset::Shards>(spec.source)) {
      return name + ": shards are for a job on several cards, which is not supported";
    }
    if (job.workload->tolerance && spec.dtype.starts_with("float4") &&
        std::holds_alternative<dataset::Random>(spec.source)) {
      return name + ": a random FP4 input is not supported, as SOL-ExecBench halves its last axis";
    }
  }
  if (task.op != nullptr && has_custom_inputs(*job.workload)) {
    return "custom inputs are not supported for an operator of the library";
  }
  return task.rule != nullptr && !has_custom_inputs(*job.workload) ? task.rule->obstacle(job.layout)
                                                                   : "";
}

Job make_job(const Task& task, Workload workload) {
  std::ignore = Layout(*task.definition, workload);  // It refuses sizes too large to settle.
  settle_inputs(*task.definition, workload);
  if (task.op != nullptr && task.op->settle != nullptr) task.op->settle(workload);
  Job job(*task.definition, std::move(workload));
  job.obstacle = obstacle_of(task, job);
  if (!job.obstacle.empty()) return job;

  // An unknown operator may read only part of an input, such as a page pool.
  for (const auto& [name, array] : job.layout.arrays()) {
    const double bytes = array.count * array.codec->bytes;
    job.cost.bytes += bytes;
    if (array.is_output() && array.spec->in_place.empty()) job.least.bytes += bytes;
  }
  check_sources(*job.workload, job.layout);
  if (task.op != nullptr) job.least = job.cost = library_cost(*task.op, job);
  return job;
}

bool device_lacks(const Operator* op, const Workload& workload, Device device) {
  if (op == nullptr || device.kind != Device::Kind::kWebGpu) return false;
  return op->on_webgpu == nullptr || !op->on_webgpu(workload);
}

const Rule* find_rule(const dataset::Definition& definition) {
  const Rule* sampler = find_sampler(definition);
  return sampler != nullptr ? sampler : find_indexer(definition);
}

}  // namespace

Plan make_plan(const dataset::Dataset& dataset, const Choice& choice, const Config& config) {
  check_names(dataset, choice);
  std::map<std::string, std::vector<const Workload*>> workloads;
  for (const Workload& workload : dataset.workloads) {
    if (matches(workload, choice)) workloads[workload.definition].push_back(&workload);
  }

  Plan plan;
  for (const auto& [name, list] : workloads) {
    const dataset::Definition& definition = dataset.definitions.at(name);
    Task task{&definition, find_operator(name), find_rule(definition), config.resolve(definition)};
    task.entrants = entrants_of(task, dataset, choice);
    if (task.entrants.empty()) {
      plan.unimplemented += list.size();
      continue;
    }
    const Cost limit = task.op != nullptr ? task.op->quick_limit : kQuickLimit;
    for (const Workload* workload : list) {
      if (device_lacks(task.op, *workload, choice.device)) {
        ++plan.unimplemented;
        continue;
      }
      Job job = make_job(task, *workload);
      if (choice.quick && (job.cost.bytes > limit.bytes || job.cost.flop > limit.flop)) {
        ++plan.too_slow;
      } else {
        task.jobs.push_back(std::move(job));
      }
    }
    if (!task.jobs.empty()) plan.tasks.push_back(std::move(task));
  }
  return plan;
}

}  // namespace dropforge::bench
