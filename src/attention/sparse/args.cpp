#include "attention/sparse/args.h"

#include <cmath>
#include <string>

#include "attention/sparse/operands.h"

namespace dropforge::sparse {
namespace {

/// What errors call a Selection's tensors.
struct Names {
  const char *k, *v, *k_rotary, *indices, *lengths, *starts, *ends, *run;
};
constexpr Names kKeys{"keys.k",       "keys.v",      "keys.k_rotary", "keys.indices",
                      "keys.lengths", "keys.starts", "keys.ends",     "keys.run"};
constexpr Names kExtraKeys{"extra_keys.k",       "extra_keys.v",       "extra_keys.k_rotary",
                           "extra_keys.indices", "extra_keys.lengths", "extra_keys.starts",
                           "extra_keys.ends",    "extra_keys.run"};

class Validator {
 public:
  explicit Validator(const Args& args)
      : args_(args), check_(checker_for("sparse.attend", "q", args.q)) {}

  Params run() {
    check_queries();
    p_.sources[0] = check_source(kKeys, args_.keys);
    if (args_.extra_keys) p_.sources[1] = check_source(kExtraKeys, *args_.extra_keys);
    check_results();
    return p_;
  }

 private:
  [[nodiscard]] int rank() const { return args_.q.rank; }
  [[nodiscard]] Extents tokens() const { return shape_of(args_.q).first(rank() - 2); }

  void check_queries() {
    check_.range("q", rank(), 3, 4, " axes");
    p_.q = attention::check_heads(check_, "q", args_.q, rank());
    check_.range("q", std::int64_t{p_.q.outer} * p_.q.rows, 0, kMostIndices, " tokens");
    if (args_.q_rotary) {
      p_.q_rotary = attention::check_heads(check_, "q_rotary", *args_.q_rotary, rank());
      check_.shape("q_rotary", *args_.q_rotary, tokens(), {p_.q.heads, p_.q_rotary.width});
    }
    const int width = p_.q.width + p_.q_rotary.width;
    check_.range("q", width, 1, attention::kMaxKeyWidth, " columns");
    p_.scale = args_.scale.value_or(1 / std::sqrt(static_cast<float>(width)));
    check_.finite("scale", p_.scale);

    check_.rank("out", args_.out, rank());
    const std::int64_t value_width = args_.out.shape[rank() - 1];
    check_.range("out", value_width, 1, attention::kMaxValueWidth, " columns");
    p_.out = attention::check_output(check_, "out", args_.out, args_.q, value_width);
  }

  Source check_source(const Names& names, const Selection& keys) {
    Source s{.k = check_cache(check_, names.k, keys.k), .run = keys.run};
    const int kv_heads = s.k.heads.heads;
    if (&keys == &args_.keys && kv_heads > 0) p_.group_size = std::max(p_.q.heads / kv_heads, 1);
    if (s.k.width() != p_.q.width || kv_heads * p_.group_size != p_.q.heads) {
      check_.fail(names.k,
                  "heads of " + std::to_string(p_.q.width) + " columns, as many in each cache, " +
                      "that divide q's " + std::to_string(p_.q.heads),
                  "shape " + describe(shape_of(keys.k)));
    }
    const auto beside_k = [&](const char* name, const Tensor& t, int width) {
      const Heads heads = attention::check_heads(check_, name, t, 4, /*cache=*/true);
      check_.shape(name, t, shape_of(keys.k).first(3), {width});
      return heads;
    };
    s.v = keys.v ? Cache{beside_k(names.v, *keys.v, p_.out.width)} : s.k;
    if (!keys.v) check_.range("out", p_.out.width, 1, s.k.width(), " columns, as k has the values");
    if (keys.k_rotary.has_value() != args_.q_rotary.has_value()) {
      check_.fail(names.k_rotary, "a tensor exactly if there is q_rotary",
                  keys.k_rotary ? "one" : "none");
    }
    if (keys.k_rotary) s.k_rotary = beside_k(names.k_rotary, *keys.k_rotary, p_.q_rotary.width);

    // All key heads may share a list.
    const auto heads_of = [&](const std::optional<Tensor>& t) {
      return t && t->shape[rank() - 2] == 1 ? 1 : kv_heads;
    };
    const int first = 4 - rank();
    check_.rank(names.indices, keys.indices, rank());
    const std::int64_t width = keys.indices.shape[rank() - 1];
    s.indices = check_integers(check_, names.indices, keys.indices, tokens(),
                               {heads_of(keys.indices), width}, first);
    s.width = width;
    check_.range(names.run, keys.run, 1, kMostIndices / std::max(s.width, 1));
    s.lengths = check_integers(check_, names.lengths, keys.lengths, tokens(),
                               {heads_of(keys.lengths)}, first);
    s.starts = check_integers(check_, names.starts, keys.starts, tokens(), {}, first);
    s.ends = check_integers(check_, names.ends, keys.ends, tokens(), {}, first);
    return s;
  }

  void check_results() {
    p_.ending = attention::check_ending(check_, args_.out, args_.lse, args_.sinks, args_.lse_form);
    if (args_.max_logits) {
      p_.max_logits = attention::check_lse(check_, "max_logits", *args_.max_logits, args_.out);
      check_.writable("max_logits", *args_.max_logits);
    }
    if (args_.gate) {
      p_.gate = attention::check_heads(check_, "gate", args_.gate->values, rank());
      check_.shape("gate", args_.gate->values, shape_of(args_.out), {});
      p_.sigmoid = args_.gate->sigmoid;
    }
    check_.finite("out_scale", args_.out_scale);
    p_.out_scale = args_.out_scale;
    p_.accumulate = args_.accumulate;
  }

  const Args& args_;
  Checker check_;
  Params p_;
};

}  // namespace

Params validate(const Args& args) { return Validator(args).run(); }

}  // namespace dropforge::sparse
