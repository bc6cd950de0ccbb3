// RMSNorm, with the addition before it and the modulation after it. A job is a row, which stays in
// the team's registers between the sum of its squares and its results. Only what does not fit
// there is read twice.
#pragma once

#include <cmath>

#include "rowwise/teams.h"

namespace dropforge::rowwise {

template <DType kType, int N, int kInputs>
struct NormJob;

struct NormParams {
  /// The pieces of each input that a thread holds.
  static constexpr int held(int columns, int inputs) { return columns == 1 ? 8 : 4 / inputs; }

  Teams teams;
  int width = 0;
  bool wide = false;
  bool round_sum = false;
  bool round_normalized = false;
  float inverse_width = 0.0F;
  float eps = 0.0F;
  float weight_offset = 0.0F;
  Rows x, out, weight, residual, sum, scale, shift;

  template <class Use>
  void choose(Use use) const {
    with_type(x.dtype, [&](auto type) {
      constexpr int kColumns = kWide<type()>;
      if (!wide) return use(NormJob<type(), 1, 2>{});
      residual ? use(NormJob<type(), kColumns, 2>{}) : use(NormJob<type(), kColumns, 1>{});
    });
  }
};

/// With two inputs it has room for a residual.
template <DType kType, int N, int kInputs>
struct NormJob {
  template <class Team>
  DROPFORGE_HOST_DEVICE static void run(const NormParams& p, int row, const Team& team) {
    const auto x = Row<kType>::of(p.x, row), residual = Row<kType>::of(p.residual, row);
    const auto load = [&](int column) {
      Inputs inputs{x.template piece<N>(column)};
      if (adds(p)) inputs.back() = residual.template piece<N>(column);
      return inputs;
    };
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
    const AnyRow weight(p.weight, 0), scale(p.scale, row), shift(p.shift, row);
    pass([&](int column, const Inputs& inputs) {
      Floats<N> y = sum_of(p, inputs);
      if (adds(p) && p.sum) sum.template piece<N>(column) = Stored::rounded(y);
      DROPFORGE_UNROLL
      for (float& v : y) v *= factor;
      if (p.round_normalized) y = Stored::rounded(y).widened();

      const auto with = [&](const AnyRow& operand, auto combine) {
        const Floats<N> w = operand.load<N>(column);
        DROPFORGE_UNROLL
        for (int j = 0; j < N; ++j) y[j] = combine(y[j], w[j]);
      };
      if (p.weight) with(weight, [&](float v, float w) { return v * (p.weight_offset + w); });
      if (p.scale) with(scale, [](float v, float w) { return v * (1.0F + w); });
      if (p.shift) with(shift, [](float v, float w) { return v + w; });
      out.template piece<N>(column) = Stored::rounded(y);
    });
  }

 private:
  using Stored = Piece<kType, N>;
  using Inputs = std::array<Stored, kInputs>;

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
    const Floats<N> residual = inputs.back().widened();
    DROPFORGE_UNROLL
    for (int j = 0; j < N; ++j) s[j] += residual[j];
    return p.round_sum ? Stored::rounded(s).widened() : s;
  }
};

}  // namespace dropforge::rowwise
