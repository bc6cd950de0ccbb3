#include "bench/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <set>

#include "bench/rows.h"
#include "bench/values.h"

namespace dropforge::bench {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// -inf is a fair answer: the log of an empty sum.
bool is_unusable(double value) { return !(value < kInfinity); }

Errors unwritten(const Array& array, std::int64_t i) {
  return Errors::infinite(array.index(i) + ", which is unwritten or not finite");
}

std::string label_of(const Group& group, const Array& array) {
  return group.label.empty() ? "the group from " + array.index(group.first) : group.label;
}

struct Squares {
  double error = 0;
  double right = 0;

  [[nodiscard]] double relative_l2() const {
    if (error == 0) return 0;
    return std::isfinite(error) ? std::sqrt(error / right) : kInfinity;
  }
};

Tally compare_group(const Array& array, const Values& result, const std::optional<Values>& whole,
                    const Group& group, const Bounds& bounds, Squares& sums) {
  Tally tally;
  Squares squares;
  for (std::int64_t row = 0; row < group.rows; ++row) {
    for (std::int64_t column = 0; column < group.row_size; ++column) {
      const std::int64_t i = group.place(row, column);
      const double x = result[i];
      const double y = whole ? (*whole)[i] : group.values[row * group.row_size + column];
      if (x == -kInfinity && y == -kInfinity) continue;
      if (!std::isfinite(x)) return {unwritten(array, i)};
      if (!std::isfinite(y)) return {Errors::infinite(array.index(i))};
      if (tally.count(x, y, bounds.elementwise) && bounds.pooled) continue;
      // Rounding among subnormals is not the solution's fault.
      if (std::abs(x - y) > array.codec->least) squares.error += (x - y) * (x - y);
      squares.right += y * y;
    }
  }
  sums = squares;
  if (!bounds.pooled && squares.error != 0) {
    tally.errors.error = squares.relative_l2();
    tally.errors.where = label_of(group, array);
  }
  return tally;
}

/// The first element that is not finite, but for a -inf that a sample has too.
std::optional<std::int64_t> find_unwritten(const Values& result,
                                           const std::vector<Group>& samples) {
  std::set<std::int64_t> empty_sums;
  for (const Group& group : samples) {
    for (std::int64_t i = 0; i < std::ssize(group.values); ++i) {
      if (group.values[i] != -kInfinity) continue;
      empty_sums.insert(group.place(i / group.row_size, i % group.row_size));
    }
  }
  return result.find_index([&](std::int64_t i) {
    const double x = result[i];
    return !std::isfinite(x) && !(x == -kInfinity && empty_sums.contains(i));
  });
}

Tally compare_output(const Array& array, const Values& result, const std::byte* right,
                     const std::vector<Group>& groups, const Bounds& bounds) {
  std::optional<Values> whole;
  if (right != nullptr) {
    whole.emplace(array, right);
  } else if (const auto i = find_unwritten(result, groups)) {
    return {unwritten(array, *i)};  // Samples could miss it.
  }
  std::vector<Tally> tallies(groups.size());
  std::vector<Squares> squares(groups.size());
#pragma omp parallel for schedule(guided)
  for (std::size_t i = 0; i < groups.size(); ++i) {
    tallies[i] = compare_group(array, result, whole, groups[i], bounds, squares[i]);
  }
  Tally total;
  Squares pool;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    total.merge(tallies[i]);
    pool = {pool.error + squares[i].error, pool.right + squares[i].right};
  }
  if (bounds.pooled) {
    total.errors.merge({.error = pool.relative_l2(), .where = "the elements that match"});
  }
  return total;
}

/// The first group that is not as it was, though it is `kept`, or is, though it is `rewritten`.
Errors check_in_place(const std::string& name, const Array& array, const std::byte* before,
                      const Values& result, const Reference& reference) {
  if (!reference.kept.contains(name)) return {};
  const Values old(array, before);
  const auto is_same = [&](const Group& group) {
    return result.same(old, group.first, group.rows * group.row_size);
  };
  for (const Group& group : reference.kept.at(name)) {
    if (!is_same(group)) return Errors::infinite(group.label + ", which it must leave alone");
  }
  for (const Group& group : reference.rewritten.at(name)) {
    if (is_same(group)) return Errors::infinite(group.label + ", which is unwritten");
  }
  return {};
}

std::vector<Group> rows_of(const Array& array) {
  constexpr std::int64_t kLeast = 128;
  constexpr std::int64_t kMost = 4096;
  std::vector<Group> groups;
  if (array.count == 0) return groups;
  const std::int64_t row = array.spec->shape.empty() ? 1 : array.spec->shape.back();
  const std::int64_t size = std::min((kLeast + row - 1) / row * row, kMost);
  for (std::int64_t first = 0; first < array.count; first += groups.back().row_size) {
    const std::int64_t rest = array.count - first;
    groups.push_back({first, 1, rest < size + kLeast && rest < 2 * size ? rest : size, 0});
  }
  return groups;
}

/// In words, the first byte that differs.
std::optional<std::string> find_stray_write(const Layout& layout, const std::byte* before,
                                            const std::byte* after) {
  std::size_t first = layout.bytes();
  std::mutex mutex;
  layout.for_each_piece([&](std::size_t at, std::size_t bytes) {
    if (std::memcmp(before + at, after + at, bytes) == 0) return;
    const std::byte* changed = std::mismatch(before + at, before + at + bytes, after + at).first;
    const std::scoped_lock lock(mutex);
    first = std::min<std::size_t>(first, changed - before);
  });
  if (first == layout.bytes()) return std::nullopt;

  const auto distance = [&](const auto& entry) {
    const Array& array = entry.second;
    const std::size_t end = array.offset + array.bytes;
    return first < array.offset ? array.offset - first : first < end ? 0 : first - end + 1;
  };
  const auto& [name, array] = *std::ranges::min_element(layout.arrays(), {}, distance);
  if (first < array.offset) return "it wrote before the start of " + name;
  if (first >= array.offset + array.bytes) return "it wrote past the end of " + name;
  if (array.is_output() || layout.is_overwritten(name)) {
    return "it wrote between the elements of " + name;
  }
  return "it changed the input " + name;
}

}  // namespace

Groups row_groups(const Layout& layout) {
  Groups groups;
  for (const auto& [name, array] : layout.arrays()) {
    if (array.is_output()) groups[name] = rows_of(array);
  }
  return groups;
}

std::vector<Group> group_samples(const std::vector<Sample>& samples) {
  std::vector<Group> groups;
  for (const auto [first, size] : cut(std::ssize(samples), 128)) {
    Group group{samples[first].place, 1, size, 0};
    for (std::int64_t i = first; i < first + size; ++i) {
      group.places.push_back(samples[i].place);
      group.values.push_back(samples[i].value);
    }
    groups.push_back(std::move(group));
  }
  return groups;
}

void add_changed_inputs(const Layout& layout, const std::byte* before, Reference& reference) {
  for (const auto& [name, array] : layout.arrays()) {
    if (array.is_output() || layout.is_overwritten(name)) continue;
    if (std::memcmp(before + array.offset, reference.whole + array.offset, array.held_bytes()) !=
        0) {
      reference.groups[name] = rows_of(array);
    }
  }
}

bool is_usable(const Reference& reference, const Layout& layout) {
  for (const auto& [name, groups] : reference.groups) {
    if (reference.whole != nullptr &&
        Values(layout.arrays().at(name), reference.whole).find(is_unusable)) {
      return false;
    }
    for (const Group& group : groups) {
      if (std::ranges::any_of(group.values, is_unusable)) return false;
    }
  }
  return true;
}

double error_bound(const Codec& result, bool tensor_cores) {
  if (!result.is_float()) return 0;
  if (result.bytes == 1) return 5e-2;  // A few values of a group may round the other way.
  if (tensor_cores) return kTensorCoreBound;
  return result.bytes == 2 ? kRoundingBound : 1e-5;
}

Verdict compare(const Layout& layout, const std::byte* before, const std::byte* after,
                const Reference& reference, const Bounds& bounds) {
  Verdict verdict;
  for (const auto& [name, groups] : reference.groups) {
    const Array& array = layout.arrays().at(name);
    const Values result(array, after);
    Tally tally = compare_output(array, result, reference.whole, groups, bounds);
    tally.errors.merge(check_in_place(name, array, before, result, reference));
    verdict.add(name, tally, bounds.relative_l2.at(name), bounds.elementwise);
  }
  return verdict;
}

void check_other_bytes(const Layout& layout, const std::byte* before, std::byte* after,
                       Verdict& verdict) {
  for (const auto& entry : verdict.outputs) {
    layout.arrays()
        .at(entry.first)
        .for_each_run([&](std::size_t /*dense*/, std::size_t at, std::size_t bytes) {
          std::memcpy(after + at, before + at, bytes);
        });
  }
  if (const auto stray = find_stray_write(layout, before, after)) verdict.faults.push_back(*stray);
}

}  // namespace dropforge::bench
