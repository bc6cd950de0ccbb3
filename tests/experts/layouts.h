// Writes the six layouts of rows from their descriptions, and says which expert each row then has.
#pragma once

#include <cstdint>
#include <deque>
#include <ostream>
#include <vector>

#include "experts/operands.h"

namespace dropforge::test {

enum class Rows : std::uint8_t { kContiguous, kPrefixSums, kMasked, kOffsets, kGathered, kChoices };

constexpr Rows kAllLayouts[] = {Rows::kContiguous, Rows::kPrefixSums, Rows::kMasked,
                                Rows::kOffsets,    Rows::kGathered,   Rows::kChoices};

std::ostream& operator<<(std::ostream& stream, Rows rows);

using Integers = std::vector<std::int64_t>;

struct Arrangement {
  Rows rows = Rows::kOffsets;
  std::vector<int> counts{3, 0, 9};  ///< each expert's rows
  int block = 16;                    ///< the alignment or block size
  int top_k = 2;                     ///< where rows are gathered
  int spare = 3;                     ///< rows that no expert has, besides those of alignment
  int first_expert = 0;
  bool mapped = false;  ///< Choices have an expert_map.
  DType indices = DType::kInt32;
  int stride = 1;  ///< of each vector of indices
};

class Layouts {
 public:
  Layouts(const Arrangement& arrangement, Shelf& shelf, std::uint64_t seed);

  /// Shares the rows out anew, in the same tensors. The counts are the first ones in another order.
  void assign(const std::vector<int>& counts);

  [[nodiscard]] gemm::Groups groups() const;
  [[nodiscard]] int experts() const { return static_cast<int>(a_.counts.size()); }
  [[nodiscard]] int batch() const { return a_.rows == Rows::kMasked ? experts() : 1; }
  [[nodiscard]] int rows() const { return rows_; }  ///< of `out`
  [[nodiscard]] int top_k() const { return a_.rows >= Rows::kGathered ? a_.top_k : 1; }
  /// Or -1.
  [[nodiscard]] int owner(int l, int row) const { return owners_[l * rows_ + row]; }
  /// The tensors of `groups`, in order.
  [[nodiscard]] const std::deque<Array>& vectors() const { return vectors_; }

 private:
  [[nodiscard]] int aligned(int row) const;
  std::vector<Integers> in_order(const std::vector<int>& counts);
  std::vector<Integers> by_slot(const std::vector<int>& counts);
  std::int64_t absent_id();

  Arrangement a_;
  Shelf& shelf_;
  Random random_;
  int rows_ = 0;
  std::vector<int> owners_;
  std::deque<Array> vectors_;
};

}  // namespace dropforge::test
