#include "bench/entrant.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace dropforge::bench {
namespace {

using dataset::Solution;

/// The format leaves `target_hardware` unchecked, so only a baseline is held to it.
std::string obstacle_of(const Solution& solution, Device device) {
  const auto is_cpu = [](const std::string& target) { return target == "CPU"; };
  const bool baseline = solution.author == kBaseline;
  if (device.kind == Device::Kind::kWebGpu) return "only the library runs on WebGPU";
  if (device != Device::cpu()) {
    return baseline && std::ranges::all_of(solution.target_hardware, is_cpu) ? "it is for the CPU"
                                                                             : "";
  }
  const char* const interpret = std::getenv("TRITON_INTERPRET");
  const bool interpreted = solution.language == Solution::Language::kTriton &&
                           interpret != nullptr && interpret == std::string_view("1");
  const bool portable = interpreted || solution.language == Solution::Language::kPython ||
                        solution.language == Solution::Language::kCpp;
  const bool meant = !baseline || std::ranges::any_of(solution.target_hardware, is_cpu);
  return portable && meant ? "" : "it needs a GPU";
}

}  // namespace

Entrant library_entrant(Backend backend) {
  return {.name = backend == Backend::kGeneral ? "dropforge-general" : kLibrary,
          .author = kLibrary,
          .setup = {{"backend", backend}},
          .backend = backend};
}

Entrant solution_entrant(const Solution& solution, Device device) {
  const char* binding = solution.binding == Solution::Binding::kTorch ? "torch" : "tvm-ffi";
  Entrant entrant{.name = solution.name,
                  .author = solution.author,
                  .setup = {{"builder", solution.compiled() ? binding : "python"},
                            {"sources", solution.sources},
                            {"file", solution.entry_file},
                            {"symbol", solution.entry_symbol},
                            {"returns", !solution.destination_passing},
                            {"dependencies", solution.dependencies},
                            {"cflags", solution.cflags},
                            {"cuda_cflags", solution.cuda_cflags},
                            {"ld_flags", solution.ld_flags},
                            {"baseline", solution.author == kBaseline}},
                  .obstacle = obstacle_of(solution, device)};

  const Json document = Json::parse(solution.text);
  const auto extension = dataset::extension_of(dataset::Field(document, solution.place));
  if (!extension) return entrant;
  if (const auto prepares = extension->find("prepares")) {
    if (!entrant.is_baseline()) prepares->fail("only a baseline may work outside the timed call");
    entrant.setup["prepares"] = prepares->boolean();
  }
  if (const auto packs = extension->find("packs")) {
    if (entrant.setup.value("prepares", false)) packs->fail("cannot go with prepares");
    entrant.setup["packs"] = packs->boolean();
  }
  if (const auto axes = extension->find("tunes_on")) entrant.tunes_on = axes->strings();
  return entrant;
}

Entrant reference_entrant(const dataset::Definition& definition) {
  return {.name = "reference",
          .setup = {{"builder", "python"},
                    {"sources", {{"reference.py", definition.reference}}},
                    {"file", "reference.py"},
                    {"symbol", "run"},
                    {"returns", true},
                    {"casts", true}},
          .obstacle = definition.reference.empty() ? "the definition has none" : ""};
}

void Worker::start() {
  if (!entrant_.obstacle.empty()) failure_.emplace(Status::kSkipped, entrant_.obstacle);
  if (failure_ || alive()) return;
  loaded_ = false;
  try {
    process_.emplace(entrant_.backend ? std::vector<std::string>{launch_.program, "worker"}
                                      : std::vector<std::string>{launch_.python, "-u", "-m",
                                                                 "dropforge._worker"});
  } catch (const Failure& failure) {
    failure_ = failure;
  }
}

void Worker::load(Patience patience) {
  start();
  if (failure_) throw Failure(*failure_);
  if (loaded_) return;
  try {
    // Starting is none of the solution's doing, so it is not held to the solution's timeout.
    // Beside WebGPU, a definition's reference runs on the CPU.
    const auto [kind, index] = launch_.device;
    ask({{"do", "open"},
         {"device", kind == Device::Kind::kCuda ? index : -1},
         {"webgpu", kind == Device::Kind::kWebGpu && entrant_.backend}},
        {std::max(patience.timeout, std::chrono::seconds(300)), patience.deadline});
  } catch (const Failure& failure) {
    const std::string& host = entrant_.backend ? launch_.program : launch_.python;
    failure_.emplace(Status::kSkipped, "no worker started in " + host + ": " + failure.what());
    throw Failure(*failure_);
  }
  try {
    libs_ = ask({{"do", "load"}, {"solution", entrant_.setup}}, patience).at("libs");
    loaded_ = true;
  } catch (const Failure& failure) {
    failure_ = failure;
    throw;
  }
}

}  // namespace dropforge::bench
