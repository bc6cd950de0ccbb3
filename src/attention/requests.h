// Which queries and keys each request has, and which of them see which. Every backend reads the
// lengths and tables through this, so none can reach outside a tensor.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/counts.h"
#include "attention/heads.h"
#include "core/integers.h"

namespace dropforge::attention {

/// Of any count of tokens, so that a position plus a window's side is an int.
constexpr int kMaxLength = 1 << 29;
constexpr int kNoBound = 1 << 30;

constexpr int clip(int x, int most) { return std::min(std::max(x, 0), most); }

/// From `begin` up to but without `end`.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] constexpr int size() const { return end - begin; }

  static constexpr Range within(int size, int from, int to) {
    const int first = clip(from, size);
    return {first, std::max(clip(to, size), first)};
  }
};

struct Request {
  int index = 0;
  Place first_query;
  int queries = 0;
  int first_key = 0;  ///< of ragged keys, or the start of its list of pages
  int keys = 0;
};

struct Requests {
  enum class Keys : std::uint8_t { kBatched, kRagged, kPageTable, kPageLists };

  int count = 0;
  int q_rows = 0;
  Counts q_offsets;
  Counts q_lengths;

  Keys keys = Keys::kBatched;
  int k_rows = 0;  ///< of k's second axis, which if it is paged is the page size
  Divisor page_size;
  int pages = 0;
  int table_size = 0;             ///< a row's entries, or all the lists'
  int capacity = 0;               ///< the most keys that a request can have
  int most_pages = 0;             ///< whose rows together are at most kMaxLength
  std::int64_t table_stride = 0;  ///< between rows, in bytes
  std::int64_t table_bytes = 0;   ///< from its first entry to its last, or 0 if a row has gaps
  Counts table;
  Counts k_offsets;
  Counts k_lengths;
  Counts last_page_lengths;
  int new_keys = 0;

  int left = kNoBound;
  int right = kNoBound;

  [[nodiscard]] constexpr bool is_paged() const { return keys >= Keys::kPageTable; }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Request at(int b) const {
    // All the look-ups come first, so that they share one trip to memory.
    const int all = is_paged() ? table_size : k_rows;
    const int q_begin = q_offsets.at(b, 0);
    const int q_end = q_offsets.at(b + 1, q_rows);
    const int q_length = q_lengths.at(b, kMaxLength);
    const int k_begin = k_offsets.at(b, 0);
    const int k_end = k_offsets.at(b + 1, all);
    const int k_length = k_lengths.at(b, kMaxLength);
    const int last_page = last_page_lengths.at(b, k_rows);

    const Range q = Range::within(q_rows, q_begin, q_end);
    const Range k = Range::within(all, k_begin, k_end);
    const int room =
        is_paged() ? (clip(k.size(), most_pages) - 1) * k_rows + clip(last_page, k_rows) : k.size();
    return {b,
            {q_offsets.exist() ? 0 : b, q.begin},
            clip(q_length, q.size()),
            k.begin,
            k_length < 0 ? 0 : clip(room, clip(k_length, kMaxLength) + new_keys)};
  }

  /// The keys that one of a request's queries sees.
  [[nodiscard]] constexpr Range visible(const Request& r, int query) const {
    const int position = query + r.keys - r.queries;
    const int begin = std::max(position - left, 0);
    return {begin, std::max(std::min(position + right + 1, r.keys), begin)};
  }

  /// Those that any of these does, which are at least one.
  [[nodiscard]] constexpr Range visible(const Request& r, Range queries) const {
    return {visible(r, queries.begin).begin, visible(r, queries.end - 1).end};
  }

  // For a key that the request has.

  /// Its batch or page, or kNoPage.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int page_of(const Request& r, int key) const {
    if (!is_paged()) return keys == Keys::kBatched ? r.index : 0;
    const int page = table.at(r.first_key + key / page_size, kNoPage, r.index * table_stride);
    return page >= 0 && page < pages ? page : kNoPage;
  }

  [[nodiscard]] constexpr int row_of(const Request& r, int key) const {
    return is_paged() ? key % page_size : r.first_key + key;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Place locate(const Request& r, int key) const {
    return {page_of(r, key), row_of(r, key)};
  }
};

}  // namespace dropforge::attention
