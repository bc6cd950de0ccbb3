#include "experts/layouts.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

namespace dropforge::test {

std::ostream& operator<<(std::ostream& stream, Rows rows) {
  constexpr std::array kNames{"contiguous", "prefix sums", "masked",
                              "offsets",    "gathered",    "choices"};
  return stream << kNames.at(static_cast<int>(rows));
}

Layouts::Layouts(const Arrangement& arrangement, Shelf& shelf, std::uint64_t seed)
    : a_(arrangement), shelf_(shelf), random_(seed) {
  for (const int count : a_.counts)
    rows_ = a_.rows == Rows::kMasked ? std::max(rows_, count) : rows_ + aligned(count);
  rows_ = (rows_ + a_.spare + top_k() - 1) / top_k() * top_k();
  assign(a_.counts);
}

int Layouts::aligned(int row) const {
  return a_.rows <= Rows::kPrefixSums ? (row + a_.block - 1) / a_.block * a_.block : row;
}

void Layouts::assign(const std::vector<int>& counts) {
  owners_.assign(std::int64_t{batch()} * rows_, -1);
  const std::vector<Integers> all = a_.rows >= Rows::kGathered ? by_slot(counts) : in_order(counts);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i == vectors_.size()) {
      vectors_.push_back(Array::make(shelf_.device, a_.indices, {std::ssize(all[i])}, {a_.stride}));
      shelf_.memories.push_back(vectors_.back().memory);
    }
    vectors_[i].set_integers(all[i]);
    vectors_[i].memory->upload();
  }
}

std::vector<Integers> Layouts::in_order(const std::vector<int>& counts) {
  Integers ends;
  int end = 0;
  for (int e = 0; e < experts(); ++e) {
    const int begin = a_.rows == Rows::kMasked ? e * rows_ : aligned(end);
    std::fill_n(owners_.begin() + begin, counts[e], e);
    ends.push_back(end = begin + counts[e]);
  }
  if (a_.rows == Rows::kMasked) return {{counts.begin(), counts.end()}};
  if (a_.rows == Rows::kContiguous) return {{owners_.begin(), owners_.end()}};
  if (a_.rows == Rows::kOffsets) ends.insert(ends.begin(), 0);
  return {ends};
}

std::int64_t Layouts::absent_id() {
  const std::int64_t huge = a_.indices == DType::kInt64 ? (std::int64_t{1} << 32) + a_.first_expert
                                                        : std::numeric_limits<int>::max();
  return random_.pick<std::int64_t>({-1, a_.first_expert - 1,
                                     a_.first_expert + (a_.mapped ? 2 * experts() : experts()),
                                     huge, -huge});
}

std::vector<Integers> Layouts::by_slot(const std::vector<int>& counts) {
  auto next = owners_.begin();
  for (int e = 0; e < experts(); ++e) next = std::fill_n(next, counts[e], e);
  for (int i = rows_ - 1; i > 0; --i) std::swap(owners_[i], owners_[random_.between(0, i)]);

  if (a_.rows == Rows::kChoices) {
    // The map has the experts backwards at its odd ids. Its even ids are elsewhere.
    Integers map(2 * std::int64_t{experts()}, -1);
    for (int e = 0; e < experts(); ++e) map[map.size() - 1 - 2 * static_cast<std::size_t>(e)] = e;
    map[0] = experts();
    Integers ids;
    for (const int e : owners_) {
      const std::int64_t elsewhere =
          a_.mapped && random_.one_in(2) ? 2 * random_.between(0, experts() - 1) : absent_id();
      ids.push_back(e < 0 ? elsewhere : a_.mapped ? 2 * (experts() - e) - 1 : a_.first_expert + e);
    }
    return {ids, map};
  }

  // The slots of no expert get blocks with an absent id. Past the total lies a block that looks
  // real.
  Integers slots;
  Integers block_experts;
  for (int e = -1; e < experts(); ++e) {
    for (int slot = 0; slot < rows_; ++slot) {
      if (owners_[slot] == e) slots.push_back(slot);
    }
    while (slots.size() % a_.block != 0) slots.push_back(random_.pick({rows_, rows_, -1}));
    block_experts.resize(slots.size() / a_.block, e < 0 ? absent_id() : a_.first_expert + e);
  }
  const std::int64_t total = std::ssize(slots);
  for (int i = 0; i < a_.block; ++i) slots.push_back(i);
  block_experts.push_back(a_.first_expert);
  return {slots, block_experts, {total}};
}

gemm::Groups Layouts::groups() const {
  const auto vector = [&](int i) { return *vectors_[i].on_device(); };
  switch (a_.rows) {
    case Rows::kContiguous: return gemm::Contiguous{vector(0), a_.block};
    case Rows::kPrefixSums: return gemm::PrefixSums{vector(0), a_.block};
    case Rows::kMasked: return gemm::Masked{vector(0)};
    case Rows::kOffsets: return gemm::Offsets{vector(0)};
    case Rows::kGathered:
      return gemm::Gathered{vector(0), vector(1), vector(2), a_.block, a_.top_k, a_.first_expert};
    default:
      const Array ids = vectors_[0].view({rows_ / a_.top_k, a_.top_k},
                                         {std::int64_t{a_.top_k} * a_.stride, a_.stride}, 0);
      return gemm::Choices{*ids.on_device(), a_.mapped ? std::optional(vector(1)) : std::nullopt,
                           a_.first_expert};
  }
}

}  // namespace dropforge::test
