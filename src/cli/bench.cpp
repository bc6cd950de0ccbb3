#include "cli/bench.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iostream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "bench/report.h"
#include "bench/run.h"
#include "core/device.h"
#include "dropforge/webgpu.h"

namespace dropforge::cli {
namespace {

namespace fs = std::filesystem;
using bench::printable;
using dataset::Json;

struct BenchOptions {
  std::string folder = "dataset";
  std::string device = "auto";
  std::string backend = "auto";
  std::string config;
  std::string python;
  std::vector<std::string> definitions;
  std::vector<std::string> solutions;
  std::vector<std::string> names;
  std::vector<std::string> tags;
  std::map<std::string, std::string> settings;  ///< by a config's keys
  int deadline = 1'000'000;                     ///< in seconds from the start
  bool all = false;
  bool save = false;
  bool resume = false;
  bool explain = false;
  bool json = false;
};

Device parse_device(const std::string& text) {
  if (text == "auto") return cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
  if (text == "cpu") return Device::cpu();
  if (text == "webgpu") return {Device::Kind::kWebGpu};
  if (text == "cuda") return Device::cuda();
  if (constexpr std::string_view kPrefix = "cuda:"; text.starts_with(kPrefix)) {
    int index = -1;
    const char* end = text.data() + text.size();
    const char* parsed = std::from_chars(text.data() + kPrefix.size(), end, index).ptr;
    if (parsed == end && index >= 0) return Device::cuda(index);
  }
  throw std::invalid_argument("--device: expected auto, cpu, webgpu, cuda or cuda:N, got " + text);
}

fs::path own_path() { return fs::read_symlink("/proc/self/exe"); }

bench::Launch launch_of(const BenchOptions& options, Device device) {
  return {own_path(), choose_python(options.python), device};
}

bench::Choice choice_of(const BenchOptions& options, const bench::Config& config) {
  bench::Choice choice{
      .definitions = options.definitions.empty() ? config.definitions : options.definitions,
      .names = options.names,
      .tags = options.tags,
      .device = parse_device(options.device),
      .backend = options.backend == "general" ? Backend::kGeneral : Backend::kAuto};
  if (!config.solutions.empty()) choice.solutions = config.solutions;
  if (!options.solutions.empty()) choice.solutions = options.solutions;
  const bool on_cpu = choice.device == Device::cpu();
  if (on_cpu && choice.backend == Backend::kGeneral) {
    throw std::invalid_argument("--backend general chooses among GPU kernels, so it needs a GPU");
  }
  const bool emulated = choice.device.kind == Device::Kind::kWebGpu && webgpu::Gpu().is_software();
  choice.quick = (on_cpu || emulated) && !options.all && options.names.empty();
  return choice;
}

/// Read before anything runs, since a damaged file could not be saved to afterwards.
std::vector<dataset::Trace> saved_traces(const BenchOptions& options) {
  if (!options.save && !options.resume) return {};
  dataset::Findings findings;
  std::vector<dataset::Trace> traces = dataset::read_traces(options.folder, findings);
  findings.raise();
  if (!options.resume) traces.clear();
  return traces;
}

/// Shows, saves and counts results as they come.
class Clerk {
 public:
  Clerk(const BenchOptions& options, const bench::Plan& plan, const bench::Hardware& hardware)
      : options_(options), plan_(plan), hardware_(hardware), table_(plan, hardware.ceilings) {
    for (const bench::Task& task : plan.tasks) {
      expected_ += task.jobs.size() * task.entrants.size();
      only_baselines_ &= std::ranges::all_of(task.entrants, &bench::Entrant::is_baseline);
    }
  }

  void begin() {
    out_ << "Device: " << hardware_.name << "\nFloor: " << hardware_.ceilings.basis
         << ".\nThe error is the worst relative L2 of a head or a row, against the reference.\n";
    if (plan_.too_slow != 0) {
      out_ << "This is a subset for the CPU: " << plan_.too_slow
           << " large workloads are left out, which --all runs too.\n";
    }
    if (plan_.unimplemented != 0) {
      out_ << plan_.unimplemented << " workloads are left out: no solution that was chosen "
           << "implements them on this device.\n";
    }
    if (expected_ != 0) out_ << "\n" << table_.header() << std::flush;
  }

  /// On a terminal, a line that lasts until the next.
  void show_step(const std::string& step) const {
    if (isatty(STDERR_FILENO) == 0) return;
    std::cerr << "\r\033[K";
    if (step.empty()) return;
    std::cerr << '[' << passed_ + failed_ + not_run_ << '/' << expected_ << "] "
              << printable(step).substr(0, 60);
  }

  void take(std::span<const bench::Result> results) {
    show_step("");
    for (const bench::Result& result : results) {
      const bool decides = only_baselines_ || !result.entrant->is_baseline();
      if (result.status == bench::Status::kSkipped) {
        ++not_run_;
        ++skipped_[{result.entrant->name, result.log}];
        rejected_ |= !result.entrant->is_baseline();
        continue;
      }
      const bool accepted = result.passed() && !result.too_slow();
      ++(accepted ? passed_ : failed_);
      rejected_ |= decides && !accepted;
      resumed_ += result.timestamp.empty() ? 0 : 1;
      Json trace = bench::trace_of(result, hardware_);
      if (options_.save || options_.resume) save(result, trace);
      out_ << table_.row(result);
      if (options_.explain && result.passed()) {
        const bench::Explanation explanation = bench::explain(result, hardware_.ceilings);
        out_ << bench::paragraph(explanation);
        trace["evaluation"]["dropforge"]["explanation"] = explanation;
      }
      out_ << std::flush;
      if (options_.json) traces_.push_back(trace);
    }
  }

  /// Returns the exit status.
  int end() {
    rejected_ |= passed_ == 0;
    out_ << "\n";
    Json skipped = Json::array();
    for (const auto& [key, count] : skipped_) {
      const auto& [solution, reason] = key;
      skipped.push_back({{"solution", solution}, {"workloads", count}, {"reason", reason}});
      out_ << printable(solution) << " skipped " << count << ":\n" << bench::excerpt(reason);
    }
    for (const auto& [file, count] : saved_) {
      out_ << "Saved " << count << " in " << printable(file.string()) << "\n";
    }
    out_ << passed_ << " passed, " << failed_ << " failed";
    if (not_run_ != 0) out_ << ", " << not_run_ << " not run";
    if (resumed_ != 0) out_ << "; " << resumed_ << " from an earlier run";
    out_ << "\n";
    if (options_.json) {
      const Json report{{"version", dataset::kFormatVersion},
                        {"hardware", hardware_.name},
                        {"accepted", !rejected_},
                        {"passed", passed_},
                        {"failed", failed_},
                        {"not_run", not_run_},
                        {"resumed", resumed_},
                        {"left_out", plan_.too_slow},
                        {"unimplemented", plan_.unimplemented},
                        {"skipped", skipped},
                        {"traces", traces_}};
      std::cout << report.dump(-1, ' ', false, Json::error_handler_t::replace) << "\n";
    }
    return rejected_ ? kCheckFailed : kAllWell;
  }

 private:
  void save(const bench::Result& result, const Json& trace) {
    if (!result.timestamp.empty()) return;
    const dataset::Definition& definition = *result.task->definition;
    const fs::path file = fs::path(options_.folder) / "traces" / result.entrant->author /
                          definition.op_type / (definition.name + ".jsonl");
    dataset::save_traces(file, {trace});
    ++saved_[file];
  }

  const BenchOptions& options_;
  const bench::Plan& plan_;
  const bench::Hardware& hardware_;
  bench::Table table_;
  std::ostream out_{options_.json ? nullptr : std::cout.rdbuf()};

  bool only_baselines_ = true;
  bool rejected_ = false;
  std::size_t expected_ = 0;
  std::size_t passed_ = 0;
  std::size_t failed_ = 0;
  std::size_t not_run_ = 0;
  std::size_t resumed_ = 0;
  std::map<std::pair<std::string, std::string>, std::size_t> skipped_;  ///< by solution and reason
  std::map<fs::path, std::size_t> saved_;
  std::vector<Json> traces_;
};

int run_bench(const BenchOptions& options) {
  const auto deadline = bench::Clock::now() + std::chrono::seconds(options.deadline);
  const bench::Config config(options.config, options.settings);
  const bench::Choice choice = choice_of(options, config);
  const dataset::Dataset dataset = dataset::read_dataset(options.folder);
  const bench::Plan plan = bench::make_plan(dataset, choice, config);
  bench::Run run{.hardware = bench::describe_hardware(choice.device),
                 .launch = launch_of(options, choice.device),
                 .patience = {config.timeout, deadline},
                 .saved = saved_traces(options),
                 .survey = options.explain};

  Clerk clerk(options, plan, run.hardware);
  run.on_step = [&](const std::string& step) { clerk.show_step(step); };
  run.on_results = [&](std::span<const bench::Result> results) { clerk.take(results); };
  clerk.begin();
  if (plan.tasks.empty()) {
    std::cerr << "dropforge: no workload to run, of the " << dataset.workloads.size() << " in "
              << printable(options.folder) << "\n";
  }
  bench::carry_out(plan, run);
  return clerk.end();
}

}  // namespace

std::string choose_python(const std::string& given) {
  if (!given.empty()) return given;
  const fs::path beside = own_path().parent_path() / "python3";
  return fs::exists(beside) ? beside : "python3";
}

void add_bench_command(CLI::App& app, int& status) {
  const auto shared = std::make_shared<BenchOptions>();
  BenchOptions& options = *shared;
  CLI::App& bench = *app.add_subcommand(
      "bench", "Check and time solutions on a dataset. This runs their code, and is no sandbox");
  bench.callback([shared, &status] { status = run_bench(*shared); });
  const auto add_list = [&](const char* name, std::vector<std::string>& list, const char* help) {
    bench.add_option(name, list, help)->delimiter(',')->allow_extra_args(false);
  };
  bench.add_option("DIR", options.folder, "A dataset")->capture_default_str();
  add_list("--definition", options.definitions, "Only this definition");
  add_list("--solution", options.solutions, "A solution's name, baseline, all, or dropforge");
  add_list("--filter", options.names, "Only workloads whose uuid or definition has this");
  add_list("--tag", options.tags, "Only workloads with one of these tags, such as target or model");
  bench
      .add_option("--device", options.device,
                  "cpu, webgpu, cuda or cuda:N; auto is CUDA if it can be")
      ->capture_default_str();
  bench
      .add_option("--backend", options.backend,
                  "general: no Hopper kernels, or on WebGPU no chunks")
      ->check(CLI::IsMember({"auto", "general"}))
      ->capture_default_str();
  bench.add_option("--python", options.python, "The Python that has the dropforge package");
  bench.add_option("--deadline", options.deadline, "Skip what is not done after so many seconds")
      ->check(CLI::Range(0, 1'000'000));
  bench.add_flag("--all", options.all, "On the CPU, run the large workloads too");
  bench.add_flag("--save", options.save, "Write each result to DIR/traces as it comes");
  bench.add_flag("--resume", options.resume, "--save, and run only what is not yet saved");
  bench.add_flag("--explain", options.explain, "Name what limits each result, and a page to read");
  bench.add_flag("--json", options.json, "Print one JSON object in place of the table");

  bench.add_option("--config", options.config, "A YAML file; the options below override it");
  const auto add_setting = [&](const char* name, const std::string& key, const char* help) {
    bench.add_option_function<std::string>(
        name, [&options, key](const std::string& text) { options.settings[key] = text; }, help);
  };
  add_setting("--baseline", "baseline", "The solution that speed-ups are measured against");
  add_setting("--min-speedup", "min_speedup", "Reject a solution with less of a speed-up");
  add_setting("--relative-l2", "relative_l2", "The bound on the error of a head or a row");
  add_setting("--rtol", "rtol", "Also check each element, with this relative tolerance");
  add_setting("--atol", "atol", "Also check each element, with this absolute tolerance");
  add_setting("--required-matched-ratio", "required_matched_ratio", "The share that must match");
  add_setting("--num-trials", "num_trials", "Draws of the inputs to check");
  add_setting("--warmup-runs", "warmup_runs", "Replays before the timed ones");
  add_setting("--iterations", "iterations", "Timed replays");
  add_setting("--timeout", "timeout_seconds", "Seconds for a build, or for one trial");
}

}  // namespace dropforge::cli
