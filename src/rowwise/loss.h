// Cross entropy. A job is a row of logits, which is read once: each thread keeps the highest that
// it has seen and its sum of exponentials below that. One more job then reduces the rows.
//
// The label's own exponential joins last. In a confident row it is 1, and a float that held it
// would round away the other classes, which are the whole loss.
#pragma once

#include <cmath>
#include <limits>

#include "core/approximate.h"
#include "core/numbers.h"
#include "rowwise/teams.h"

namespace dropforge::rowwise {

/// What a row leaves for the reduction.
struct alignas(16) RowLoss {
  enum Outcome : std::int32_t { kIgnored, kMissed, kHit };

  float loss = 0.0F;  ///< without the z-loss
  float z_loss = 0.0F;
  float weight = 0.0F;
  Outcome outcome = kIgnored;
};

struct LossOutputs {
  Rows loss, z_loss, accuracy;

  DROPFORGE_HOST_DEVICE void store(int row, float without_z, float z, float hits) const {
    AnyRow(loss, row).store(without_z + z);
    if (z_loss) AnyRow(z_loss, row).store(z);
    if (accuracy) AnyRow(accuracy, row).store(hits);
  }
};

template <DType kType, bool kPlain>
struct LossJob;

struct LossParams {
  static constexpr int kBatch = 4;  ///< pieces that a thread has in flight
  /// Several blocks then share an SM, and one streams while another starts or ends.
  static constexpr int kMostThreads = 256;

  Teams teams;
  int first_row = 0;  ///< of all tensors but the logits, which may be a chunk
  int classes = 0;
  std::int64_t ignore_index = 0;
  float smoothing = 0.0F;
  float z_scale = 0.0F;
  float logit_scale = 1.0F;
  float softcap = 0.0F;
  RowLoss* rows = nullptr;  ///< null if they go straight to the outputs
  Rows logits, labels, class_weights, predictions;
  LossOutputs outputs;

  template <class Use>
  void choose(Use use) const {
    const bool plain =
        smoothing == 0 && logit_scale == 1 && softcap == 0 && !predictions && !outputs.accuracy;
    with_type(logits.dtype, [&](auto type) {
      plain ? use(LossJob<type(), true>{}) : use(LossJob<type(), false>{});
    });
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t label(int row) const {
    const std::int64_t at = labels.start(row);
    return labels.dtype == DType::kInt64 ? static_cast<const std::int64_t*>(labels.data)[at]
                                         : static_cast<const std::int32_t*>(labels.data)[at];
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float weight(int column) const {
    return class_weights ? AnyRow(class_weights, 0).load<1>(column)[0] : 1.0F;
  }

  template <int N>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Floats<N> scaled_and_capped(Floats<N> z) const {
    DROPFORGE_UNROLL
    for (float& v : z) v *= logit_scale;
    if (softcap == 0) return z;
    const float inverse = 1.0F / softcap;
    // This tanh takes half the time, but its error of 1e-7 does not shrink near 0, where it
    // would tie logits that a prediction must tell apart.
    constexpr float kLargestQuickCap = 64;
    if (softcap <= kLargestQuickCap && !predictions && !outputs.accuracy) {
      DROPFORGE_UNROLL
      for (float& v : z) v = softcap * (2 * logistic(v, 2 * inverse) - 1);
      return z;
    }
    DROPFORGE_UNROLL
    for (float& v : z) v = softcap * std::tanh(v * inverse);
    return z;
  }

  DROPFORGE_HOST_DEVICE void finish(int row, RowLoss result, int prediction) const {
    if (predictions)
      static_cast<std::int64_t*>(predictions.data)[predictions.start(row)] = prediction;
    if (rows != nullptr) {
      rows[row] = result;
    } else {
      outputs.store(row, result.loss, result.z_loss, result.outcome == RowLoss::kHit ? 1.0F : 0.0F);
    }
  }
};

/// Some of a row's logits. Differences are taken before anything else, so a large offset that they
/// all share costs no accuracy.
template <class Sum>
struct Tally {
  /// Finite, so that a logit of minus infinity adds 0 and not NaN.
  float peak = std::numeric_limits<float>::lowest();
  int peak_at = 0;
  Sum powers = 0;   ///< of e^(z - peak)
  Sum weights = 0;  ///< of w
  Sum gaps = 0;     ///< of w (pivot - z), for a pivot that the row's tallies share

  [[nodiscard]] DROPFORGE_HOST_DEVICE Sum powers_below(float higher) const {
    return powers * fast_exp2((peak - higher) * kLog2E);
  }

  template <int N>
  DROPFORGE_HOST_DEVICE void add_powers(const Floats<N>& z) {
    float higher = peak;
    DROPFORGE_UNROLL
    for (const float v : z) higher = std::fmax(higher, v);
    Sum added = fast_exp2((z[0] - higher) * kLog2E);
    DROPFORGE_UNROLL
    for (int j = 1; j < N; ++j) added += fast_exp2((z[j] - higher) * kLog2E);
    powers = powers_below(higher) + added;
    peak = higher;
  }

  /// Comes before add_powers.
  template <int N>
  DROPFORGE_HOST_DEVICE void find_peak(int column, const Floats<N>& z) {
    float best = peak;
    DROPFORGE_UNROLL
    for (int j = 0; j < N; ++j) {
      if (z[j] > best) best = z[j], peak_at = column + j;
    }
  }

  template <int N>
  DROPFORGE_HOST_DEVICE void add_gaps(const LossParams& p, int column, const Floats<N>& z,
                                      float pivot) {
    DROPFORGE_UNROLL
    for (int j = 0; j < N; ++j) {
      const float weight = p.weight(column + j);
      weights += weight;
      gaps += weight * (pivot - z[j]);
    }
  }

  DROPFORGE_HOST_DEVICE Tally operator+(const Tally& other) const {
    const bool leads = peak > other.peak || (peak == other.peak && peak_at < other.peak_at);
    const float higher = leads ? peak : other.peak;
    return {higher, leads ? peak_at : other.peak_at,
            powers_below(higher) + other.powers_below(higher), weights + other.weights,
            gaps + other.gaps};
  }
};

/// A plain call needs only the sum of exponentials.
template <DType kType, bool kPlain>
struct LossJob {
  template <class Team>
  DROPFORGE_HOST_DEVICE static void run(const LossParams& p, int job, const Team& team) {
    const int row = p.first_row + job;
    team.await();
    const std::int64_t label = p.label(row);
    if (label == p.ignore_index || label < 0 || label >= p.classes) {
      const RowLoss stray{kNan, kNan, 1.0F, RowLoss::kMissed};
      if (team.rank == 0) p.finish(row, label == p.ignore_index ? RowLoss{} : stray, -1);
      return;
    }
    const auto logits = Row<kType>::of(p.logits, job);
    const float chosen = values(p, logits.template piece<1>(label))[0];
    const Target target{static_cast<int>(label), std::isfinite(chosen) ? chosen : 0.0F};

    // A vocabulary of odd size misaligns most rows, so each row has whole pieces between two edges.
    constexpr int kColumns = kWide<kType>;
    const int past =
        reinterpret_cast<std::uintptr_t>(logits.first) % kPieceBytes / dtype_size(kType);
    const int head = logits.stride == 1 ? (kColumns - past) % kColumns : p.classes;
    const int begin = std::min(head, p.classes);
    const int end = p.classes - (p.classes - begin) % kColumns;
    Tally<typename Team::Sum> others;  // Only its weights and gaps count the label.
    constexpr int kBatch = kPlain ? LossParams::kBatch : 1;
    add<1, kBatch>(p, team, logits, 0, begin, target, others);
    add<kColumns, kBatch>(p, team, logits, begin, end, target, others);
    add<1, 1>(p, team, logits, end, p.classes, target, others);
    others = team.total(others);
    if (team.rank != 0) return;

    const auto tally = decltype(others){.peak = chosen, .peak_at = target.column} + others;
    const float above_peak = std::log1p(tally.powers + std::expm1(chosen - tally.peak));
    const float lse = tally.peak + above_peak;
    RowLoss result{.weight = p.weight(label),
                   .outcome = tally.peak_at == label ? RowLoss::kHit : RowLoss::kMissed};
    result.loss = result.weight * (tally.peak - chosen + above_peak);
    if (p.smoothing != 0) {
      const float spread = tally.gaps + tally.weights * (tally.peak - target.pivot + above_peak);
      result.loss = (1 - p.smoothing) * result.loss + p.smoothing / p.classes * spread;
    }
    if (p.z_scale != 0) result.z_loss = p.z_scale * lse * lse;
    p.finish(row, result, tally.peak_at);
  }

 private:
  struct Target {
    int column;
    float pivot;  ///< its logit, if that is finite
  };

  template <int N>
  DROPFORGE_HOST_DEVICE static Floats<N> values(const LossParams& p, Piece<kType, N> piece) {
    return kPlain ? piece.widened() : p.scaled_and_capped<N>(piece.widened());
  }

  template <int N, int kCount, class Team>
  DROPFORGE_HOST_DEVICE static void add(const LossParams& p, const Team& team, Row<kType> logits,
                                        int begin, int end, Target target,
                                        Tally<typename Team::Sum>& tally) {
    const auto load = [&](int column) { return logits.template piece<N>(column); };
    sweep<N, kCount>(team, begin, end, load, [&](int column, Piece<kType, N> piece) {
      Floats<N> z = values(p, piece);
      if (!kPlain && p.smoothing != 0) tally.template add_gaps<N>(p, column, z, target.pivot);
      if (const unsigned own = target.column - column; own < N) {
        DROPFORGE_UNROLL
        for (unsigned j = 0; j < N; ++j) {
          if (j == own) z[j] = -std::numeric_limits<float>::infinity();
        }
      }
      if (!kPlain) tally.template find_peak<N>(column, z);
      tally.template add_powers<N>(z);
    });
  }
};

/// The reduction, and its only job.
struct TotalParams {
  static constexpr int kBatch = 4;

  Teams teams;
  const RowLoss* rows = nullptr;
  int count = 0;
  bool mean = false;
  LossOutputs outputs;

  struct Totals {
    double loss = 0, z_loss = 0, weight = 0;
    int rows = 0, hits = 0;

    DROPFORGE_HOST_DEVICE Totals operator+(const Totals& other) const {
      return {loss + other.loss, z_loss + other.z_loss, weight + other.weight, rows + other.rows,
              hits + other.hits};
    }
  };

  struct Job {
    template <class Team>
    DROPFORGE_HOST_DEVICE static void run(const TotalParams& p, int /*job*/, const Team& team) {
      team.await();
      Totals all;
      const auto load = [&](int row) { return p.rows[row]; };
      sweep<1, kBatch>(team, 0, p.count, load, [&](int /*row*/, const RowLoss& row) {
        all = all + Totals{row.loss, row.z_loss, row.weight, row.outcome != RowLoss::kIgnored,
                           row.outcome == RowLoss::kHit};
      });
      all = team.total(all);
      if (team.rank != 0) return;
      const auto share = [](float part, float whole) { return whole == 0 ? 0 : part / whole; };
      p.outputs.store(0, share(all.loss, p.mean ? all.weight : 1),
                      share(all.z_loss, p.mean ? all.rows : 1), share(all.hits, all.rows));
    }
  };

  template <class Use>
  void choose(Use use) const {
    use(Job{});
  }
};

}  // namespace dropforge::rowwise
