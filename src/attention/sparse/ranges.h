// Which keys each row of scores has, and where their pages are.
#pragma once

#include "attention/requests.h"
#include "attention/sparse/integers.h"

namespace dropforge::sparse {

using attention::Range;

struct RowRanges {
  Integers starts, ends;
  int group = 1;

  /// Among `keys` that exist.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Range of(int row, int keys) const {
    return Range::within(keys, starts.at(0, row) / group, ends.at(kMostIndices, row) / group);
  }

  /// The tokens after the last of those keys: none if the range was clipped.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int tail(int row, Range keys) const {
    const int end = ends.at(0, row);
    const bool whole = end / group == keys.end && starts.at(0, row) <= end;
    return whole && end > 0 ? end % group : 0;
  }
};

struct Pages {
  Integers table, requests;
  int count = 0;  ///< of the table's rows
  int width = 0;
  int rows_each = 1;  ///< without `requests`
  int page_size = 0;  ///< 0 if there is no table, and an index is its own slot

  /// -1 if there is no such page.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int slot(int row, int index) const {
    if (page_size == 0) return index;
    const int request = requests.at(row / rows_each, row);
    if (request < 0 || request >= count || index / page_size >= width) return -1;
    const int page = table.at(-1, request, index / page_size);
    const std::int64_t slot = std::int64_t{page} * page_size + index % page_size;
    return page >= 0 && slot < kMostIndices ? static_cast<int>(slot) : -1;
  }
};

}  // namespace dropforge::sparse
