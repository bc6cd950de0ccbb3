// What a refused call says.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "dropforge/error.h"

namespace dropforge::test {

/// A change that spoils valid arguments.
template <class Args>
struct Mistake {
  std::string message;  ///< how it starts, after the operator's name
  std::function<void(Args&)> commit;
};

/// The message of the call's error, or "none".
template <class Error = ArgumentError>
std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "none";
}

/// Whether the call throws an error whose message has this start, and these words anywhere.
template <class Error = ArgumentError>
testing::AssertionResult refused(const std::function<void()>& call, const std::string& start,
                                 const std::string& words = "") {
  const std::string said = refusal<Error>(call);
  if (said != "none" && said.starts_with(start) && said.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "wanted " << start << "..." << words << "; got " << said;
}

}  // namespace dropforge::test
