// Judges what a problem's call wrote.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>

#include "gdn/problem.h"

namespace dropforge::test {
namespace {

constexpr double kFloat32Bound = 1e-5;
constexpr double kRoundedBound = 3e-3;
constexpr double kTensorCoreBound = 8e-3;

// A long output is judged piece by piece, so that its good rows cannot hide a few bad ones.
constexpr int kPieceTokens = 256;
// Fewer values than this say little, so all such groups of a call are judged as one.
constexpr int kLeastValues = 128;
// Beyond this many tokens of a head for each thread, the reference runs a sample of the heads.
constexpr std::int64_t kReferenceTokens = 1 << 14;

double arithmetic_bound(DType result) { return result == kF32 ? kFloat32Bound : kRoundedBound; }

struct Distance {
  double error_squares = 0;
  double squares = 0;
  std::int64_t values = 0;

  void add(double got, double expected) {
    error_squares += (got - expected) * (got - expected);
    squares += expected * expected;
    ++values;
  }
  void add(const Distance& other) {
    error_squares += other.error_squares;
    squares += other.squares;
    values += other.values;
  }
  [[nodiscard]] double relative() const {
    return error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
  }
};

struct Group {
  Distance distance;
  bool is_state = false;
  int begin = 0;  ///< tokens, from the sequence's first
  int end = 0;
  std::int64_t saved_in = -1;  ///< the slot, if the state is not a final one
};

struct HeadCheck {
  LiveSequence sequence;
  int head;
  std::vector<Group> groups;
};

/// Every head, or else evenly spaced ones that differ from sequence to sequence, and the last.
std::vector<HeadCheck> sample_heads(const std::vector<LiveSequence>& live, int heads, int spoiled) {
  std::int64_t work = 0;
  for (const LiveSequence& s : live) work += std::int64_t{s.end - s.begin + 8} * heads;
  // An odd step reaches every place within a key head's group, and every rate of decay.
  const std::int64_t step = (work / (kReferenceTokens * omp_get_max_threads())) | 1;
  std::vector<HeadCheck> checks;
  for (const LiveSequence& s : live) {
    for (int head = 0; head < heads && s.number != spoiled; ++head) {
      if ((head + s.number) % step == 0 || head == heads - 1) checks.push_back({s, head});
    }
  }
  return checks;
}

Distance state_distance(const Array& pool, std::int64_t slot, int head,
                        const std::vector<double>& expected) {
  Distance distance;
  const std::int64_t keys = pool.shape[3];
  for (int i = 0; i < pool.shape[2]; ++i) {
    for (int j = 0; j < keys; ++j)
      distance.add(pool.result({slot, head, i, j}), expected[i * keys + j]);
  }
  return distance;
}

void measure(HeadCheck& check, const gdn::ReferenceHead& expected, const Array& out,
             const Array& pool) {
  const LiveSequence& s = check.sequence;
  const int length = s.end - s.begin;
  const std::int64_t values = out.shape[2];
  for (int begin = 0; begin < length;) {
    const int end = length - begin < 2 * kPieceTokens ? length : begin + kPieceTokens;
    Group& group = check.groups.emplace_back(Group{.begin = begin, .end = end});
    for (; begin < end; ++begin) {
      for (int i = 0; i < values; ++i) {
        group.distance.add(out.result({s.begin + begin, check.head, i}),
                           expected.out[begin * values + i]);
      }
    }
  }
  if (s.target < 0) return;
  check.groups.push_back(
      {state_distance(pool, s.target, check.head, expected.state), true, 0, length});
}

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.precision(3);
  (stream << ... << parts);
  return stream.str();
}

}  // namespace

Errors Problem::bounds() const {
  if (is_chunked()) return {kTensorCoreBound, kTensorCoreBound};
  return {arithmetic_bound(spec.dtype), arithmetic_bound(written_pool().dtype)};
}

std::string Problem::first_inaccuracy(const std::vector<LiveSequence>& live, Errors bound) {
  std::vector<HeadCheck> checks = sample_heads(live, spec.heads.value, spoiled);
#pragma omp parallel for schedule(dynamic)
  for (HeadCheck& check : checks) {
    measure(check, reference(check.sequence, check.head), out, written_pool());
    for (const auto& [path, slot] : saved_states(check.sequence)) {
      const auto expected =
          gdn::reference_path(host_params(), check.head, path, check.sequence.source);
      check.groups.push_back({state_distance(saved_pool(), slot, check.head, expected.state), true,
                              0, static_cast<int>(path.size()), slot});
    }
  }

  worst_ = {};
  std::string first;
  int failed[2] = {};  // outputs, states
  const auto fails = [&](const Distance& distance, bool is_state, double limit) {
    double& worst = is_state ? worst_.state : worst_.out;
    worst = std::max(worst, distance.relative());
    if (distance.relative() <= limit) return false;
    ++failed[is_state ? 1 : 0];
    return first.empty();
  };

  Distance small[2];
  for (const auto& [s, head, groups] : checks) {
    for (const auto& [distance, is_state, begin, end, saved_in] : groups) {
      // A state from before any token is only copied.
      double limit = arithmetic_bound((saved_in < 0 ? written_pool() : saved_pool()).dtype);
      if (end > 0 && (saved_in < 0 || is_chunked())) limit = is_state ? bound.state : bound.out;
      if (distance.values < kLeastValues && saved_in >= 0) limit *= 2;
      if (distance.values < kLeastValues && saved_in < 0) {
        small[is_state ? 1 : 0].add(distance);
      } else if (fails(distance, is_state, limit)) {
        first = text(
            "sequence ", s.number, " (", s.end - s.begin, " tokens) head ", head,
            is_state ? text(" state after ", end, saved_in < 0 ? "" : text(" in slot ", saved_in))
                     : text(" out[", begin, ":", end, "]"),
            ": error ", distance.relative(), " > ", limit);
      }
    }
  }
  for (const bool is_state : {false, true}) {
    const Distance& distance = small[is_state ? 1 : 0];
    // The bounds are for averages. Rounding one value to bf16 can cost 3.9e-3.
    const double limit =
        (is_state ? bound.state : bound.out) * (distance.values < kLeastValues ? 2 : 1);
    if (fails(distance, is_state, limit)) {
      first = text("small heads' ", is_state ? "state" : "out", ": error ", distance.relative(),
                   " > ", limit);
    }
  }
  if (first.empty()) return {};
  return text(first, "; ", failed[0], " outs and ", failed[1], " states fail in ", checks.size(),
              " heads");
}

std::string Problem::accept_results(const std::vector<LiveSequence>& live) const {
  std::vector<int> owner(tokens, -1);
  for (const LiveSequence& s : live) {
    std::fill(owner.begin() + s.begin, owner.begin() + s.end, s.number);
  }
  const auto is_zero = [&](int token) {
    for (int head = 0; head < out.shape[1]; ++head) {
      for (int i = 0; i < out.shape[2]; ++i) {
        if (out.result({token, head, i}) != 0) return false;
      }
    }
    return true;
  };

  int bad_token = tokens;
  int bad_sequence = sequences;
#pragma omp parallel reduction(min : bad_token, bad_sequence)
  {
#pragma omp for nowait
    for (int token = 0; token < tokens; ++token) {
      const bool finite = out.accept(token);
      const bool good = owner[token] < 0 ? is_zero(token) : finite || owner[token] == spoiled;
      if (!good) bad_token = std::min(bad_token, token);
    }
#pragma omp for nowait
    for (const LiveSequence& s : live) {
      bool finite = s.target < 0 || written_pool().accept(s.target);
      for (const SavedState& saved : saved_states(s)) finite &= saved_pool().accept(saved.slot);
      if (!finite && s.number != spoiled) bad_sequence = std::min(bad_sequence, s.number);
    }
  }
  if (bad_token < tokens) {
    if (owner[bad_token] < 0) return text("out row ", bad_token, " is padding but not zero");
    return text("sequence ", owner[bad_token], " out row ", bad_token, " is not finite");
  }
  return bad_sequence < sequences ? text("sequence ", bad_sequence, " state is not finite") : "";
}

std::string Problem::accept_journal(const std::vector<LiveSequence>& live) const {
  const Heads& h = spec.heads;
  const int group = spec.journal->repeats_keys ? 1 : h.value / h.key;
  for (LiveSequence s : live) {
    const auto [count, row] = journal_place(s.number);
    s.end = std::min(s.end, s.begin + count);

    Distance distances[3];
    const auto take = [](Distance& distance, const Array& a, Array::Index at, double expected) {
      distance.add(a.result(at), expected);
      a.set(at, a.result(at));
    };
    for (int head = 0; head < h.value; ++head) {
      int step = 0;
      for (const gdn::ReferenceToken& token : reference(s, head).journal) {
        for (int i = 0; i < (journal_decay.rank == 4 ? h.key_size : 1); ++i) {
          const Array::Index at{row, step, head, i};
          const double got = journal_decay.result(at);
          distances[0].add(spec.journal->log_decay ? std::exp(got) : got, token.decay[i]);
          journal_decay.set(at, journal_decay.result(at));
        }
        for (int i = 0; i < h.key_size; ++i) {
          take(distances[1], journal_k, {row, step, head / group, i}, token.k[i]);
        }
        for (int i = 0; i < h.value_size; ++i) {
          take(distances[2], journal_u, {row, step, head, i}, token.u[i]);
        }
        ++step;
      }
    }
    for (int i = 0; i < 3; ++i) {
      if (distances[i].relative() <= kFloat32Bound) continue;
      return text("sequence ", s.number, " journal.", std::array{"decay", "k", "u"}[i], ": error ",
                  distances[i].relative());
    }
  }
  return {};
}

std::string Problem::first_stray_write() const {
  for (const auto& [name, memory] : memories()) {
    if (memory == workspace_.get()) std::memcpy(memory->host(), memory->result(), memory->bytes());
    if (const auto at = memory->first_change()) {
      return text(name, ": byte ", *at, " of ", memory->bytes(), " was changed");
    }
  }
  return {};
}

testing::AssertionResult Problem::report(const std::string& fault) const {
  if (fault.empty()) return testing::AssertionSuccess();
  const auto pool = [](const Array& a) {
    return a ? text(dtype_name(a.dtype), a.strides[3] == 1 ? " VK" : " KV") : "none";
  };
  const Heads& h = spec.heads;
  return testing::AssertionFailure() << text(
             fault, " [", spec.op(), " N=", sequences, " T=", tokens, " ", h.key, "/", h.value, " ",
             h.key_size, "x", h.value_size, " ", dtype_name(spec.dtype), spec.l2_norm ? " l2" : "",
             " rows#", static_cast<int>(spec.rows), ", pool ", pool(state),
             final_state ? " to " + pool(final_state) : "", ", seed ", spec.seed, "]");
}

testing::AssertionResult Problem::verify(Errors bound) {
  for (const auto& [name, memory] : memories()) memory->download();
  const std::vector<LiveSequence> live = live_sequences();
  std::string fault = first_inaccuracy(live, bound);
  if (fault.empty() && spec.journal) fault = accept_journal(live);  // It needs the old state.
  if (fault.empty()) fault = accept_results(live);
  if (fault.empty()) fault = first_stray_write();
  return report(fault);
}

testing::AssertionResult Problem::commits(const Integers& accepted) {
  const Array counts = vector_of(accepted, spec.index_dtype);
  counts.memory->upload();
  gdn::commit(commit_args(counts));
  for (const auto& [name, memory] : memories()) memory->download();

  for (const LiveSequence& s : live_sequences()) {
    const std::int64_t count = accepted[s.number];
    const std::int64_t read = state_indices ? state_indices.integers()[s.number] : s.number;
    const std::int64_t slot = final_state ? s.target : read;
    if (count < 0 || count > journal_place(s.number).first || slot < 0) continue;
    // Entries past the sequence's length were never written, and may give anything.
    for (int head = 0; head < spec.heads.value && count <= s.end - s.begin; ++head) {
      const std::vector<int> path = path_to(s, static_cast<int>(count) - 1);
      const auto expected = gdn::reference_path(host_params(), head, path, s.source);
      const Distance distance = state_distance(written_pool(), slot, head, expected.state);
      const double limit =
          arithmetic_bound(written_pool().dtype) * (distance.values < kLeastValues ? 2 : 1);
      if (distance.relative() <= limit) continue;
      return report(text("commit of ", count, " in sequence ", s.number, " head ", head, ": error ",
                         distance.relative()));
    }
    static_cast<void>(written_pool().accept(slot));
  }
  return report(first_stray_write());
}

testing::AssertionResult Problem::unchanged() {
  for (const auto& [name, memory] : memories()) memory->download();
  return report(first_stray_write());
}

}  // namespace dropforge::test
