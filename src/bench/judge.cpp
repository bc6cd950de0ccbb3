#include "bench/judge.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <vector>

#include "bench/custom.h"
#include "bench/values.h"

namespace dropforge::bench {
namespace {

using Mode = dataset::Workload::Mode;

/// A baseline is checked for a wrong convention, not for its last bit.
constexpr double kBaselineBound = 1.6e-2;

/// The last is the workload's own, and is the one that is timed.
std::vector<Trial> trials_of(const Task& task, const dataset::Workload& workload) {
  using enum Trial::Kind;
  if (workload.mode == Mode::kBenchmarkOnly) return {Trial{}};
  const auto is_stranger = [](const Entrant& e) { return !e.backend && !e.is_baseline(); };
  const int draws = task.settings.num_trials;
  std::vector<Trial> trials;
  if (draws > 1 || std::ranges::any_of(task.entrants, is_stranger)) {
    trials = {{kShifted, draws + 1}, {kSmall, draws}};
    // An absolute tolerance was chosen for the usual inputs, and is unfair to any others.
    if (workload.tolerance) trials = {{kUsual, draws + 1}, {kRedrawn, draws}};
  }
  for (int draw = draws - 1; draw >= 0; --draw) trials.push_back({kUsual, draw});
  return trials;
}

std::string setting_of(Trial trial, bool replayed) {
  if (trial.kind == Trial::Kind::kSmall) return "with small inputs: ";
  if (trial.kind == Trial::Kind::kShifted) return "with inputs of mean 1 and deviation 2: ";
  if (trial.draw != 0) return "with draw " + std::to_string(trial.draw) + ": ";
  return replayed ? "in a CUDA graph, which misses work that is on another stream: " : "";
}

/// FlashInfer-Bench lets a sparse attention that returns its outputs stop before its last, lse.
bool may_leave_out_lse(const dataset::Definition& definition) {
  return definition.name.starts_with("dsa_sparse_attention") && definition.outputs.size() == 2 &&
         definition.outputs.back().name == "lse";
}

/// In pieces, so that each answer is short and comes within the timeout.
std::vector<std::int64_t> call_again(Worker& worker, int calls, std::int64_t results_per_call,
                                     Patience patience) {
  const int most = std::clamp<std::int64_t>(50'000 / results_per_call, 1, 50);
  std::vector<std::int64_t> results;
  for (int done = 0; done < calls; done += most) {
    const Json more = worker.consult("repeat", std::min(most, calls - done), patience);
    results.insert(results.end(), more.begin(), more.end());
  }
  return results;
}

/// SOL-ExecBench accepts -inf only where a row says so.
void check_negative_infinity(const Layout& layout, const std::byte* right) {
  const auto& tolerance = layout.workload().tolerance;
  if (!tolerance || tolerance->allow_negative_inf) return;
  for (const auto& [name, array] : layout.arrays()) {
    if (array.is_output() && Values(array, right).find([](double y) { return y == -INFINITY; })) {
      throw Failure(Status::kSkipped, name + " holds -inf, and allow_negative_inf is not set");
    }
  }
}

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() || part.empty() ? "" : "; ") + part;
  return text;
}

bool has_narrow_inputs(const Layout& layout) {
  return std::ranges::any_of(layout.arrays(), [](const auto& entry) {
    const Array& array = entry.second;
    return !array.is_output() && array.codec->is_float() && array.codec->bytes <= 2;
  });
}

}  // namespace

/// One trial of one workload.
struct Judge::Round {
  Job job;  ///< with what this trial's custom inputs turned out to be
  Trial trial;
  Json problem = {};
  std::byte* inputs = nullptr;
  Reference reference = {};
  std::unique_ptr<Answers> answers = {};  ///< in place of the reference's, where there are many

  [[nodiscard]] bool timed() const { return trial.draw == 0; }
  [[nodiscard]] Arguments arguments() const { return {problem, inputs}; }

  /// Gives a worker the inputs, and returns where its results will be.
  std::byte* hand_to(Worker& worker, Patience patience) const {
    worker.load(patience);
    std::byte* const block = worker.block(job.layout);
    job.layout.copy_block(block, inputs);
    return block;
  }
};

void Judge::judge(const Job& job, std::span<const Attempt> attempts) {
  const auto fail = [](Result& result, Status status, const std::string& log) {
    result.status = status;
    result.log = log;
    result.error.reset();
    result.correctness = nullptr;
  };
  for (const auto& [worker, result] : attempts) {
    try {
      if (!job.obstacle.empty()) throw Failure(Status::kSkipped, job.obstacle);
      if (Clock::now() >= patience_.deadline) throw Failure(Status::kSkipped, "the deadline came");
      worker->load(patience_);
      result->libs = worker->libs();
    } catch (const Failure& failure) {
      fail(*result, failure.status, failure.what());
    }
  }

  for (const Trial trial : trials_of(task_, *job.workload)) {
    std::vector<Attempt> running;
    std::ranges::copy_if(attempts, std::back_inserter(running), [&](const Attempt& attempt) {
      const Result& result = *attempt.result;
      return result.passed() && (trial.draw == 0 || !result.entrant->is_baseline());
    });
    if (running.empty()) continue;

    std::optional<Round> round;
    try {
      round = prepare(job, trial);
    } catch (const Failure& failure) {
      if (trial.kind != Trial::Kind::kUsual) continue;  // These inputs are not in its domain.
      for (const Attempt& attempt : running) {
        fail(*attempt.result, Status::kSkipped, std::string("no reference: ") + failure.what());
      }
      return;
    }
    for (const Attempt& attempt : running) {
      try {
        try_out(*round, attempt);
      } catch (const Failure& failure) {
        fail(*attempt.result, failure.status, failure.what());
      }
    }
  }
}

Judge::Round Judge::prepare(const Job& job, Trial trial) {
  const bool custom = has_custom_inputs(*job.workload);
  Round round{custom ? make_custom_inputs(job, trial, reference_worker_, patience_) : job, trial};
  const Layout& layout = round.job.layout;
  const Rotation rotation = hardware_.rotation(job.cost, layout.repeats() ? layout.bytes() : 0);
  round.problem = layout.problem(rotation.sets);
  round.problem["laps"] = rotation.laps;
  if (may_leave_out_lse(*task_.definition)) round.problem["least_outputs"] = 1;
  round.inputs = inputs_.reserve(layout.bytes());
  fill_block(*round.job.workload, layout, trial, round.inputs);
  if (custom) fetch_custom_inputs(round.job, reference_worker_, patience_, round.inputs);
  if (job.workload->mode != Mode::kBenchmarkOnly) solve(round);
  return round;
}

void Judge::solve(Round& round) {
  const Layout& layout = round.job.layout;
  const Operator* op = task_.op;
  Reference& reference = round.reference;
  if (task_.rule != nullptr) {
    if (const std::string why = task_.rule->obstacle(layout); !why.empty()) {
      throw Failure(Status::kSkipped, why);
    }
    round.answers = task_.rule->solve(layout, round.inputs, task_.settings);
  }
  if (op != nullptr && op->reference != nullptr) {
    reference = op->reference(round.arguments(), round.trial.seed(*round.job.workload));
  } else {
    reference.whole = round.hand_to(reference_worker_, patience_);
    reference_worker_.ask({{"do", "run"}, {"problem", layout.problem(1)}}, patience_);
    reference.groups = op != nullptr ? op->groups(round.arguments()) : row_groups(layout);
    add_changed_inputs(layout, round.inputs, reference);
    for (const auto& [name, groups] : reference.groups) reference.groups_in_all += groups.size();
    reference.groups_checked = reference.groups_in_all;
    check_negative_infinity(layout, reference.whole);
  }
  if (!is_usable(reference, layout)) {
    throw Failure(Status::kSkipped, "it is not finite, so the inputs are outside its domain");
  }
  if (!round.answers) return;
  // A rule is chosen by a name, so it may not be what this definition means.
  if (const Verdict own = round.answers->check(reference.whole, {}); !own.faults.empty()) {
    throw Failure(Status::kSkipped, "it breaks the rule for its kind: " + own.faults.front());
  }
}

void Judge::try_out(const Round& round, Attempt attempt) {
  Result& result = *attempt.result;
  const Sampling sampling = task_.settings.sampling;
  std::byte* const block = round.hand_to(*attempt.worker, patience_);
  const Json answer = attempt.worker->ask({{"do", round.timed() ? "time" : "run"},
                                           {"problem", round.problem},
                                           {"warmup_runs", sampling.warmup_runs},
                                           {"iterations", sampling.iterations}},
                                          patience_);

  const bool was_right = result.error.has_value() && !round.answers;
  const Verdict verdict = check(round, *attempt.worker, block);
  record(verdict, round.reference, result);
  if (!verdict.faults.empty()) {
    result.status = Status::kIncorrectNumerical;
    result.log =
        setting_of(round.trial, was_right && hardware_.device.kind == Device::Kind::kCuda) +
        joined(verdict.faults);
  } else if (round.timed()) {
    result.us = check_time(round, answer.value("us", 0.0));
    result.log = joined({verdict.note, answer.value("note", "")});
  }
}

Verdict Judge::check(const Round& round, Worker& worker, std::byte* block) const {
  const Layout& layout = round.job.layout;
  if (layout.workload().mode == Mode::kBenchmarkOnly) {
    return {.note = "not checked: its eval_mode is benchmark_only"};
  }
  Verdict verdict;
  if (round.answers) {
    const Repeat repeat = [&](int calls) {
      return call_again(worker, calls, layout.find(task_.definition->outputs.front().name)->count,
                        patience_);
    };
    // Small logits give almost even odds, which would tell little for so many calls.
    verdict =
        round.answers->check(block, round.trial.kind == Trial::Kind::kSmall ? Repeat() : repeat);
  } else if (round.problem.contains("least_outputs") && !worker.entrant().backend &&
             worker.consult("count_outputs", nullptr, patience_) == 1) {
    Reference without = round.reference;
    without.groups.erase("lse");
    verdict = compare(layout, round.inputs, block, without, bounds_of(round, worker.entrant()));
    verdict.note = "lse is left out";
  } else {
    verdict =
        compare(layout, round.inputs, block, round.reference, bounds_of(round, worker.entrant()));
  }
  check_other_bytes(layout, round.inputs, block, verdict);
  return verdict;
}

Bounds Judge::bounds_of(const Round& round, const Entrant& entrant) const {
  const Layout& layout = round.job.layout;
  const Settings& settings = task_.settings;
  Bounds bounds{.elementwise = settings.elementwise(layout.workload())};
  if (layout.workload().tolerance && !settings.relative_l2) {
    // The row's own rule decides. This bound only keeps an atol from letting zeros pass.
    bounds.pooled = true;
    for (const auto& [name, array] : layout.arrays()) {
      bounds.relative_l2[name] = std::clamp(bounds.elementwise->rtol, 0.1, 0.5);
    }
    return bounds;
  }
  const Operator* op = task_.op;
  const Hardware* hardware = entrant.backend ? &hardware_ : nullptr;
  const Backend backend = entrant.backend.value_or(Backend::kAuto);
  const auto usual_bound = [&](const std::string& name, const Codec& result) {
    if (op == nullptr) return error_bound(result, has_narrow_inputs(layout));
    if (op->bound != nullptr) return result.is_float() ? op->bound(hardware, backend) : 0;
    if (entrant.backend && name == op->fp32_output) return error_bound(result, false);
    return error_bound(result, op->tensor_cores(round.arguments(), hardware, backend));
  };
  for (const auto& [name, array] : layout.arrays()) {
    double bound = usual_bound(name, *array.codec);
    if (array.codec->is_float()) {
      bound = settings.relative_l2.value_or(bound);
      if (entrant.is_baseline()) bound = std::max(bound, kBaselineBound);
    }
    bounds.relative_l2[name] = bound;
  }
  if (entrant.is_baseline()) bounds.elementwise.reset();
  return bounds;
}

double Judge::check_time(const Round& round, double us) const {
  const double least = hardware_.peaks.least_us(round.job.least, round.problem.at("sets"));
  if (us > 0 && us >= least) return us;
  std::ostringstream log;
  log << "it reports " << us << " us, but the hardware's peak rates allow no less than " << least;
  throw Failure(Status::kRuntimeError, log.str());
}

}  // namespace dropforge::bench
