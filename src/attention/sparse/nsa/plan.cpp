#include "attention/sparse/nsa/plan.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "attention/sparse/nsa/views.h"
#include "attention/sparse/operands.h"
#include "core/carver.h"

namespace dropforge::sparse::native {
namespace {

constexpr int kPinnedFirst = 1;
constexpr int kPinnedLast = 2;  ///< the token's own block, and the one before it

class Planner {
 public:
  Planner(const Call& call, void* workspace)
      : call_(call),
        check_(kName, call.q.device),
        carver_(workspace),
        batch_(static_cast<int>(call.q.shape[0])),
        length_(static_cast<int>(call.q.shape[1])),
        heads_(call.q.shape[2]),
        kv_heads_(call.k.shape[2]) {}

  Plan run() {
    carver_.take<std::byte>(1);  // The steps refuse a null tensor, even to measure it.
    map_tokens();
    if (call_.g_cmp) compress();
    const Tensor indices = call_.block_indices ? *call_.block_indices : choose();

    // The scores are spent before the window's result is written, so they share their memory.
    Carver beside = carver_;
    std::size_t bytes = 0;
    for (const auto& [indexer, ranges, choice] : plan_.choosing) {
      bytes = std::max(bytes, workspace_bytes(indexer, ranges, choice));
    }
    plan_.choosing_workspace = {beside.take<std::byte>(bytes), bytes};

    if (call_.g_swa) slide(call_.g_cmp ? take_out() : call_.out);
    bytes = std::max(plan_.compressed ? workspace_bytes(plan_.compressed->attention) : 0,
                     plan_.window ? workspace_bytes(*plan_.window) : 0);
    plan_.dense_workspace = {carver_.take<std::byte>(bytes), bytes};
    plan_.workspace_bytes = std::max(carver_.measured_bytes(), beside.measured_bytes());
    attend_to(indices);
    return plan_;
  }

 private:
  using Shape = std::initializer_list<std::int64_t>;

  Tensor view(void* data, DType dtype, Shape shape) const {
    return Tensor::contiguous(data, dtype, shape, call_.q.device);
  }

  Tensor take(DType dtype, Shape shape) {
    const std::int64_t bytes = std::accumulate(shape.begin(), shape.end(),
                                               std::int64_t{dtype_size(dtype)}, std::multiplies());
    return view(carver_.take<std::byte>(bytes), dtype, shape);
  }

  Tensor take_out() { return take(call_.out.dtype, {batch_, length_, heads_, call_.out.shape[3]}); }

  /// [B, L]: where each token's range begins, or ends.
  Tensor begins(Range* ranges) const { return column_of(bounds(ranges), 0); }
  Tensor ends(Range* ranges) const { return column_of(bounds(ranges), 1); }
  Tensor bounds(Range* ranges) const { return view(ranges, DType::kInt32, {batch_, length_, 2}); }

  void map_tokens() {
    Sequences s{.length = length_,
                .count = batch_,
                .tokens = batch_ * length_,
                .block_size = call_.block_size};
    if (call_.offsets) {
      s.offsets = check_integers(check_, "offsets", call_.offsets, shape_of(*call_.offsets), {});
      s.length = 0;
      s.count = static_cast<int>(call_.offsets->shape[0] - 1);
    }
    plan_.tokens = {.rows = s.tokens,
                    .sequences = s,
                    .keys = carver_.take<Range>(s.tokens),
                    .blocks = carver_.take<Range>(s.tokens)};
  }

  void compress() {
    const Sequences& sequences = plan_.tokens.sequences;
    const int blocks = sequences.blocks(), size = std::min(call_.block_size, length_);
    const Tensor members = take(DType::kInt32, {blocks, size});
    const BlockMap map{.rows = blocks,
                       .columns = size,
                       .sequences = sequences,
                       .members = static_cast<std::int32_t*>(members.data),
                       .step_queries = carver_.take<Range>(blocks),
                       .step_keys = carver_.take<Range>(blocks)};
    const auto as_offsets = [&](Range* steps) { return view(steps, DType::kInt32, {2 * blocks}); };
    attention::Args args{.q = flattened(call_.q),
                         .k = take(call_.k.dtype, {blocks, kv_heads_, call_.k.shape[3]}),
                         .v = take(call_.v.dtype, {blocks, kv_heads_, call_.v.shape[3]}),
                         .out = flattened(call_.out),
                         .keys = attention::Ragged{as_offsets(map.step_keys)},
                         .q_offsets = as_offsets(map.step_queries),
                         .max_q_length = size,
                         .scale = call_.scale,
                         .backend = call_.backend};
    if (!call_.block_indices) args.lse = take(DType::kFloat32, {sequences.tokens, heads_});
    plan_.compressed = {map, members, args};
  }

  /// Returns the indices. With the compressed branch's LSE, an indexer sums its probabilities.
  Tensor choose() {
    const attention::Args& compressed = plan_.compressed->attention;
    const int count = std::min(call_.max_blocks, ceil_div(length_, call_.block_size));
    const Tensor indices = take(DType::kInt32, {batch_, length_, kv_heads_, count});
    const std::int64_t group = heads_ / kv_heads_;
    Range* const blocks = plan_.tokens.blocks;
    for (std::int64_t head = 0; head < kv_heads_ && count > 0; ++head) {
      Choosing& step = plan_.choosing.emplace_back();
      step.indexer = {.q = narrowed(compressed.q, 1, head * group, group),
                      .k = as_batch(narrowed(compressed.k, 1, head)),
                      .lse = narrowed(*compressed.lse, 1, head * group, group),
                      .scale = *call_.scale};
      step.ranges = {flattened(begins(blocks)), flattened(ends(blocks))};
      step.choice = {.indices = column_of(flattened(indices).transposed(), head),
                     .pinned_first = kPinnedFirst,
                     .pinned_last = kPinnedLast};
      if (call_.block_counts) step.choice.counts = column_of(flattened(*call_.block_counts), head);
    }
    return indices;
  }

  void slide(const Tensor& out) {
    const auto dense = [&](const Tensor& t) { return call_.offsets ? flattened(t) : t; };
    plan_.window = {.q = dense(call_.q),
                    .k = dense(call_.k),
                    .v = dense(call_.v),
                    .out = dense(out),
                    .q_offsets = call_.offsets,
                    .scale = call_.scale,
                    .window = {call_.window_size - 1, 0},
                    .backend = call_.backend};
    if (call_.offsets) plan_.window->keys = attention::Ragged{*call_.offsets};
    if (call_.g_cmp) second_out_ = out;
  }

  /// The last steps: the dense branches' gates, and then the selected branch with its own.
  void attend_to(const Tensor& indices) {
    if (call_.g_cmp || call_.g_swa) plan_.mix = mix();
    plan_.selected = {.q = call_.q,
                      .keys = {.k = call_.k,
                               .indices = indices,
                               .v = call_.v,
                               .lengths = call_.block_counts,
                               .starts = begins(plan_.tokens.keys),
                               .ends = ends(plan_.tokens.keys),
                               .run = call_.block_size},
                      .out = call_.out,
                      .scale = call_.scale,
                      .accumulate = plan_.mix.has_value()};
    if (call_.g_slc) plan_.selected.gate = Gate{repeated(*call_.g_slc, call_.out.shape[3])};
  }

  [[nodiscard]] Mix mix() const {
    const auto heads = [&](const Tensor& t) { return attention::check_heads(check_, "out", t, 4); };
    Mix m{.rows = plan_.tokens.rows,
          .by_length = Divisor(length_),
          .out = heads(call_.out),
          .gate = heads(repeated(call_.g_cmp ? *call_.g_cmp : *call_.g_swa, 1)),
          .keys = plan_.tokens.keys};
    if (second_out_) {
      m.other = heads(*second_out_);
      m.other_gate = heads(repeated(*call_.g_swa, 1));
    }
    m.wide = Piece::suits(m.out) && Piece::suits(m.other);
    m.head_items = ceil_div(m.out.width, m.wide ? Mix::kPieces * Piece::kColumns : 1);
    m.by_head_items = Divisor(m.head_items);
    m.columns = m.out.heads * m.head_items;
    return m;
  }

  const Call& call_;
  Checker check_;
  Carver carver_;
  int batch_, length_;
  std::int64_t heads_, kv_heads_;
  std::optional<Tensor> second_out_;  ///< the window's, if the compressed branch has `out`
  Plan plan_;
};

}  // namespace

Plan make_plan(const Call& call, void* workspace) { return Planner(call, workspace).run(); }

}  // namespace dropforge::sparse::native
