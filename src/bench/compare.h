// Judges what a call left in its block: the one way, for every solution.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/layout.h"
#include "bench/verdict.h"

namespace dropforge::bench {

/// Rows of an output that are judged together. The numbers count elements in row-major order.
struct Group {
  std::int64_t first;
  std::int64_t rows;
  std::int64_t row_size;
  std::int64_t row_stride;
  std::string label = {};                 ///< by default, the index of its first element
  std::vector<double> values = {};        ///< the right ones, unless the reference is whole
  std::vector<std::int64_t> places = {};  ///< of each value, for one row that is scattered

  [[nodiscard]] std::int64_t place(std::int64_t row, std::int64_t column) const {
    return places.empty() ? first + row * row_stride + column : places[column];
  }
};

struct Sample {
  std::int64_t place;
  double value;
};

/// At least 128 at a time, in their order.
std::vector<Group> group_samples(const std::vector<Sample>& samples);

/// By output.
using Groups = std::map<std::string, std::vector<Group>>;

/// Whole rows, at least 128 values at a time; very long rows are split.
Groups row_groups(const Layout& layout);

/// The right answer.
struct Reference {
  Groups groups;
  const std::byte* whole = nullptr;  ///< a block with every output, or else the groups are samples
  std::int64_t groups_checked = 0;
  std::int64_t groups_in_all = 0;
  /// No poison lies where an output is in place, so samples come with the groups whose bits must
  /// stay as they were, and with those that must not.
  Groups kept = {};
  Groups rewritten = {};
};

/// Adds the inputs that the reference itself changed, which are then results like any other.
void add_changed_inputs(const Layout& layout, const std::byte* before, Reference& reference);

/// False if it holds NaN or +inf, so that the inputs were outside the operator's domain.
bool is_usable(const Reference& reference, const Layout& layout);

struct Bounds {
  std::map<std::string, double> relative_l2;  ///< by output
  std::optional<Elementwise> elementwise = {};
  /// The relative L2 is taken of a whole output, less the elements that miss, and not of groups.
  bool pooled = false;
};

constexpr double kRoundingBound = 3e-3;  ///< fp32 arithmetic with a 16-bit result
constexpr double kTensorCoreBound = 8e-3;

/// The bound on a result's relative L2 error. `tensor_cores`: 16-bit products are allowed.
double error_bound(const Codec& result, bool tensor_cores);

/// `before` is the block that the call was given, and `after` what it left.
Verdict compare(const Layout& layout, const std::byte* before, const std::byte* after,
                const Reference& reference, const Bounds& bounds);

/// Adds a fault if any byte changed that belongs to none of the verdict's outputs. Spoils `after`.
void check_other_bytes(const Layout& layout, const std::byte* before, std::byte* after,
                       Verdict& verdict);

}  // namespace dropforge::bench
