// Results as rows of a table.
#pragma once

#include <cstddef>
#include <string>

#include "bench/result.h"

namespace dropforge::bench {

/// Its lines end with newlines.
class Table {
 public:
  Table(const Plan& plan, const Ceilings& ceilings);

  [[nodiscard]] std::string header() const;
  [[nodiscard]] std::string row(const Result& result) const;

 private:
  const Ceilings& ceilings_;
  std::size_t workload_width_ = 0;
  std::size_t solution_width_ = 0;  ///< 0 if the library runs alone
};

/// Indented, to stand under a row.
std::string paragraph(const Explanation& explanation);

/// The first few lines of a log, indented.
std::string excerpt(const std::string& log);

/// With control characters replaced, so that a file's text cannot steer a terminal.
std::string printable(std::string text);

}  // namespace dropforge::bench
