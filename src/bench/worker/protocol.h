// What the judge and a worker say to each other: a line of JSON each way, over a socket. Tensors
// travel in a block of shared memory, which holds the inputs before a request and all that the
// solution left after it.
//
//   {"do": "open", "device": INDEX or -1}                           -> {}
//   {"do": "load", "solution": {...}}                               -> {"libs": {...}}
//   {"do": "run", "problem": {...}}                                 -> {}
//   {"do": "time", "problem": {...}, "warmup_runs", "iterations"}   -> {"us", "note"}
//   {"do": "survey"}, after "time" on a card                        -> Launches
//   {"do": "consult", "method", "argument"}                         -> {"value"}
//
// Any answer may be {"status", "log", "fatal"} instead. Layout::problem describes a problem.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace dropforge::bench {

using Json = nlohmann::ordered_json;

/// Every byte of a float output, a guard or a workspace before a call: NaN in each floating dtype.
constexpr int kPoison = 0xFF;

/// Those of a trace, and kSkipped, which leaves no trace.
enum class Status : std::uint8_t {
  kRuntimeError,
  kPassed,
  kIncorrectNumerical,
  kIncorrectShape,
  kIncorrectDtype,
  kCompileError,
  kTimeout,
  kSkipped,
};

NLOHMANN_JSON_SERIALIZE_ENUM(Status, {{Status::kRuntimeError, "RUNTIME_ERROR"},
                                      {Status::kPassed, "PASSED"},
                                      {Status::kIncorrectNumerical, "INCORRECT_NUMERICAL"},
                                      {Status::kIncorrectShape, "INCORRECT_SHAPE"},
                                      {Status::kIncorrectDtype, "INCORRECT_DTYPE"},
                                      {Status::kCompileError, "COMPILE_ERROR"},
                                      {Status::kTimeout, "TIMEOUT"},
                                      {Status::kSkipped, "SKIPPED"}})

/// A solution gave no results to compare.
class Failure : public std::runtime_error {
 public:
  Failure(Status kind, const std::string& log) : std::runtime_error(log), status(kind) {}
  Status status;
};

/// False if the other side has gone.
bool send_message(int socket, const Json& message);

/// Adds what has arrived to `text`, waiting for it if need be. False once the other side has gone.
bool receive_some(int descriptor, std::string& text);

}  // namespace dropforge::bench
