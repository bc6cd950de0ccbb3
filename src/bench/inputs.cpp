#include "bench/inputs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <span>
#include <unordered_map>
#include <vector>

#include "bench/narrow.h"
#include "bench/packed.h"
#include "bench/random.h"
#include "dataset/safetensors.h"

namespace dropforge::bench {
namespace {

using dataset::FileError;
using dataset::Random;

/// Integer outputs start as this, since all ones is -1, which many of them hold by right.
constexpr int kIntegerPoison = 0xA5;
constexpr int kMaxChoiceRange = 4096;
constexpr int kMaxSlotRange = 1 << 26;

/// 2^16 draws of N(0, 1). Picking among them is many times as fast as drawing afresh.
const std::vector<float>& normal_table() {
  static const std::vector<float> table = [] {
    const RandomStream random(0, "normal");
    std::vector<float> draws(1 << 16);
    for (std::size_t i = 0; i < draws.size(); i += 2) {
      const double radius = std::sqrt(-2 * std::log1p(-random.uniform(i)));
      draws[i] = radius * std::cos(2 * std::numbers::pi * random.uniform(i + 1));
      draws[i + 1] = -draws[i];  // So the mean is exactly 0.
    }
    return draws;
  }();
  return table;
}

float draw_normal(const RandomStream& random, std::size_t i) {
  return normal_table()[random.bits(i) >> 48];
}

/// At least 1.
std::int64_t row_size(const Array& array) {
  return array.spec->shape.empty() ? 1 : std::max<std::int64_t>(array.spec->shape.back(), 1);
}

void take_softmax(std::span<float> row) {
  double sum = 0;
  for (float& x : row) sum += x = std::exp(x);
  for (float& x : row) x /= sum;
}

/// Turns normal draws into one run along the last axis, from element `first` of its tensor.
void shape_row(const Random& recipe, const RandomStream& random, std::size_t first,
               std::span<float> row) {
  using enum Random::Fill;
  constexpr float kPi = std::numbers::pi_v<float>;
  const auto set = [&](auto value) {
    for (std::size_t i = 0; i < row.size(); ++i) row[i] = value(row[i], i);
  };
  const auto divide = [&](float by) { set([&](float x, auto) { return x / by; }); };
  const auto uniform = [&](float /*x*/, std::size_t i) {
    return std::lerp(recipe.low, recipe.high, random.uniform(first + i));
  };
  switch (recipe.fill) {
    case kUnitRows:
      return divide(std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F)));
    case kSigmoid: return set([](float x, auto) { return 1 / (1 + std::exp(-x)); });
    case kUniform: return set(uniform);
    case kLogDecay:
      return set([&](float x, std::size_t i) {
        const double along = i == 0 ? 0 : i / (row.size() - 1.0);
        return -std::log1p(std::exp(x)) * (recipe.low * std::pow(recipe.high / recipe.low, along));
      });
    case kSoftmax: return take_softmax(row);
    case kFanIn: return divide(std::sqrt(row.size()));
    case kPositive: return set([](float x, auto) { return std::abs(x) + 0.1F; });
    case kCoin: return set([](float x, auto) { return x > 0 ? 1 : 0; });
    case kCosine: return set([&](float x, auto) { return std::cos(std::clamp(x, -kPi, kPi)); });
    case kSine: return set([&](float x, auto) { return std::sin(std::clamp(x, -kPi, kPi)); });
    case kCausalMask:
      return set(
          [&](float, auto i) { return i > first / row.size() % row.size() ? recipe.low : 0; });
    case kRunningSum:
      return set([&](float x, auto i) { return uniform(x, i) + (i == 0 ? 0 : row[i - 1]); });
    default: return;
  }
}

void draw_floats(const Random& recipe, const RandomStream& random, Trial::Kind kind,
                 const Array& array, std::byte* data) {
  const std::int64_t width = row_size(array);
  const bool plain = recipe.fill == Random::Fill::kNormal || recipe.fill == Random::Fill::kSoftmax;
  const float most = plain && array.codec->bytes == 1 ? 2 : INFINITY;  // as upstream clips FP8
  float scale = 1;
  float shift = 0;
  if (plain && kind == Trial::Kind::kSmall) scale = 0x1p-5F;
  if (plain && kind == Trial::Kind::kShifted) scale = 2, shift = 1;
#pragma omp parallel if (array.count > width)
  {
    std::vector<float> row;
#pragma omp for schedule(static)
    for (std::int64_t first = 0; first < array.count; first += width) {
      row.resize(width);
      for (std::int64_t i = 0; i < width; ++i) {
        row[i] = scale * std::clamp(draw_normal(random, first + i), -most, most) + shift;
      }
      shape_row(recipe, random, first, row);
      for (std::int64_t i = 0; i < width; ++i) array.codec->store(data, first + i, row[i]);
    }
  }
}

/// The shape is [pages, tokens, 1, bytes]. Where a token has several scales, each block is first
/// divided by 1, 2 or 4, or nearly all of them would be the same power of two.
void draw_key_pages(const RandomStream& random, const Array& array, std::byte* data) {
  const dataset::Shape& shape = array.spec->shape;
  const std::int64_t tokens = shape[1] * shape[2];
  const Packing packing(shape[3], tokens);
  const std::int64_t size = packing.width();
  const int gains = packing.block() < size ? 3 : 1;
#pragma omp parallel for schedule(static)
  for (std::int64_t page = 0; page < shape[0]; ++page) {
    std::vector<float> key(size);
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t start = (page * tokens + token) * size;
      for (std::int64_t first = 0; first < size; first += packing.block()) {
        const float gain = 1.0F / (1 << random.bits(start + first) % gains);
        for (std::int64_t i = first; i < std::min(first + packing.block(), size); ++i) {
          key[i] = gain * draw_normal(random, start + i);
        }
      }
      packing.write(key, data + page * tokens * shape[3], token);
    }
  }
}

/// What quantising the table of normal draws gives: its codes, or its scales.
std::vector<std::byte> quantized_table(Random::Fill fill) {
  using enum Random::Fill;
  narrow::Scheme scheme{gemm::Format::kFp8, gemm::Rule::kFree};
  if (fill == kMxfp4Codes || fill == kMxfp4Scales) {
    scheme = {gemm::Format::kMxfp4, gemm::Rule::kEven};
  } else if (fill == kNvfp4Codes || fill == kNvfp4Scales) {
    scheme.format = gemm::Format::kNvfp4;
    scheme.global_scale = 6 * 448 / std::ranges::max(normal_table());
  }
  const RandomStream order(0, "blocks");  // In the table, each draw lies beside its negative.
  std::vector<float> draws(normal_table().size());
  for (std::size_t i = 0; i < draws.size(); ++i) draws[i] = draw_normal(order, i);
  const narrow::Row row = narrow::quantize(draws, scheme);
  const bool codes = fill == kMxfp4Codes || fill == kNvfp4Codes || fill == kFp8Codes;
  const auto bytes = std::as_bytes(std::span(codes ? row.codes : row.scales));
  return {bytes.begin(), bytes.end()};
}

void draw_quantized(Random::Fill fill, const RandomStream& random, const Array& array,
                    std::byte* data) {
  const std::vector<std::byte> table = quantized_table(fill);
  const std::size_t size = array.codec->bytes;
  const std::size_t choices = table.size() / size;
#pragma omp parallel for schedule(static)
  for (std::int64_t i = 0; i < array.count; ++i) {
    const std::size_t pick = (random.bits(i) >> 32) * choices >> 32;
    for (std::size_t j = 0; j < size; ++j) data[i * size + j] = table[pick * size + j];
  }
}

/// Without a range of its own, an integer has FlashInfer-Bench's, and a packed code any byte.
dataset::IndexRange<std::int64_t> range_of(const Array& array) {
  const std::string& dtype = array.spec->dtype;
  if (array.spec->range) return *array.spec->range;
  if (dtype == "bool") return {0, 2};
  const std::int64_t half = array.codec->bytes == 1 ? 128 : 1024;
  if (dtype.starts_with("int")) return {-half, half};
  return {0, 2 * half};
}

void draw_integers(const RandomStream& random, const Array& array, std::byte* data) {
  const auto [low, high, distinct] = range_of(array);
  const auto size = static_cast<std::uint64_t>(high) - low;
  if (!distinct) {
    for (std::int64_t i = 0; i < array.count; ++i) {
      array.codec->store(data, i, low + static_cast<std::int64_t>(random.bits(i) % size));
    }
    return;
  }
  // The start of a Fisher-Yates shuffle, which keeps only the places that it has changed.
  std::unordered_map<std::int64_t, std::int64_t> moved;
  const auto at = [&](std::int64_t i) -> auto& { return moved.try_emplace(i, i).first->second; };
  for (std::int64_t i = 0; i < array.count; ++i) {
    std::swap(at(i), at(i + random.bits(i) % (size - i)));
    array.codec->store(data, i, low + at(i));
  }
}

/// Each row draws its values in turn, from those that it lacks. The r-th from the top of the range
/// has the odds r^-skew.
void draw_choices(double skew, const RandomStream& random, const Array& array, std::byte* data) {
  const dataset::IndexRange<std::int64_t> range = range_of(array);
  const std::int64_t width = row_size(array);
  std::vector<double> all(range.high - range.low);
  for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank] = std::pow(rank + 1, -skew);
#pragma omp parallel for schedule(static)
  for (std::int64_t first = 0; first < array.count; first += width) {
    std::vector<double> odds = all;
    for (std::int64_t i = first; i < first + width; ++i) {
      double rest = random.uniform(i) * std::accumulate(odds.begin(), odds.end(), 0.0);
      std::int64_t pick = 0;
      for (std::int64_t rank = 0; rank < std::ssize(odds) && rest >= 0; rest -= odds[rank++]) {
        if (odds[rank] != 0) pick = rank;
      }
      odds[pick] = 0;
      array.codec->store(data, i, range.high - 1 - pick);
    }
  }
}

/// Deals rows from one shuffle of the range, and shuffles again when too few values are left.
void draw_slots(double holes, const RandomStream& random, const Array& array, std::byte* data) {
  const dataset::IndexRange<std::int64_t> range = range_of(array);
  const std::int64_t low = std::max<std::int64_t>(range.low, 0);
  const std::int64_t width = row_size(array);
  std::vector<std::int32_t> deck(range.high - low);
  std::iota(deck.begin(), deck.end(), 0);
  std::int64_t dealt = 0;
  for (std::int64_t first = 0; first < array.count; first += width) {
    if (dealt + width > std::ssize(deck)) dealt = 0;
    for (std::int64_t i = first; i < first + width; ++i, ++dealt) {
      std::swap(deck[dealt], deck[dealt + random.bits(2 * i) % (deck.size() - dealt)]);
      array.codec->store(data, i, random.uniform(2 * i + 1) < holes ? -1 : low + deck[dealt]);
    }
  }
}

/// So that an answer which was kept from another trial is wrong.
void disturb(const std::string& name, const Array& array, std::byte* data) {
  const Codec& codec = *array.codec;
  if (name == "probs" && !array.spec->shape.empty()) {  // Halves would be no distribution.
    const std::size_t row = array.spec->shape.back() * codec.bytes;
    for (std::byte* at = data; at < data + array.count * codec.bytes; at += row) {
      std::rotate(at, at + codec.bytes, at + row);
    }
  } else if (codec.is_float() && codec.bytes > 1) {
    for (std::int64_t i = 0; i < array.count; ++i) codec.store(data, i, codec.load(data, i) / 2);
  }
}

void fill_dense(const dataset::Workload& workload, const std::string& name, const Array& array,
                Trial trial, std::byte* data) {
  const dataset::TensorSpec& spec = *array.spec;
  const Codec& codec = *array.codec;
  if (const auto* recipe = std::get_if<Random>(&spec.source)) {
    const RandomStream random(trial.seed(workload), name);
    if (recipe->fill == Random::Fill::kKeyPages) return draw_key_pages(random, array, data);
    if (recipe->fill == Random::Fill::kChoices)
      return draw_choices(recipe->skew, random, array, data);
    if (recipe->fill == Random::Fill::kSlots) return draw_slots(recipe->holes, random, array, data);
    if (recipe->is_quantized()) return draw_quantized(recipe->fill, random, array, data);
    codec.is_float() ? draw_floats(*recipe, random, trial.kind, array, data)
                     : draw_integers(random, array, data);
  } else if (const auto* offsets = std::get_if<dataset::Offsets>(&spec.source)) {
    for (std::int64_t i = 0; i < array.count; ++i) codec.store(data, i, offsets->values.at(i));
  } else if (const auto* stored = std::get_if<dataset::Stored>(&spec.source)) {
    dataset::read_tensor(*stored, spec,
                         {data, static_cast<std::size_t>(array.count * codec.bytes)});
    if (trial.kind == Trial::Kind::kSmall || trial.kind == Trial::Kind::kRedrawn) {
      disturb(name, array, data);
    }
  }
}

}  // namespace

void check_sources(const dataset::Workload& workload, const Layout& layout) {
  for (const auto& [name, array] : layout.arrays()) {
    const dataset::TensorSpec& spec = *array.spec;
    if (const auto* stored = std::get_if<dataset::Stored>(&spec.source)) {
      dataset::locate_tensor(*stored, spec);
    } else if (std::holds_alternative<Random>(spec.source) && !array.codec->is_float()) {
      const auto [low, high, distinct] = range_of(array);
      const Random::Fill fill = std::get<Random>(spec.source).fill;
      if (fill == Random::Fill::kKeyPages && (spec.shape.size() != 4 || spec.shape[3] <= 4)) {
        throw FileError(workload.place + ": " + name +
                        ": key_pages need four axes, and more than 4 bytes in the last");
      }
      const double slots = static_cast<double>(high) - std::max<std::int64_t>(low, 0);
      if (fill == Random::Fill::kSlots && (slots < row_size(array) || slots > kMaxSlotRange)) {
        throw FileError(workload.place + ": " + name + ": slots need a range of " +
                        std::to_string(row_size(array)) + " to " + std::to_string(kMaxSlotRange) +
                        " values that are not negative");
      }
      const bool choices = fill == Random::Fill::kChoices;
      if (choices && (distinct || static_cast<double>(high) - low > kMaxChoiceRange)) {
        throw FileError(workload.place + ": " + name + ": choices need a range of at most " +
                        std::to_string(kMaxChoiceRange) + " values, and not a distinct one");
      }
      const std::int64_t needed =
          distinct ? array.count : std::min(array.count, choices ? row_size(array) : 1);
      if (static_cast<double>(high) - low < needed) {
        throw FileError(workload.place + ": " + name + ": its range has too few values to draw");
      }
    }
  }
}

void fill_input(const dataset::Workload& workload, const std::string& name, const Array& array,
                Trial trial, std::byte* block) {
  if (array.spec->constant) trial = {};
  if (array.spec->period != 0) {
    Array period = array;
    period.count = static_cast<std::int64_t>(array.held_bytes()) / array.codec->bytes;
    fill_dense(workload, name, period, trial, block + array.offset);
    return;
  }
  if (array.contiguous) {
    fill_dense(workload, name, array, trial, block + array.offset);
    return;
  }
  std::vector<std::byte> dense(array.count * array.codec->bytes);
  fill_dense(workload, name, array, trial, dense.data());
  array.for_each_run([&](std::size_t from, std::size_t at, std::size_t bytes) {
    std::memcpy(block + at, &dense[from], bytes);
  });
}

void fill_block(const dataset::Workload& workload, const Layout& layout, Trial trial,
                std::byte* block) {
  layout.for_each_piece(
      [&](std::size_t at, std::size_t bytes) { std::memset(block + at, kPoison, bytes); });
  for (const auto& [name, array] : layout.arrays()) {
    if (!array.is_output()) {
      fill_input(workload, name, array, trial, block);
    } else if (!array.codec->is_float() && !workload.tensors.contains(array.spec->in_place)) {
      std::memset(block + array.offset, kIntegerPoison, array.bytes);
    }
  }
}

}  // namespace dropforge::bench
