#include "bench/result.h"

#include <cmath>
#include <ctime>
#include <filesystem>
#include <iomanip>
#include <limits>
#include <sstream>

#include "bench/random.h"

namespace dropforge::bench {
namespace {

/// To five digits, which is past the noise of any figure here. JSON has no infinity, so the format
/// spells it as a string.
Json figure(double value) {
  if (!std::isfinite(value)) return "Infinity";
  std::ostringstream text;
  text << std::setprecision(5) << value;
  return Json::parse(text.str()).get<double>();
}

std::string now() {
  const std::time_t time = std::time(nullptr);
  std::tm utc{};
  std::ostringstream text;
  text << std::put_time(gmtime_r(&time, &utc), "%Y-%m-%dT%H:%M:%SZ");
  return text.str();
}

/// Changes with anything that could change the result, installed packages aside.
std::string fingerprint(const Result& result) {
  const auto written = [](const std::filesystem::path& file) {
    std::error_code absent;
    return std::filesystem::last_write_time(file, absent).time_since_epoch().count();
  };
  const Settings& settings = result.task->settings;
  Json parts{result.task->definition->text,
             result.job->workload->text,
             result.entrant->setup,
             written("/proc/self/exe"),
             settings.sampling.warmup_runs,
             settings.sampling.iterations,
             settings.num_trials,
             settings.sampling_validation_trials,
             settings.sampling_tvd_threshold};
  for (const auto& bound :
       {settings.relative_l2, settings.atol, settings.rtol, settings.required_matched_ratio}) {
    parts.push_back(bound.value_or(0));
  }
  for (const auto& file : result.job->workload->files()) parts.push_back(written(file));
  std::ostringstream text;
  text << std::hex << RandomStream(0, parts.dump()).bits(0);
  return text.str();
}

}  // namespace

bool Result::too_slow() const {
  const std::optional<double>& least = task->settings.min_speedup;
  if (!passed() || !least || entrant->yardstick || entrant->is_baseline()) return false;
  if (job->workload->mode == dataset::Workload::Mode::kCorrectnessOnly) return false;
  return !speedup || speedup->factor < *least;
}

void record(const Verdict& verdict, const Reference& reference, Result& result) {
  const Errors worst = verdict.worst();
  Json extra{{"relative_l2_error", figure(worst.error)},
             {"groups_checked", reference.groups_checked},
             {"groups", reference.groups_in_all}};
  if (!verdict.measure.empty()) extra["measure"] = verdict.measure;
  for (const auto& [name, output] : verdict.outputs) {
    extra["outputs"][name] = {{"relative_l2_error", figure(output.errors.error)},
                              {"bound", output.bound}};
  }
  result.error = worst.error;
  result.correctness = {{"max_relative_error", figure(worst.max_relative)},
                        {"max_absolute_error", figure(worst.max_absolute)},
                        {"extra", extra}};
}

Explanation explain(const Result& result, const Ceilings& ceilings) {
  return explain(result.us, result.job->cost, ceilings, result.launches);
}

Json trace_of(const Result& result, const Hardware& hardware) {
  Json libs = hardware.versions;
  libs["dropforge"] = DROPFORGE_VERSION;
  libs.update(result.libs);
  Json ours{{"version", dataset::kFormatVersion},
            {"floor_us", figure(hardware.ceilings.floor_us(result.job->cost))},
            {"floor_basis", hardware.ceilings.basis},
            {"bytes", result.job->cost.bytes},
            {"flop", result.job->cost.flop},
            {"bytes_per_us", figure(hardware.ceilings.bytes_per_us)},
            {"fingerprint", fingerprint(result)}};
  if (const double rate = hardware.ceilings.flop_rate(result.job->cost); std::isfinite(rate)) {
    ours["flop_per_us"] = rate;
    if (result.job->cost.fp8) {
      ours["floor_basis"] = hardware.ceilings.basis + ", with FP8 taken as twice as fast";
    }
  }
  if (result.speedup) {
    ours["baseline"] = result.speedup->over;
    ours["speedup"] = figure(result.speedup->factor);
  }
  if (result.launches) ours["launches"] = *result.launches;
  Json performance;
  if (result.passed()) {
    // The definition's Python reference is not timed; 0 is the format's default for these two.
    performance = {{"latency_ms", figure(result.us / 1e3)},
                   {"reference_latency_ms", 0.0},
                   {"speedup_factor", 0.0}};
  }
  const dataset::Workload& workload = *result.job->workload;
  return {{"definition", workload.definition},
          {"workload", Json::parse(workload.text)},
          {"solution", result.entrant->name},
          {"evaluation",
           {{"status", result.status},
            {"environment", {{"hardware", hardware.name}, {"libs", libs}}},
            {"timestamp", result.timestamp.empty() ? now() : result.timestamp},
            {"log", result.log},
            {"correctness", result.correctness},
            {"performance", performance},
            {"dropforge", ours}}}};
}

bool resume(const dataset::Trace& trace, Result& result) {
  using Pointer = Json::json_pointer;
  const Json evaluation = Json::parse(trace.text).at("evaluation");
  if (evaluation.value(Pointer("/dropforge/fingerprint"), Json()) != fingerprint(result)) {
    return false;
  }
  result.status = evaluation.at("status");
  result.log = trace.log;
  result.timestamp = trace.timestamp;
  result.libs = evaluation.at("environment").at("libs");
  result.correctness = evaluation.at("correctness");
  if (const Pointer launches("/dropforge/launches"); evaluation.contains(launches)) {
    result.launches = evaluation.at(launches).get<Launches>();
  }
  if (trace.performance) result.us = trace.performance->latency_ms * 1e3;
  if (trace.correctness) {
    const Json& error = result.correctness.at("extra").at("relative_l2_error");
    result.error =
        error.is_number() ? error.get<double>() : std::numeric_limits<double>::infinity();
  }
  return true;
}

}  // namespace dropforge::bench
