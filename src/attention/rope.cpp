// The entry point of rope_and_append, and its path on the CPU.
#include "attention/rope.h"

#include <algorithm>
#include <string>

#include "attention/cuda/kernels.h"
#include "attention/operands.h"
#include "dropforge/rope.h"

namespace dropforge::attention {
namespace {

constexpr const char* kName = "attention.rope_and_append";

class Validator {
 public:
  Validator(const RopeArgs& args, const Tensor& leader)
      : args_(args), leader_(leader), check_(checker_for(kName, "q", leader)) {}

  RopeParams run() {
    check_.range(args_.q ? "q" : "k", leader_.rank, 3, 4, " axes");
    add("q", args_.q, "q_out", args_.q_out, p_.q);
    add("k", args_.k, "k_out", args_.k_out, p_.k);
    add("v", args_.v, "", {}, p_.v);
    if (args_.positions) {
      p_.positions_rise = leader_.rank == 4 && args_.positions->rank == 1;
      p_.positions = grid("positions", *args_.positions, p_.positions_rise);
    }
    if (args_.rotation) add(*args_.rotation);
    if (args_.cache) add(*args_.cache);
    if (args_.q && !args_.q_out) check_.fail("q_out", "a place for q", "none");
    if (args_.k && !args_.k_out && !args_.cache)
      check_.fail("k_out", "a place for k, or a cache", "none");
    if (args_.v.has_value() != (args_.cache && args_.cache->v)) {
      check_.fail("v", "values exactly if there is a cache for them",
                  args_.v ? "only values" : "only a cache");
    }
    count_items();
    return p_;
  }

 private:
  void count_items() {
    const auto is_wide = [](const Passage& s) { return have_wide_runs(s.in, s.out, s.cache); };
    p_.wide = is_wide(p_.q) && is_wide(p_.k) && is_wide(p_.v) && have_wide_runs(p_.cos, p_.sin);
    for (Passage* s : {&p_.q, &p_.k, &p_.v}) {
      const int per_head = ceil_div(s->in.width, 2 * (p_.wide ? kWideRun : 1));
      s->items = s->in.heads * per_head;
      s->per_head = Divisor(std::max(per_head, 1));
    }
  }

  [[nodiscard]] Extents tokens() const { return shape_of(leader_).first(leader_.rank - 2); }

  void need_positions(const char* reason) const {
    if (!args_.positions) check_.fail("positions", std::string("a tensor, for ") + reason, "none");
  }

  void add(const char* name, const std::optional<Tensor>& in, const char* out_name,
           const std::optional<Tensor>& out, Passage& s) {
    if (!in && out) check_.fail(name, std::string("a tensor, as there is ") + out_name, "none");
    if (!in) return;
    s.in = check_heads(check_, name, *in, leader_.rank);
    check_.shape(name, *in, tokens(), {s.in.heads, s.in.width});
    check_.range(name, std::int64_t{s.in.heads} * s.in.width, 0, 1 << 24, " values for a token");
    if (out) s.out = check_output(check_, out_name, *out, *in, s.in.width);
    p_.outer = s.in.outer;
    p_.rows = s.in.rows;
  }

  /// With the tokens' axes, or only the first.
  [[nodiscard]] Grid grid(const char* name, const Tensor& t, bool by_request = false) const {
    if (leader_.rank == 4 && !by_request) {
      const Indices values = check_table(check_, name, t, p_.outer);
      check_.shape(name, t, tokens(), {});
      return {values, t.strides[0], t.strides[1]};
    }
    const auto [data, stride, dtype] = check_.indices(name, t, tokens()[0]);
    return {{data, 1, dtype}, by_request ? stride : 0, by_request ? 0 : stride};
  }

  void add(const Rotation& rotation) {
    need_positions("the rotation");
    const Tensor& cos = rotation.cos;
    const auto angles = [&](const char* name, const Tensor& t) {
      check_.floats(name, t, {}, {cos.shape[0], cos.shape[1]});
      check_.range(name, t.shape[0], 0, 1 << 30, " positions");
      return Heads{.data = t.data,
                   .dtype = t.dtype,
                   .rows = static_cast<int>(t.shape[0]),
                   .width = static_cast<int>(t.shape[1]),
                   .row_stride = t.strides[0],
                   .column_stride = t.strides[1]};
    };
    p_.cos = angles("rotation.cos", cos);
    p_.sin = angles("rotation.sin", rotation.sin);
    p_.interleaved = rotation.interleaved;
    for (const auto& [given, s] :
         {std::pair(args_.q.has_value(), &p_.q), {args_.k.has_value(), &p_.k}}) {
      if (given)
        check_.range("rotation.cos", cos.shape[1], 0, s->in.width / 2, " pairs, to fit a head");
      s->pairs = static_cast<int>(cos.shape[1]);
    }
  }

  void add(const Cache& cache) {
    if (!args_.k) check_.fail("k", "a tensor, as there is a cache", "none");
    const auto add_one = [&](const char* name, const Tensor& t, const char* scale_name,
                             const std::optional<Tensor>& scale, Passage& s) {
      s.cache = check_heads(check_, name, t, 4, /*cache=*/true);
      check_.shape(name, t, shape_of(cache.k).first(2), {s.in.heads, s.in.width});
      check_.range(name, s.cache.rows, 1, 1 << 29, " rows in a page");
      check_.writable(name, t);
      if (!scale) return;
      check_.floats(scale_name, *scale);
      if (!std::ranges::all_of(shape_of(*scale), [](std::int64_t size) { return size == 1; })) {
        check_.fail(scale_name, "one element", "shape " + describe(shape_of(*scale)));
      }
      s.scale = {.data = scale->data, .dtype = scale->dtype};
    };
    add_one("cache.k", cache.k, "cache.k_scale", cache.k_scale, p_.k);
    if (cache.v && args_.v) add_one("cache.v", *cache.v, "cache.v_scale", cache.v_scale, p_.v);

    if (const auto* by_slot = std::get_if<Slots>(&cache.places)) {
      p_.slots = grid("cache.slots", by_slot->slots);
      return;
    }
    need_positions("the places in the cache");
    if (leader_.rank != 4)
      check_.fail("k", "4 axes, as there are no slots", "shape " + describe(shape_of(*args_.k)));
    if (const auto& pages = std::get<AtPositions>(cache.places).pages) {
      p_.pages = {check_table(check_, "cache.page_table", *pages, p_.outer), pages->strides[0],
                  pages->strides[1]};
      p_.table_size = static_cast<int>(pages->shape[1]);
    }
  }

  const RopeArgs& args_;
  const Tensor& leader_;
  Checker check_;
  RopeParams p_;
};

}  // namespace

void rope_and_append(const RopeArgs& args, Stream stream) {
  if (!args.q && !args.k) Checker(kName, {}).fail("k", "a tensor, as there is no q", "none");
  const Tensor& leader = args.q ? *args.q : *args.k;
  const RopeParams p = Validator(args, leader).run();
  const std::int64_t tokens = std::int64_t{p.outer} * p.rows;
  if (tokens == 0) return;
  if (const DeviceFacts* card = card_of(leader.device)) {
    const DeviceGuard guard(leader.device.index);
    if constexpr (kHasCuda) cuda::launch_rope(p, *card, stream);
    return;
  }
#pragma omp parallel for schedule(static) if (tokens > 1)
  for (std::int64_t i = 0; i < tokens; ++i) {
    const RopeParams::Token token = p.token(i);
    for (const Passage* s : {&p.q, &p.k, &p.v}) {
      for (int item = 0; item < s->items; ++item) {
        p.wide ? p.move<kWideRun>(*s, token, item) : p.move<1>(*s, token, item);
      }
    }
  }
}

}  // namespace dropforge::attention
