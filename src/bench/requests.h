// The judge's own reading of which keys each query of an attention call sees.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "bench/rows.h"
#include "dropforge/attention.h"

namespace dropforge::bench {

struct Request {
  std::int64_t index;
  Span queries;  ///< among all the tokens of q
  /// The first is a row of ragged keys or an entry of the lists of pages, and otherwise 0.
  Span keys;

  /// Both count from the request's start.
  [[nodiscard]] Span visible(std::int64_t query, attention::Window window) const;
};

/// `args` is valid and in host memory, and has no q_lengths or new_keys.
std::vector<Request> requests_of(const attention::Args& args);

struct KeyPlace {
  std::int64_t outer;
  std::int64_t row;
};

/// Nothing if its page does not exist.
std::optional<KeyPlace> locate(const attention::Args& args, const Request& request,
                               std::int64_t key);

}  // namespace dropforge::bench
