#include "bench/requests.h"

#include <algorithm>

#include "bench/heads.h"

namespace dropforge::bench {
namespace {

Span between(const Tensor& offsets, std::int64_t b, std::int64_t size) {
  const std::int64_t first = std::clamp<std::int64_t>(index_at(offsets, b), 0, size);
  return {first, std::clamp(index_at(offsets, b + 1), first, size) - first};
}

/// Before k_lengths shortens them.
Span keys_of(const attention::Args& args, std::int64_t b) {
  const std::int64_t rows = args.k.shape[1];
  if (const auto* ragged = std::get_if<attention::Ragged>(&args.keys)) {
    return between(ragged->offsets, b, args.k.shape[0]);
  }
  if (const auto* table = std::get_if<attention::PageTable>(&args.keys)) {
    return {0, table->pages.shape[1] * rows};
  }
  if (const auto* lists = std::get_if<attention::PageLists>(&args.keys)) {
    const Span pages = between(lists->offsets, b, lists->pages.shape[0]);
    const auto& lasts = lists->last_page_lengths;
    const std::int64_t last = lasts ? std::clamp<std::int64_t>(index_at(*lasts, b), 0, rows) : rows;
    return {pages.first, pages.size == 0 ? 0 : (pages.size - 1) * rows + last};
  }
  return {0, rows};
}

}  // namespace

Span Request::visible(std::int64_t query, attention::Window window) const {
  const std::int64_t position = query + keys.size - queries.size;
  const std::int64_t first =
      window.left < 0 ? 0 : std::max<std::int64_t>(position - window.left, 0);
  const std::int64_t end =
      window.right < 0 ? keys.size : std::min(position + window.right + 1, keys.size);
  return {first, std::max<std::int64_t>(end - first, 0)};
}

std::vector<Request> requests_of(const attention::Args& args) {
  const Tensor& q = args.q;
  std::vector<Request> requests;
  for (std::int64_t b = 0; b < (args.q_offsets ? args.q_offsets->shape[0] - 1 : q.shape[0]); ++b) {
    Span keys = keys_of(args, b);
    if (args.k_lengths) {
      keys.size = std::clamp<std::int64_t>(index_at(*args.k_lengths, b), 0, keys.size);
    }
    const Span whole{b * q.shape[1], q.shape[1]};
    requests.push_back({b, args.q_offsets ? between(*args.q_offsets, b, q.shape[0]) : whole, keys});
  }
  return requests;
}

std::optional<KeyPlace> locate(const attention::Args& args, const Request& request,
                               std::int64_t key) {
  if (std::holds_alternative<attention::Batched>(args.keys)) return {{request.index, key}};
  if (std::holds_alternative<attention::Ragged>(args.keys)) return {{0, request.keys.first + key}};
  const std::int64_t rows = args.k.shape[1];
  const auto* lists = std::get_if<attention::PageLists>(&args.keys);
  const std::int64_t page =
      lists != nullptr
          ? index_at(lists->pages, request.keys.first + key / rows)
          : index_at(std::get<attention::PageTable>(args.keys).pages, request.index, key / rows);
  if (page < 0 || page >= args.k.shape[0]) return std::nullopt;
  return {{page, key % rows}};
}

}  // namespace dropforge::bench
