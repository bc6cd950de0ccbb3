#include "bench/pool.h"

#include <algorithm>
#include <string>
#include <vector>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/error.h"
#include "dropforge/sparse.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kSeededGroups = 1024;

struct Pooling {
  explicit Pooling(const Arguments& x)
      : cache(x.shaped("cache", {-1, -1, -1, -1})),
        slots(x.shaped("slots", {-1, -1})),
        out(x.shaped("out", {slots.shape[0], cache.shape[2], cache.shape[3]})) {
    if (!is_floating(cache.dtype)) throw ArgumentError("cache: expected floats");
    if (slots.dtype != DType::kInt32) throw ArgumentError("slots: expected the dtype int32");
  }

  /// The slots of a group that the cache has.
  [[nodiscard]] std::vector<std::int64_t> members(std::int64_t group) const {
    std::vector<std::int64_t> valid;
    for (std::int64_t i = 0; i < slots.shape[1]; ++i) {
      const std::int64_t slot = index_at(slots, group, i);
      if (slot >= 0 && slot < cache.shape[0] * cache.shape[1]) valid.push_back(slot);
    }
    return valid;
  }

  Tensor cache, slots, out;
};

Call bind(const Arguments& x, Backend /*backend*/) {
  return {0, [p = Pooling(x)](Workspace, Stream stream) {
            sparse::pool(p.cache, p.slots, p.out, stream);
          }};
}

/// A slot counts once, however many groups have it.
Cost cost(const Arguments& x) {
  const Pooling p(x);
  std::vector<bool> seen(p.cache.shape[0] * p.cache.shape[1]);
  for (std::int64_t group = 0; group < p.slots.shape[0]; ++group) {
    for (const std::int64_t slot : p.members(group)) seen[slot] = true;
  }
  const double slot_bytes = bytes_of(p.cache) / std::max<std::size_t>(seen.size(), 1);
  return {.bytes = slot_bytes * std::ranges::count(seen, true) + bytes_of(p.out)};
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const Pooling p(x);
  const HeadReader cache(p.cache);
  const std::int64_t page_size = p.cache.shape[1], size = cache.heads() * cache.width();
  Reference reference{.groups_in_all = p.out.shape[0]};
  std::vector<Group>& groups = reference.groups["out"];
  Doubles values(cache.width());
  for (const std::int64_t group :
       spread_picks(p.out.shape[0], kSeededGroups, RandomStream(seed, "rows"))) {
    Doubles means(size);
    const std::vector<std::int64_t> members = p.members(group);
    for (const std::int64_t slot : members) {
      for (std::int64_t head = 0; head < cache.heads(); ++head) {
        cache.read(slot / page_size, slot % page_size, head, values);
        for (std::int64_t i = 0; i < cache.width(); ++i) {
          means[head * cache.width() + i] += values[i] / members.size();
        }
      }
    }
    groups.push_back({group * size, 1, size, 0, "group " + std::to_string(group), means});
  }
  reference.groups_checked = std::ssize(groups);
  return reference;
}

}  // namespace

const Operator* find_pool(std::string_view definition) {
  static constexpr Operator kPool{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return false; },
      .reference = reference,
      .quick_limit = {.bytes = 4e6}};
  return definition == "mean_pool" ? &kPool : nullptr;
}

}  // namespace dropforge::bench
