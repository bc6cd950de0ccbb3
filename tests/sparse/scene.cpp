#include "sparse/scene.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/numbers.h"

namespace dropforge::test {
namespace {

constexpr int kSlots = 144;
constexpr int kNanSlot = kSlots - 1;
constexpr int kLatent = 512;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor on_host(const Array& array) {
  Tensor tensor = *array.on_device();
  tensor.data = array.host_data();
  tensor.device = Device::cpu();
  return tensor;
}

bool is_near(double actual, double wanted) {
  return std::isinf(wanted) ? actual == wanted
                            : std::abs(actual - wanted) <= 1e-5 * (1 + std::abs(wanted));
}

}  // namespace

SparseScene::SparseScene(Device device, const SparseSpec& spec)
    : device_(device),
      spec_(spec),
      q_(make_normal(spec.dtype, {spec.tokens, spec.heads, spec.width})),
      lse_(make(DType::kFloat32, {spec.tokens, spec.heads})),
      max_logits_(make(DType::kFloat32, {spec.tokens, spec.heads})) {
  const std::vector<std::int64_t> shape{spec.tokens, spec.heads, std::min(spec.width, kLatent)};
  out_ = spec.gated ? make_normal(spec.dtype, shape) : make(spec.dtype, shape);
  if (spec.gated) gate_ = make_normal(spec.dtype, shape);
  for (const auto [count, bytes] : spec.lists) {
    Source& source = sources_.emplace_back();
    source.k = make_cache(bytes, source.keys);
    if (spec.width < kLatent) source.v = make_cache(0, source.values);
    choose(source, count);
  }
}

Array SparseScene::make(DType dtype, const std::vector<std::int64_t>& shape) const {
  std::vector<std::int64_t> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), std::int64_t{1},
                      std::multiplies());
  return Array::make(device_, dtype, shape, strides);
}

Array SparseScene::make_normal(DType dtype, const std::vector<std::int64_t>& shape) {
  Array array = make(dtype, shape);
  const std::int64_t count = shape[0] * array.strides[0];
  for (std::int64_t i = 0; i < count; ++i)
    store_float(array.host_data(), dtype, i, random_.normal());
  return array;
}

/// The CPU's writers make and read it, as the Python tests hold those to each format's bytes.
Array SparseScene::make_cache(int bytes, std::vector<float>& decoded) {
  std::vector<std::int32_t> slots(kSlots);
  std::iota(slots.begin(), slots.end(), 0);
  const int columns = spec_.kv_heads * spec_.width;
  decoded.resize(std::size_t{kSlots} * columns);
  // Magnitudes differ every few columns, so that no block can take another's scale.
  for (std::size_t i = 0; i < decoded.size(); i += 8) {
    const float size = random_.pick({0.1F, 0.3F, 0.3F, 0.3F, 1.0F, 3.0F});
    std::generate_n(&decoded[i], 8, [&] { return size * random_.normal(); });
  }
  const DType dtype = bytes != 0 ? DType::kUInt8 : spec_.fp8 ? DType::kFloat8E4M3 : spec_.dtype;
  Array cache = make(dtype, {kSlots / spec_.page_size, spec_.page_size, spec_.kv_heads,
                             bytes != 0 ? bytes : spec_.width});
  if (bytes != 0) {
    sparse::append(Tensor::contiguous(decoded.data(), DType::kFloat32, {kNanSlot, columns}),
                   Tensor::contiguous(slots.data(), DType::kInt32, {kNanSlot}), on_host(cache));
  } else {
    auto* const codes = static_cast<std::uint8_t*>(cache.host_data());
    for (int i = 0; i < kNanSlot * columns; ++i) {
      if (spec_.fp8) {
        codes[i] = to_e4m3(decoded[i]);
      } else {
        store_float(codes, dtype, i, decoded[i]);
      }
    }
  }
  sparse::pool(
      on_host(cache), Tensor::contiguous(slots.data(), DType::kInt32, {kSlots, 1}),
      Tensor::contiguous(decoded.data(), DType::kFloat32, {kSlots, spec_.kv_heads, spec_.width}));
  return cache;
}

void SparseScene::choose(Source& source, int count) {
  const auto integers = [](const Array& a) { return static_cast<std::int32_t*>(a.host_data()); };
  const int run = spec_.run;
  source.indices = make(DType::kInt32, {spec_.tokens, 1, count});
  source.lengths = make(DType::kInt32, {spec_.tokens, 1});
  if (run > 1) source.starts = make(DType::kInt32, {spec_.tokens});
  if (run > 1) source.ends = make(DType::kInt32, {spec_.tokens});
  std::int32_t* index = integers(source.indices);
  for (int token = 0; token < spec_.tokens; ++token) {
    const int turn = token % 5;
    const int length = turn == 2 ? random_.between(0, count) : count;
    integers(source.lengths)[token] = length;
    int start = 0, end = kNanSlot;
    if (run > 1) {
      start = integers(source.starts)[token] = random_.pick({0, 0, 0, 5});
      end = integers(source.ends)[token] = kNanSlot - random_.between(0, run);
    }
    std::vector<int>& valid = source.slots.emplace_back();
    for (int i = 0; i < count; ++i, ++index) {
      if (i >= length) {
        *index = kNanSlot / run;
      } else if (turn == 4 || (turn == 3 && i < count - 3) || (turn == 1 && random_.one_in(3))) {
        *index = random_.pick({-1, kSlots, -7});
      } else {
        *index = random_.between(0, (kNanSlot - 1) / run);
        const int first = start + *index * run;
        for (int slot = first; slot < std::min(first + run, end); ++slot) valid.push_back(slot);
      }
    }
  }
}

sparse::Args SparseScene::args() const {
  const auto selection = [&](const Source& s) {
    return sparse::Selection{.k = *s.k.on_device(),
                             .indices = *s.indices.on_device(),
                             .v = s.v.on_device(),
                             .lengths = s.lengths.on_device(),
                             .starts = s.starts.on_device(),
                             .ends = s.ends.on_device(),
                             .run = spec_.run};
  };
  sparse::Args args{.q = *q_.on_device(),
                    .keys = selection(sources_[0]),
                    .out = *out_.on_device(),
                    .lse = lse_.on_device(),
                    .max_logits = max_logits_.on_device(),
                    .accumulate = spec_.gated};
  if (sources_.size() > 1) args.extra_keys = selection(sources_[1]);
  if (spec_.gated) args.gate = {*gate_.on_device(), /*sigmoid=*/true};
  return args;
}

testing::AssertionResult SparseScene::run() const {
  std::vector<const Array*> all{&q_, &gate_, &out_, &lse_, &max_logits_};
  for (const Source& s : sources_)
    all.insert(all.end(), {&s.k, &s.v, &s.indices, &s.lengths, &s.starts, &s.ends});
  std::erase_if(all, [](const Array* array) { return !*array; });
  for (const Array* array : all) array->memory->upload();
  sparse::attend(args());
  for (const Array* array : all) array->memory->download();

  for (int token = 0; token < spec_.tokens; ++token) {
    for (int head = 0; head < spec_.heads; ++head) {
      if (auto result = check(token, head); !result)
        return result << " at token " << token << ", head " << head;
    }
  }
  for (const Array* array : {&out_, &lse_, &max_logits_}) {
    std::memcpy(array->host_data(), array->memory->result(), array->memory->bytes());
  }
  const bool stray = std::ranges::any_of(
      all, [](const Array* array) { return array->memory->first_change().has_value(); });
  return stray ? testing::AssertionFailure() << "a stray write" : testing::AssertionSuccess();
}

testing::AssertionResult SparseScene::check(int token, int head) const {
  const int kv_head = head / (spec_.heads / spec_.kv_heads);
  std::vector<double> q(spec_.width), sums(out_.shape[2]);
  for (int i = 0; i < spec_.width; ++i) q[i] = q_.get({token, head, i}) / std::sqrt(spec_.width);
  double peak = -kInfinity, total = 0;
  for (const Source& s : sources_) {
    for (const int slot : s.slots[token]) {
      const int start = (slot * spec_.kv_heads + kv_head) * spec_.width;
      const double score = std::transform_reduce(q.begin(), q.end(), &s.keys[start], 0.0);
      const double weight = std::exp(score);
      const float* value = &(s.v ? s.values : s.keys)[start];
      for (double& sum : sums) sum += weight * *value++;
      total += weight;
      peak = std::max(peak, score);
    }
  }
  double error = 0, size = 0;
  for (int i = 0; i < std::ssize(sums); ++i) {
    const Array::Index at{token, head, i};
    double wanted = total == 0 ? 0 : sums[i] / total;
    if (spec_.gated) wanted = out_.get(at) + wanted / (1 + std::exp(-gate_.get(at)));
    error += std::pow(out_.result(at) - wanted, 2);
    size += wanted * wanted;
  }
  if (!(std::sqrt(error) <= 8e-3 * std::sqrt(size)))
    return testing::AssertionFailure() << "an error of " << std::sqrt(error / size);
  if (!is_near(lse_.result({token, head}), std::log(total)))
    return testing::AssertionFailure()
           << "an LSE of " << lse_.result({token, head}) << " for " << std::log(total);
  if (!is_near(max_logits_.result({token, head}), peak))
    return testing::AssertionFailure()
           << "a highest score of " << max_logits_.result({token, head}) << " for " << peak;
  return testing::AssertionSuccess();
}

}  // namespace dropforge::test
