#include "attention/scene.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

namespace dropforge::test {
namespace {

constexpr int kLatentWidth = 512;
constexpr int kWorkspaceSkip = 16;
constexpr int kSpare = 2;  ///< rows or pages that no request has
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Without its first axis if that is to go, and without its last past `rank`.
Tensor tensor_of(const Array& a, bool batched, int rank = 4) {
  const int first = batched ? 0 : 1;
  return *a.view({a.shape.begin() + first, a.shape.begin() + rank},
                 {a.strides.begin() + first, a.strides.begin() + rank}, 0)
              .on_device();
}

Array columns(Array a, int first, int count) {
  a.offset += first;
  a.shape[3] = count;
  return a;
}

}  // namespace

AttentionSpec& AttentionSpec::mla(int count, Latent form) {
  heads = count;
  kv_heads = 1;
  width = kLatentWidth + 64;
  value_width = kLatentWidth;
  latent = form;
  return *this;
}

std::ostream& operator<<(std::ostream& stream, const AttentionSpec& s) {
  stream << s.heads << '/' << s.kv_heads << " heads of " << s.width << '/' << s.value_width << ' '
         << dtype_name(s.dtype) << (s.fp8 ? " on FP8" : "") << ", cache "
         << static_cast<int>(s.cache) << ", page " << s.page << ", window " << s.window.left << ' '
         << s.window.right << ", SMs " << s.max_sms << ", seed " << s.seed << ", lengths";
  for (std::size_t i = 0; i < std::min<std::size_t>(s.requests.size(), 8); ++i)
    stream << ' ' << s.requests[i].queries << '/' << s.requests[i].keys;
  return stream;
}

AttentionScene::AttentionScene(Target target, const AttentionSpec& spec)
    : target_(target),
      spec_(spec),
      random_(spec.seed),
      batch_(static_cast<int>(spec.requests.size())) {
  int all_queries = kSpare;
  for (const auto [queries, keys] : spec.requests) {
    all_queries += queries;
    q_room_ = std::max(q_room_, queries);
    k_room_ = std::max(k_room_, keys + kSpare);
  }
  most_pages_ = (k_room_ + spec.page - 1) / spec.page;
  const bool batched = !spec.ragged_queries;
  Index shape{batched ? batch_ : 1, batched ? q_room_ : all_queries, spec.heads, spec.width};
  q_ = add(spec.dtype, shape);
  shape[3] = spec.value_width;
  out_ = add(spec.dtype, shape);
  shape[3] = 1;
  lse_ = add(DType::kFloat32, shape, /*heads_first=*/true);
  args_ = {.q = tensor_of(q_, batched),
           .out = tensor_of(out_, batched),
           .lse = tensor_of(lse_, batched, 3),
           .max_q_length = q_room_,
           .window = spec.window,
           .softcap = spec.softcap,
           .lse_form = spec.lse_form,
           .max_sms = spec.max_sms,
           .backend = backend_of(target)};
  const Tensor offsets = add_integers(batch_ + 1);
  const Tensor lengths = add_integers(batch_);
  batched ? args_.q_lengths = lengths : args_.q_offsets = offsets;
  describe_keys();

  if (spec.sinks) {
    sinks_ = add(DType::kFloat32, {1, 1, spec.heads, 1});
    for (int h = 0; h < spec.heads; ++h)
      sinks_.set({0, 0, h}, h == 1 ? -INFINITY : h == 2 ? INFINITY : 3 + 2 * random_.normal());
    args_.sinks = sinks_.view({spec.heads}, {sinks_.strides[2]}, 0).on_device();
  }
  if (spec.fp8) {
    for (auto [array, arg] :
         {std::pair(&k_scales_, &args_.k_scales), {&v_scales_, &args_.v_scales}}) {
      *array = add(DType::kFloat32, {1, batch_, spec.kv_heads, 1});
      for (int i = 0; i < batch_ * spec.kv_heads; ++i)
        array->set({0, i / spec.kv_heads, i % spec.kv_heads}, random_.uniform(0.5F, 1.5F));
      *arg = tensor_of(*array, false, 3);
    }
    args_.out_scale = 0.75F;
  }
  const auto bytes = static_cast<std::int64_t>(attention::workspace_bytes(args_));
  workspace_ =
      memories_.emplace_back(std::make_shared<Memory>(device_of(target), bytes + kWorkspaceSkip));
  assign(spec.requests);
}

Array AttentionScene::add(DType dtype, const Index& shape, bool heads_first) {
  const std::int64_t head =
      shape[3] + (shape[3] == 1 ? 0 : spec_.gap * (dtype == DType::kFloat8E4M3 ? 2 : 1));
  const std::int64_t outer = shape[1] * shape[2] * head;
  Array array = Array::make(
      device_of(target_), dtype, {shape.begin(), shape.end()},
      {outer, heads_first ? head : shape[2] * head, heads_first ? shape[1] * head : head, 1});
  memories_.push_back(array.memory);
  return array;
}

Tensor AttentionScene::add_integers(std::int64_t size) {
  memories_.push_back(
      integers_.emplace_back(Array::make(device_of(target_), spec_.indices, {size}, {1})).memory);
  return *integers_.back().on_device();
}

void AttentionScene::describe_keys() {
  const bool paged = spec_.cache >= Cache::kPageTable;
  const bool batched = spec_.cache != Cache::kRagged;
  const std::int64_t entries = std::int64_t{batch_} * most_pages_;
  Index shape{paged     ? entries + kSpare
              : batched ? batch_
                        : 1,
              paged     ? spec_.page
              : batched ? k_room_
                        : std::int64_t{batch_} * k_room_,
              spec_.kv_heads, spec_.width};
  const DType dtype = spec_.fp8 ? DType::kFloat8E4M3 : spec_.dtype;
  k_ = add(dtype, shape, spec_.heads_first);
  shape[3] = spec_.value_width;
  v_ = spec_.latent == Latent::kNone ? add(dtype, shape, spec_.heads_first)
                                     : columns(k_, 0, kLatentWidth);
  args_.k = tensor_of(k_, batched);
  args_.v = tensor_of(v_, batched);
  if (spec_.latent == Latent::kApart) {
    const int rotary = spec_.width - kLatentWidth;
    args_.rotary = {tensor_of(columns(q_, kLatentWidth, rotary), !spec_.ragged_queries),
                    tensor_of(columns(k_, kLatentWidth, rotary), batched)};
    args_.q.shape[args_.q.rank - 1] = kLatentWidth;
    args_.k = args_.v;
  }

  const Tensor offsets = add_integers(batch_ + 1);
  const Tensor lengths = add_integers(batch_);
  const Tensor pages = add_integers(entries);
  switch (spec_.cache) {
    case Cache::kRagged: args_.keys = attention::Ragged{offsets}; break;
    case Cache::kPageLists: args_.keys = attention::PageLists{offsets, pages, lengths}; break;
    case Cache::kPageTable:
      args_.keys = attention::PageTable{
          *integers_.back().view({batch_, most_pages_}, {most_pages_, 1}, 0).on_device()};
      [[fallthrough]];
    default: args_.k_lengths = lengths;
  }
}

void AttentionScene::draw(const Array& array, Index at, float size, Values& record) {
  for (at[3] = 0; at[3] < array.shape[3]; ++at[3]) {
    if (array.dtype != DType::kFloat8E4M3) {
      array.set(at, size * random_.normal());
      record.push_back(array.get(at));
      continue;
    }
    const int code = random_.between(0, 0x43) | random_.between(0, 1) << 7;
    const int exponent = code >> 3 & 15;
    array.memory->host()[array.at(at)] = static_cast<std::byte>(code);
    record.push_back(
        (code >= 128 ? -1.0F : 1.0F) *
        std::ldexp(code % 8 + (exponent == 0 ? 0.0F : 8.0F), std::max(exponent, 1) - 10));
  }
}

void AttentionScene::assign(const std::vector<Lengths>& requests) {
  spec_.requests = requests;
  std::vector<std::int64_t> free(std::int64_t{batch_} * most_pages_ + kSpare);
  std::iota(free.begin(), free.end(), 0);
  for (int i = static_cast<int>(free.size()) - 1; i > 0; --i)
    std::swap(free[i], free[random_.between(0, i)]);

  std::vector<std::int64_t> q_offsets{1}, q_lengths, k_offsets{0}, k_lengths, table;
  std::vector<std::vector<std::int64_t>> pages(batch_);
  q_.memory->poison();
  q_starts_.clear();
  queries_.assign(batch_, {});
  for (int b = 0; b < batch_; ++b) {
    const auto [queries, keys] = requests[b];
    q_starts_.push_back(static_cast<int>(q_offsets.back()));
    q_offsets.push_back(q_offsets.back() + queries);
    q_lengths.push_back(queries);
    for (int i = 0; i < queries * spec_.heads; ++i)
      draw(q_, query_at(b, i / spec_.heads, i % spec_.heads), spec_.sharpness, queries_[b]);

    const int count = (keys + spec_.page - 1) / spec_.page;
    pages[b].assign(free.end() - count, free.end());
    free.resize(free.size() - count);
    table.insert(table.end(), pages[b].begin(), pages[b].end());
    const bool lists = spec_.cache == Cache::kPageLists;
    if (!lists) table.resize((b + 1) * std::int64_t{most_pages_}, std::numeric_limits<int>::max());
    k_lengths.push_back(lists ? keys - (count - 1) * spec_.page : keys);
    k_offsets.push_back(k_offsets.back() + (lists ? count : keys));
  }
  table.resize(std::int64_t{batch_} * most_pages_, -1);
  for (int i = 0; const auto* values : {&q_offsets, &q_lengths, &k_offsets, &k_lengths, &table})
    integers_[i++].set_integers(*values);
  fill_keys(pages);
  for (const auto& memory : memories_) memory->upload();
}

void AttentionScene::fill_keys(const std::vector<std::vector<std::int64_t>>& pages) {
  k_.memory->poison();
  v_.memory->poison();
  keys_.assign(batch_, {});
  values_.assign(batch_, {});
  std::int64_t before = 0;
  for (int b = 0; b < batch_; ++b) {
    const auto [queries, keys] = spec_.requests[b];
    const int first = spec_.window.left < 0 ? 0 : std::max(keys - queries - spec_.window.left, 0);
    keys_[b].resize(std::int64_t{first} * spec_.kv_heads * spec_.width);
    values_[b].resize(std::int64_t{first} * spec_.kv_heads * spec_.value_width);
    for (int i = first * spec_.kv_heads; i < keys * spec_.kv_heads; ++i) {
      const int key = i / spec_.kv_heads;
      Index at{b, key, i % spec_.kv_heads};
      if (spec_.cache == Cache::kRagged) at = {0, before + key, at[2]};
      if (spec_.cache >= Cache::kPageTable)
        at = {pages[b][key / spec_.page], key % spec_.page, at[2]};
      draw(k_, at, 1, keys_[b]);
      if (spec_.latent == Latent::kNone) {
        draw(v_, at, 1, values_[b]);
      } else {
        values_[b].insert(values_[b].end(), keys_[b].end() - spec_.width,
                          keys_[b].end() - (spec_.width - kLatentWidth));
      }
    }
    before += keys;
  }
}

Array::Index AttentionScene::query_at(int request, int token, int head) const {
  return spec_.ragged_queries ? Index{0, q_starts_[request] + token, head}
                              : Index{request, token, head};
}

Workspace AttentionScene::workspace() const {
  return {workspace_->on_device() + kWorkspaceSkip,
          static_cast<std::size_t>(workspace_->bytes() - kWorkspaceSkip)};
}

AttentionScene& AttentionScene::run() {
  return run([&] { attention::attend(args_, workspace()); });
}

AttentionScene& AttentionScene::run(const std::function<void()>& call) {
  for (const Array& output : {out_, lse_}) {
    output.memory->poison();
    output.memory->upload();
  }
  call();
  for (const auto& memory : memories_) memory->download();
  std::memcpy(workspace_->host() + kWorkspaceSkip, workspace_->result() + kWorkspaceSkip,
              workspace().bytes);
  return *this;
}

AttentionScene::Expected AttentionScene::expect(int request, int token, int head) const {
  const auto [queries, keys] = spec_.requests[request];
  const auto [left, right] = spec_.window;
  const int position = token + keys - queries;
  const int kv_head = head / (spec_.heads / spec_.kv_heads);
  const double scale =
      (spec_.fp8 ? k_scales_.get({0, request, kv_head}) : 1) / std::sqrt(spec_.width);
  const float* q = &queries_[request][(std::int64_t{token} * spec_.heads + head) * spec_.width];

  Expected expected{std::vector<double>(spec_.value_width)};
  double sum = 0;
  for (int key = left < 0 ? 0 : std::max(position - left, 0);
       key < keys && (right < 0 || key <= position + right); ++key) {
    const std::int64_t at = std::int64_t{key} * spec_.kv_heads + kv_head;
    const float* k = &keys_[request][at * spec_.width];
    const float* v = &values_[request][at * spec_.value_width];
    double score = 0;
#pragma omp simd reduction(+ : score)
    for (int i = 0; i < spec_.width; ++i) score += double{q[i]} * k[i];
    const double weight =
        std::exp(spec_.softcap > 0 ? spec_.softcap * std::tanh(scale * score / spec_.softcap)
                                   : scale * score);
    sum += weight;
    for (int i = 0; i < spec_.value_width; ++i) expected.out[i] += weight * v[i];
  }
  expected.lse = sum == 0 ? spec_.lse_form.empty
                          : std::log(sum) * (spec_.lse_form.base_2 ? std::numbers::log2e : 1);
  const double factor = (spec_.fp8 ? v_scales_.get({0, request, kv_head}) * args_.out_scale : 1) /
                        (sum + std::exp(spec_.sinks ? sinks_.get({0, 0, head}) : -kInfinity));
  for (double& x : expected.out) x = sum == 0 ? 0 : x * factor;
  return expected;
}

void AttentionScene::accept(Index row) const {
  for (const Array& output : {out_, lse_}) {
    const int size = dtype_size(output.dtype);
    std::memcpy(output.memory->host() + output.at(row) * size,
                output.memory->result() + output.at(row) * size, output.shape[3] * size);
  }
}

testing::AssertionResult AttentionScene::is_close() const {
  const double bound = runs_hopper_kernels(target_)     ? 8e-3
                       : spec_.dtype == DType::kFloat32 ? 1e-5
                                                        : 3e-3;
  // fp16 has few bits left for what a large sink leaves.
  const double least = spec_.dtype == DType::kFloat16 ? 0x1p-48 * spec_.value_width : 0;
  for (int b = 0; b < batch_; ++b) {
    for (int i = 0; i < spec_.requests[b].queries * spec_.heads; ++i) {
      const auto [out, lse] = expect(b, i / spec_.heads, i % spec_.heads);
      Index at = query_at(b, i / spec_.heads, i % spec_.heads);
      accept(at);
      const double got_lse = lse_.result(at);
      double errors = 0;
      double size = 0;
      for (const double wanted : out) {
        errors += std::pow(out_.result(at) - wanted, 2);
        size += wanted * wanted;
        ++at[3];
      }
      const bool lse_is_close =
          got_lse == lse ||
          (std::isfinite(lse) &&
           std::abs(got_lse - lse) <= 1e-5 * std::max<double>(std::abs(lse), spec_.sharpness));
      if (errors <= bound * bound * size + (size > 0 ? least : 0) && lse_is_close) continue;
      return testing::AssertionFailure()
             << spec_ << ": request " << b << ", token " << i / spec_.heads << ", head "
             << i % spec_.heads << " is off by " << std::sqrt(errors / size) << ", with an LSE of "
             << got_lse << " for " << lse;
    }
  }
  return is_unchanged();
}

testing::AssertionResult AttentionScene::wrote_only_rows() const {
  for (int i = 0; i < out_.shape[0] * out_.shape[1] * spec_.heads; ++i) {
    accept({i / spec_.heads / out_.shape[1], i / spec_.heads % out_.shape[1], i % spec_.heads});
  }
  return is_unchanged();
}

testing::AssertionResult AttentionScene::is_untouched() const {
  for (const auto& memory : memories_) memory->download();
  return is_unchanged();
}

testing::AssertionResult AttentionScene::is_unchanged() const {
  for (std::size_t i = 0; i < memories_.size(); ++i) {
    if (const auto change = memories_[i]->first_change()) {
      return testing::AssertionFailure()
             << spec_ << ": a stray write at byte " << *change << " of buffer " << i;
    }
  }
  return testing::AssertionSuccess();
}

std::vector<std::byte> AttentionScene::result_bytes() const {
  return {out_.memory->result(), out_.memory->result() + out_.memory->bytes()};
}

}  // namespace dropforge::test
