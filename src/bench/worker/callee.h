// A solution, as the worker that holds it sees it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "bench/worker/processor.h"
#include "bench/worker/protocol.h"

namespace dropforge::bench {

/// A set is one copy of a problem's block, on the processor. Any method may throw Failure.
class Callee {
 public:
  virtual ~Callee() = default;

  /// Returns the versions of the libraries in use. The processor outlives all later calls.
  virtual Json load(const Json& solution, Processor& processor) = 0;
  virtual void bind(const Json& problem, const std::vector<std::byte*>& sets) = 0;
  /// Lets a solution repack the constant inputs of the first `sets` sets, each set's apart, and a
  /// baseline convert any of them to its own conventions.
  virtual void prepare(int sets) = 0;
  /// Spoils what earlier calls left outside the sets: a workspace, or tensors that they returned.
  virtual void poison() = 0;
  virtual void call(int set) = 0;
  virtual Graph capture(const std::function<void()>& work) = 0;
  /// Moves what the set's call returned, if anything, to the set's outputs.
  virtual void collect(int set) = 0;
  /// What only a Python solution or reference is asked, outside any timing.
  virtual Json consult(const std::string& method, const Json& /*argument*/) {
    throw Failure(Status::kRuntimeError, "this worker cannot " + method);
  }
};

/// Answers the judge until it hangs up. Returns the exit status.
int serve(Callee& callee, int socket, int memory);

/// The same for the library's own operators.
int serve_library(int socket, int memory);

}  // namespace dropforge::bench
