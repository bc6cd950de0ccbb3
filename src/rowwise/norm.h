// RMSNorm, with the addition before it and the modulation after it. A job is a row, which stays in
// the team's registers between the sum of its squares and its results. Only what does not fit
// there is read twice.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "rowwise/teams.h"

namespace dropforge::rowwise {

template <DType kType, int N, int kInputs, bool kAlike>
struct NormJob;

struct NormParams {
  /// The pieces of each input that a thread holds.
  static constexpr int held(int columns, int inputs) { return columns == 1 ? 8 : 4 / inputs; }

  Teams teams;
  int width = 0;
  /// An SM holds few long rows, and loads nothing for one while it sums and stores it. So a job
  /// asks the L2 for the row that is `lead` later, unless that one starts as early as itself. The
  /// first `lead` ask for their own, while the previous kernel ends.
  int lead = 0;
  int first_leader = std::numeric_limits<int>::max();
  bool wide = false;
  bool alike = false;  ///< The weight, the scale and the shift have x's dtype, or are absent.
  bool round_sum = false;
  bool round_normalized = false;
  float inverse_width = 0.0F;
  float eps = 0.0F;
  float weight_offset = 0.0F;
  Rows x, out, weight, residual, sum, scale, shift;

  template <class Use>
  void choose(Use use) const {
    with_type(x.dtype, [&](auto type) {
      const auto in_pieces = [&]<int kInputs>() {
        alike ? use(NormJob<type(), kWide<type()>, kInputs, true>{})
              : use(NormJob<type(), kWide<type()>, kInputs, false>{});
      };
      if (!wide) return use(NormJob<type(), 1, 2, false>{});
      residual ? in_pieces.template operator()<2>() : in_pieces.template operator()<1>();
    });
  }
};

/// With two inputs it has room for a residual. With operands that are alike it holds the weight
/// too, whose load then costs no time of its own.
template <DType kType, int N, int kInputs, bool kAlike>
struct NormJob {
  template <class Team>
  DROPFORGE_HOST_DEVICE static void run(const NormParams& p, int row, const Team& team) {
    const auto x = Row<kType>::of(p.x, row), residual = Row<kType>::of(p.residual, row);
    const Row<kType> like_weight{static_cast<typename Stored::Element*>(p.weight.data), 1};
    const auto load = [&](int column) {
      Inputs inputs{x.template piece<N>(column)};
      if (adds(p)) inputs[kInputs - 1] = residual.template piece<N>(column);
      if (kAlike && p.weight) inputs.back() = like_weight.template piece<N>(column);
      return inputs;
    };
    if (N > 1 && team.rank == 0) {
      if (row < p.lead) hint_row(p, row, team);
      if (row >= p.first_leader && row < p.teams.jobs - p.lead) hint_row(p, row + p.lead, team);
    }
    team.await();
    const Batch<N, NormParams::held(N, kInputs), Inputs> held(team, 0, p.width, load);
    const auto pass = [&](auto use) {
      held.each(use);
      sweep<N, 1>(team, held.columns(), p.width, load, use);
    };

    typename Team::Sum squares = 0;
    pass([&](int /*column*/, const Inputs& inputs) {
      const Floats<N> s = sum_of(p, inputs);
      DROPFORGE_UNROLL
      for (int j = 0; j < N; ++j) squares += s[j] * s[j];
    });
    const float factor = inverse_root(team.total(squares) * p.inverse_width + p.eps);

    // Nothing is written before here, so an output may be an input that is read twice.
    const auto out = Row<kType>::of(p.out, row), sum = Row<kType>::of(p.sum, row);
    const Operand scale = operand(p.scale, row), shift = operand(p.shift, row);
    pass([&](int column, const Inputs& inputs) {
      const auto scales = fetch(p.scale, scale, column), shifts = fetch(p.shift, shift, column);
      Floats<N> y = sum_of(p, inputs);
      if (adds(p) && p.sum) sum.template piece<N>(column) = Stored::rounded(y);
      DROPFORGE_UNROLL
      for (float& v : y) v *= factor;
      if (p.round_normalized) y = Stored::rounded(y).widened();

      const auto with = [&](const Floats<N>& w, auto combine) {
        DROPFORGE_UNROLL
        for (int j = 0; j < N; ++j) y[j] = combine(y[j], w[j]);
      };
      if (p.weight) {
        with(kAlike ? inputs.back().widened() : AnyRow(p.weight, 0).load<N>(column),
             [&](float v, float w) { return v * (p.weight_offset + w); });
      }
      if (p.scale) with(scales(), [](float v, float w) { return std::fma(v, w, v); });
      if (p.shift) with(shifts(), [](float v, float w) { return v + w; });
      out.template piece<N>(column) = Stored::rounded(y);
    });
  }

 private:
  using Stored = Piece<kType, N>;
  using Inputs = std::array<Stored, kInputs + (kAlike ? 1 : 0)>;
  using Operand = std::conditional_t<kAlike, Row<kType>, AnyRow>;

  template <class Team>
  DROPFORGE_HOST_DEVICE static void hint_row(const NormParams& p, int row, const Team& team) {
    const int bytes = p.width * dtype_size(kType);
    team.hint(Row<kType>::of(p.x, row).first, bytes);
    if (adds(p)) team.hint(Row<kType>::of(p.residual, row).first, bytes);
  }

  DROPFORGE_HOST_DEVICE static Operand operand(const Rows& rows, int row) {
    if constexpr (kAlike) {
      return Operand::of(rows, row);
    } else {
      return {rows, row};
    }
  }

  /// Returns a function that gives the piece's values. If the dtype is known, its load starts now.
  DROPFORGE_HOST_DEVICE static auto fetch(const Rows& rows, const Operand& from, int column) {
    if constexpr (kAlike) {
      Stored piece{};
      if (rows) piece = from.template piece<N>(column);
      return [piece] { return piece.widened(); };
    } else {
      return [&from, column] { return from.template load<N>(column); };
    }
  }

  DROPFORGE_HOST_DEVICE static float inverse_root(float x) {
#ifdef __CUDA_ARCH__
    return rsqrtf(x);
#else
    return 1.0F / std::sqrt(x);
#endif
  }

  static constexpr bool adds(const NormParams& p) { return kInputs == 2 && p.residual; }

  DROPFORGE_HOST_DEVICE static Floats<N> sum_of(const NormParams& p, const Inputs& inputs) {
    Floats<N> s = inputs[0].widened();
    if (!adds(p)) return s;
    const Floats<N> residual = inputs[kInputs - 1].widened();
    DROPFORGE_UNROLL
    for (int j = 0; j < N; ++j) s[j] += residual[j];
    return p.round_sum ? Stored::rounded(s).widened() : s;
  }
};

}  // namespace dropforge::rowwise
