#include "bench/rope.h"

#include <array>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/error.h"
#include "dropforge/rope.h"

namespace dropforge::bench {
namespace {

using attention::RopeArgs;

constexpr std::int64_t kGroupSize = 128;
constexpr std::int64_t kSeededTokens = 128;

attention::Rotation rotation_of(const Arguments& x, std::int64_t width) {
  Tensor cos = x.shaped("cos_sin", {-1, -1});
  if (cos.shape[1] % 2 != 0 || cos.shape[1] > width || width == 0) {
    throw ArgumentError("cos_sin: expected an even number of columns that fits a head");
  }
  cos.shape[1] /= 2;
  Tensor sin = cos;
  sin.data =
      static_cast<std::byte*>(cos.data) + cos.shape[1] * cos.strides[1] * dtype_size(cos.dtype);
  return {cos, sin, x.scalar("interleaved") != 0};
}

RopeArgs args_of(const Arguments& x) {
  const Tensor q = x.shaped("q", {-1, -1, -1});
  const auto [tokens, width] = std::pair(q.shape[0], q.shape[2]);
  const Tensor k = x.shaped("k", {tokens, -1, width});
  const Tensor k_cache = x.shaped("k_cache", {-1, -1, k.shape[1], width});
  attention::Cache cache{
      k_cache, x.shaped("v_cache", {k_cache.shape[0], k_cache.shape[1], k.shape[1], width}),
      attention::Slots{x.shaped("slots", {tokens})}};
  if (x.has("k_scale")) {
    cache.k_scale = x.shaped("k_scale", {1});
    cache.v_scale = x.shaped("v_scale", {1});
  }
  return {.q = q,
          .k = k,
          .v = x.shaped("v", {tokens, k.shape[1], width}),
          .q_out = x.shaped("q_out", {tokens, q.shape[1], width}),
          .positions = x.shaped("positions", {tokens}),
          .rotation = rotation_of(x, width),
          .cache = cache};
}

/// Nothing for padding.
std::optional<std::int64_t> slot_of(const RopeArgs& args, std::int64_t token) {
  const std::int64_t slot = index_at(std::get<attention::Slots>(args.cache->places).slots, token);
  if (slot < 0 || slot >= args.cache->k.shape[0] * args.cache->k.shape[1]) return std::nullopt;
  return slot;
}

Call bind(const Arguments& x, Backend /*backend*/) {
  return {0, [args = args_of(x)](Workspace, Stream s) { attention::rope_and_append(args, s); }};
}

Cost cost(const Arguments& x) {
  const RopeArgs args = args_of(x);
  const double stored = 1.0 * dtype_size(args.cache->k.dtype) / dtype_size(args.k->dtype);
  return {.bytes = 2 * bytes_of(args.q) + 2 * (1 + stored) * bytes_of(args.k)};
}

void turn(const RopeArgs& args, std::int64_t token, Doubles& head) {
  const auto& [cos, sin, interleaved] = *args.rotation;
  const std::int64_t position = index_at(*args.positions, token);
  const std::int64_t pairs = position >= 0 && position < cos.shape[0] ? cos.shape[1] : 0;
  for (std::int64_t i = 0; i < pairs; ++i) {
    double& a = head[interleaved ? 2 * i : i];
    double& b = head[interleaved ? 2 * i + 1 : i + pairs];
    const auto [c, s] = std::pair(float_at(cos, 0, position, i), float_at(sin, 0, position, i));
    std::tie(a, b) = std::pair(a * c - b * s, b * c + a * s);
  }
}

/// What becomes of one input.
struct Route {
  const char* output;
  Tensor input;
  bool turned;
  std::optional<Tensor> fp8_scale = {};

  /// Adds the groups of a token, which goes to row `row` of the output.
  void solve(const RopeArgs& args, std::int64_t token, std::int64_t row, Groups& groups) const {
    const HeadReader reader(input);
    const std::int64_t width = reader.width();
    Doubles values(width);
    for (const Span span : cut(reader.heads(), (kGroupSize + width - 1) / width)) {
      Group group{(row * reader.heads() + span.first) * width, 1, span.size * width, 0,
                  "token " + std::to_string(token) + ", " + span.text("head")};
      for (std::int64_t head = span.first; head < span.first + span.size; ++head) {
        reader.read(0, token, head, values);
        if (turned) turn(args, token, values);
        for (const double y : values) group.values.push_back(fp8_scale ? as_fp8(y) : y);
      }
      groups[output].push_back(std::move(group));
    }
  }

  [[nodiscard]] double as_fp8(double y) const {
    static const Codec& fp8 = *find_codec("float8_e4m3fn");
    std::byte code{};
    fp8.store(&code, 0, round_to(input.dtype, y) / float_at(fp8_scale, 1, 0));
    return fp8.load(&code, 0);
  }
};

/// The caches are in place, so every slot must change or stay as it was.
void add_slots(const RopeArgs& args, const char* output, Reference& reference) {
  std::set<std::optional<std::int64_t>> used;
  for (std::int64_t token = 0; token < args.q->shape[0]; ++token) used.insert(slot_of(args, token));
  const auto& shape = args.cache->k.shape;
  const std::int64_t size = shape[2] * shape[3];
  std::vector<Group>& kept = reference.kept[output];
  std::vector<Group>& rewritten = reference.rewritten[output];
  for (std::int64_t slot = 0; slot < shape[0] * shape[1] && size != 0; ++slot) {
    (used.contains(slot) ? rewritten : kept)
        .push_back({slot * size, 1, size, 0, "slot " + std::to_string(slot)});
  }
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const RopeArgs args = args_of(x);
  const Route q{"q_out", *args.q, true};
  const std::array caches{Route{"new_k_cache", *args.k, true, args.cache->k_scale},
                          Route{"new_v_cache", *args.v, false, args.cache->v_scale}};
  Reference reference{.groups = {{q.output, {}}, {caches[0].output, {}}, {caches[1].output, {}}},
                      .groups_in_all = args.q->shape[0]};
  for (const std::int64_t token :
       spread_picks(args.q->shape[0], kSeededTokens, RandomStream(seed, "tokens"))) {
    ++reference.groups_checked;
    q.solve(args, token, token, reference.groups);
    const std::optional<std::int64_t> slot = slot_of(args, token);
    if (!slot) continue;
    for (const Route& route : caches) route.solve(args, token, *slot, reference.groups);
  }
  for (const Route& route : caches) add_slots(args, route.output, reference);
  return reference;
}

}  // namespace

const Operator* find_rope(std::string_view definition) {
  static constexpr Operator kRope{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return false; },
      .reference = reference,
      .quick_limit = {.bytes = 4e6}};
  return definition == "rope_append" || definition == "rope_append_fp8" ? &kRope : nullptr;
}

}  // namespace dropforge::bench
