#include "bench/custom.h"

#include <algorithm>

namespace dropforge::bench {
namespace {

constexpr int kFirstSeed = 200;  // SOL-ExecBench's

bool is_custom(const Json& argument, const dataset::Workload& workload) {
  const auto spec = workload.tensors.find(argument.at("name"));
  return spec != workload.tensors.end() &&
         std::holds_alternative<dataset::Custom>(spec->second.source);
}

Json recipe_of(const Job& job, Trial trial) {
  const dataset::Workload& workload = *job.workload;
  const dataset::Definition& definition = job.layout.definition();
  Json recipe{{"function", definition.custom_inputs},
              {"axes_and_scalars", Json(workload.axes)},
              {"options", Json::parse(workload.text).value("custom_inputs_kwargs", Json())},
              {"seed", (kFirstSeed + workload.seed + trial.draw) % (1U << 31)},
              {"wanted", Json::array()}};
  Json inputs = job.layout.problem(1).at("inputs");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Json& input = inputs[i];
    if (is_custom(input, workload)) {
      if (!definition.inputs[i].shape) input["shape"] = nullptr;
      recipe["wanted"].push_back(input);
    } else if (!input.value("value", Json()).is_null()) {
      recipe["axes_and_scalars"][definition.inputs[i].name] = input.at("value");
    }
  }
  return recipe;
}

}  // namespace

bool has_custom_inputs(const dataset::Workload& workload) {
  return std::ranges::any_of(workload.tensors, [](const auto& entry) {
    return std::holds_alternative<dataset::Custom>(entry.second.source);
  });
}

Job make_custom_inputs(const Job& job, Trial trial, Worker& reference, Patience patience) {
  reference.load(patience);
  const Json made = reference.consult("make_inputs", recipe_of(job, trial), patience);
  dataset::Workload workload = *job.workload;
  for (const auto& [name, input] : made.items()) {
    if (input.is_array()) {
      workload.tensors.at(name).strides = input.get<dataset::Shape>();
      continue;
    }
    workload.tensors.erase(name);
    if (input.is_string()) workload.strings[name] = input;
    if (input.is_number()) workload.scalars[name] = input;
    if (input.is_boolean()) workload.scalars[name] = input == true ? 1 : 0;
  }
  try {
    Job result(job.layout.definition(), std::move(workload));
    result.cost = job.cost;
    result.least = job.least;
    return result;
  } catch (const dataset::FileError& error) {
    throw Failure(Status::kSkipped, error.what());
  }
}

void fetch_custom_inputs(const Job& made, Worker& reference, Patience patience, std::byte* block) {
  Json problem = made.layout.problem(1);
  problem["fetches"] = true;
  std::byte* const theirs = reference.block(made.layout);
  made.layout.copy_block(theirs, block);
  reference.ask({{"do", "run"}, {"problem", problem}}, patience);
  made.layout.copy_block(block, theirs);
}

}  // namespace dropforge::bench
