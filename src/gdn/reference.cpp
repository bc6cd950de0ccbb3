#include "gdn/reference.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "core/dtype.h"

// The loops below are the same on every processor; a second copy lets newer ones run them wider.
#if defined(__x86_64__) && !defined(__clang__)
#define DROPFORGE_WIDE __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define DROPFORGE_WIDE
#endif

namespace dropforge::gdn {
namespace {

double gate_at(const Gate& gate, std::int64_t token, int head, int key = 0) {
  const std::int64_t first = token * gate.token_stride + head * gate.head_stride;
  return load_float(gate.data, gate.dtype, gate.per_key ? first + key : first);
}

double decay_at(const Params& p, int token, int head, int key) {
  if (p.g.data == nullptr) return 1.0;
  const double g = gate_at(p.g, token, head, key);
  if (p.decay_form == DecayForm::kLinear) return g;
  if (p.decay_form == DecayForm::kLog) return std::exp(g);
  const double x = g + (p.dt_bias.data == nullptr ? 0.0 : gate_at(p.dt_bias, 0, head, key));
  const double rate = std::exp(gate_at(p.a_log, 0, head));
  if (p.decay_form == DecayForm::kBounded)
    return std::exp(p.lower_bound / (1 + std::exp(-rate * x)));
  return std::exp(-rate * (x > 20.0 ? x : std::log1p(std::exp(x))));
}

double beta_at(const Params& p, int token, int head) {
  if (p.beta.data == nullptr) return 1.0;
  const double beta = gate_at(p.beta, token, head);
  if (p.beta_form == BetaForm::kLinear) return beta;
  return (p.beta_form == BetaForm::kTwiceSigmoid ? 2.0 : 1.0) / (1.0 + std::exp(-beta));
}

void read_row(const Rows& rows, DType dtype, int token, int head, std::span<double> row) {
  const std::int64_t first = token * rows.token_stride + head * rows.head_stride;
  for (int i = 0; i < std::ssize(row); ++i) row[i] = load_float(rows.data, dtype, first + i);
}

void normalise(std::span<double> row, double eps) {
  double squares = 0.0;
  for (const double x : row) squares += x * x;
  const double norm = std::sqrt(squares + eps);
  for (double& x : row) x /= norm;
}

/// One token. `state` is [K, V] here, so that the inner loops are free of sums and vectorise.
/// Fills in `token.u`.
DROPFORGE_WIDE void step(const Params& p, std::span<const double> q, std::span<const double> v,
                         double beta, ReferenceToken& token, double* __restrict state,
                         double* __restrict out) {
  const std::span<const double> decay = token.decay;
  const std::span<const double> k = token.k;
  const std::size_t size = v.size();
  double u[kMaxHeadSize] = {};
  for (std::size_t i = 0; i < k.size() && p.update_rule == UpdateRule::kDelta; ++i) {
    for (std::size_t j = 0; j < size; ++j) u[j] += decay[i] * state[i * size + j] * k[i];
  }
  for (std::size_t j = 0; j < size; ++j) u[j] = beta * (v[j] - u[j]);
  for (std::size_t i = 0; i < k.size(); ++i) {
    for (std::size_t j = 0; j < size; ++j) {
      state[i * size + j] = decay[i] * state[i * size + j] + u[j] * k[i];
      out[j] += state[i * size + j] * q[i];
    }
  }
  for (std::size_t j = 0; j < size; ++j) out[j] *= p.scale;
  token.u.assign(u, u + size);
}

double initial_state(const Pool& pool, std::int64_t slot, int head, int value, int key) {
  if (slot < 0) return 0.0;
  return load_float(pool.data, pool.dtype,
                    slot * pool.slot_stride + head * pool.head_stride + value * pool.value_stride +
                        key * pool.key_stride);
}

}  // namespace

ReferenceHead reference_head(const Params& p, int head, int begin, int end, std::int64_t slot) {
  std::vector<int> tokens(end - begin);
  std::iota(tokens.begin(), tokens.end(), begin);
  return reference_path(p, head, tokens, slot);
}

ReferenceHead reference_path(const Params& p, int head, std::span<const int> tokens,
                             std::int64_t slot) {
  const int keys = p.key_size;
  const int values = p.value_size;
  std::vector<double> state(keys * values);
  for (int j = 0; j < values; ++j) {
    for (int i = 0; i < keys; ++i)
      state[i * values + j] = initial_state(p.source, slot, head, j, i);
  }

  ReferenceHead result{std::vector<double>(tokens.size() * values),
                       std::vector<double>(state.size())};
  const int key_head = head / (p.value_heads / p.key_heads);
  std::vector<double> q(keys);
  std::vector<double> v(values);
  ReferenceToken token{std::vector<double>(keys), std::vector<double>(keys)};
  for (std::size_t done = 0; const int t : tokens) {
    read_row(p.q, p.dtype, t, key_head, q);
    read_row(p.k, p.dtype, t, key_head, token.k);
    read_row(p.v, p.dtype, t, head, v);
    if (p.l2_norm) {
      normalise(q, p.l2_norm_eps);
      normalise(token.k, p.l2_norm_eps);
    }
    for (int i = 0; i < keys; ++i) {
      token.decay[i] = i == 0 || p.g.per_key ? decay_at(p, t, head, i) : token.decay[0];
    }
    step(p, q, v, beta_at(p, t, head), token, state.data(), &result.out[done++ * values]);
    if (std::ssize(result.journal) < p.journal.capacity) result.journal.push_back(token);
  }

  for (int j = 0; j < values; ++j) {
    for (int i = 0; i < keys; ++i) result.state[j * keys + i] = state[i * values + j];
  }
  return result;
}

std::vector<double> reference_replay(const Params& p, std::int64_t row, int head,
                                     std::span<const int> entries, std::int64_t slot) {
  const JournalView& journal = p.journal;
  std::vector<double> state;
  for (int j = 0; j < p.value_size; ++j) {
    for (int i = 0; i < p.key_size; ++i) {
      double s = initial_state(p.source, slot, head, j, i);
      for (const int t : entries) {
        const double decay = journal.decay.at(row, t, head)[p.g.per_key ? i : 0];
        const double u = journal.u.at(row, t, head)[j];
        const double k = journal.k.at(row, t, head / journal.group)[i];
        s = (journal.log_decay ? std::exp(decay) : decay) * s + u * k;
      }
      state.push_back(s);
    }
  }
  return state;
}

}  // namespace dropforge::gdn
