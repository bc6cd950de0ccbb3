// Runs and times calls: the one way, for every solution and processor.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/worker/callee.h"

namespace dropforge::bench {

struct Sampling {
  int warmup_runs = 2;
  int iterations = 11;
};

double median_of_samples(Sampling sampling, const std::function<double()>& sample);

struct Timing {
  double us = 0;  ///< of one call
  std::string note;
};

/// `block` is the problem in host memory. Each method leaves in it what a call made of it.
class Timer {
 public:
  /// `prepares`: the callee keeps converted copies of its inputs.
  Timer(Processor& processor, Callee& callee, bool prepares)
      : processor_(processor), callee_(callee), prepares_(prepares) {}

  /// One direct call.
  void run(const Json& problem, std::byte* block);

  /// On a card, a graph holds a call for each set and lap. The sets together exceed the L2, so that
  /// no call finds its operands cached. The results are those of one more replay of that graph.
  Timing time(const Json& problem, std::byte* block, Sampling sampling);

 private:
  /// An input of which host memory holds only the first period.
  struct Repeat {
    std::size_t offset;
    std::size_t period;
    std::size_t bytes;
  };

  void bind(const Json& problem);
  void copy_held(std::byte* to, const std::byte* from);
  void restore(const std::byte* block, int sets);
  void replicate(int sets);
  void read_back(int set, std::byte* block);

  Processor& processor_;
  Callee& callee_;
  bool prepares_;
  Json problem_;
  std::size_t bytes_ = 0;        ///< of a set
  std::vector<Repeat> repeats_;  ///< by rising offset
  std::size_t capacity_ = 0;
  std::shared_ptr<std::byte> memory_;
  std::vector<std::byte*> sets_;
  bool has_run_ = false;  ///< The first set holds the inputs of an earlier trial.
};

}  // namespace dropforge::bench
