#include "bench/worker/timer.h"

#include <algorithm>
#include <limits>
#include <random>

namespace dropforge::bench {
namespace {

// How much slower than the median a replay on fresh memory may be, at the best of its tries.
constexpr double kFreshFactor = 1.5;
constexpr double kFreshSlackUs = 100;
constexpr int kFreshTries = 3;

}  // namespace

double median_of_samples(Sampling sampling, const std::function<double()>& sample) {
  for (int i = 0; i < sampling.warmup_runs; ++i) sample();
  std::vector<double> samples(sampling.iterations);
  std::ranges::generate(samples, sample);
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

void Timer::run(const Json& problem, std::byte* block) {
  bind(problem);
  callee_.poison();
  restore(block, 1);
  callee_.prepare(1);
  callee_.call(0);
  read_back(0, block);
  has_run_ = true;
}

Timing Timer::time(const Json& problem, std::byte* block, Sampling sampling) {
  bind(problem);
  const int sets = std::ssize(sets_);
  const int calls = sets * problem.value("laps", 1);
  const auto call_all = [&] {
    for (int call = 0; call < calls; ++call) callee_.call(call % sets);
  };

  // The graph is recorded on an earlier trial's inputs, so what it leaves out comes out wrong.
  const bool stale = has_run_ && !prepares_;
  stale ? replicate(sets) : restore(block, sets);
  callee_.prepare(sets);
  if (processor_.device() != Device::cpu()) call_all();  // A first call may allocate or compile.
  processor_.wait();
  Graph graph = callee_.capture(call_all);
  processor_.wait();
  if (stale) restore(block, sets);
  const auto replay_us = [&] { return processor_.time_us(graph, call_all); };
  const double median = median_of_samples(sampling, replay_us);

  // The replay that is checked starts from poison again. It is timed too, since the others found
  // the answer already in place, and could have skipped the work.
  double fresh = std::numeric_limits<double>::infinity();
  bool agrees = false;
  for (int attempt = 0; attempt < kFreshTries && !agrees; ++attempt) {
    callee_.poison();
    restore(block, sets);
    if (prepares_) {
      callee_.prepare(sets);
      graph = callee_.capture(call_all);
    }
    fresh = std::min(fresh, replay_us());
    agrees = prepares_ || fresh <= kFreshFactor * median + kFreshSlackUs;
  }
  read_back(std::random_device()() % sets, block);
  has_run_ = false;
  if (agrees) return {median / calls, ""};
  return {fresh / calls, "timed on fresh memory: it is much faster when a call is repeated"};
}

void Timer::bind(const Json& problem) {
  if (problem == problem_) return;
  problem_ = nullptr;
  has_run_ = false;
  bytes_ = problem.at("bytes");
  repeats_.clear();
  for (const Json& input : problem.at("inputs")) {
    if (input.value("period", 0) == 0) continue;
    repeats_.push_back({input.at("offset"), input.at("period"), input.at("bytes")});
  }
  sets_.resize(problem.at("sets"));
  if (const std::size_t needed = sets_.size() * bytes_; needed > capacity_) {
    capacity_ = 0;
    memory_.reset();
    memory_ = processor_.allocate(needed);
    capacity_ = needed;
  }
  for (std::size_t set = 0; set < sets_.size(); ++set) sets_[set] = memory_.get() + set * bytes_;
  callee_.bind(problem, sets_);
  problem_ = problem;
}

void Timer::copy_held(std::byte* to, const std::byte* from) {
  std::size_t first = 0;
  for (const auto [offset, period, bytes] : repeats_) {
    processor_.copy(to + first, from + first, offset + period - first);
    first = offset + bytes;
  }
  processor_.copy(to + first, from + first, bytes_ - first);
}

void Timer::restore(const std::byte* block, int sets) {
  copy_held(sets_[0], block);
  for (const auto [offset, period, bytes] : repeats_) {
    std::byte* const data = sets_[0] + offset;
    for (std::size_t done = period; done < bytes; done *= 2) {
      processor_.copy(data + done, data, std::min(done, bytes - done));
    }
  }
  replicate(sets);
}

void Timer::replicate(int sets) {
  for (int set = 1; set < sets; ++set) processor_.copy(sets_[set], sets_[0], bytes_);
  processor_.wait();
}

void Timer::read_back(int set, std::byte* block) {
  processor_.wait();
  callee_.collect(set);
  copy_held(block, sets_[set]);
  processor_.wait();
}

}  // namespace dropforge::bench
