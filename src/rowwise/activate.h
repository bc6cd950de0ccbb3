// An activation and its gate. A job is a span of one row.
#pragma once

#include "core/activate.h"
#include "rowwise/teams.h"

namespace dropforge::rowwise {

template <DType kType, int N>
struct ActivateJob;

struct ActivateParams {
  static constexpr int kBatch = 2;  ///< pieces of each input that a thread has in flight
  static constexpr int kMostThreads = 128;

  Teams teams;
  Divisor spans;  ///< in a row
  int span_width = 0;
  std::int64_t width = 0;
  bool wide = false;
  Activation activation = Activation::kSilu;
  float x_scale = 1.0F;
  float out_scale = 1.0F;
  float limit = 0.0F;
  float up_offset = 0.0F;
  Rows x, up, out;

  template <class Use>
  void choose(Use use) const {
    with_type(x.dtype, [&](auto type) {
      wide ? use(ActivateJob<type(), kWide<type()>>{}) : use(ActivateJob<type(), 1>{});
    });
  }

  /// Comparisons, and not fminf, so that a NaN stays one.
  template <int N>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Floats<N> result(Floats<N> xs, const Floats<N>& ups) const {
    DROPFORGE_UNROLL
    for (float& v : xs) v = x_scale * (v > limit ? limit : v);
    activate_all(xs, activation);
    DROPFORGE_UNROLL
    for (int j = 0; j < N; ++j) {
      const float clamped = std::abs(ups[j]) > limit ? std::copysign(limit, ups[j]) : ups[j];
      xs[j] *= out_scale * (clamped + up_offset);
    }
    return xs;
  }
};

template <DType kType, int N>
struct ActivateJob {
  template <class Team>
  DROPFORGE_HOST_DEVICE static void run(const ActivateParams& p, int job, const Team& team) {
    const int row = job / p.spans;
    const std::int64_t first = std::int64_t{job % p.spans} * p.span_width;
    const int width = std::min<std::int64_t>(p.width - first, p.span_width);
    const Span span{p, Row<kType>::of(p.x, row, first), Row<kType>::of(p.up, row, first),
                    Row<kType>::of(p.out, row, first)};
    team.await();
    span.template pass<N, ActivateParams::kBatch>(team, 0, width / N * N);
    if constexpr (N > 1) span.template pass<1, 1>(team, width / N * N, width);
  }

 private:
  struct Span {
    const ActivateParams& p;
    Row<kType> x, up, out;

    template <int M, int kCount, class Team>
    DROPFORGE_HOST_DEVICE void pass(const Team& team, int begin, int end) const {
      using Inputs = std::array<Piece<kType, M>, 2>;
      const auto load = [&](int column) {
        Inputs inputs{x.template piece<M>(column)};  // An absent `up` is 0, with an offset of 1.
        if (p.up) inputs[1] = up.template piece<M>(column);
        return inputs;
      };
      sweep<M, kCount>(team, begin, end, load, [&](int column, const Inputs& inputs) {
        out.template piece<M>(column) =
            Piece<kType, M>::rounded(p.result<M>(inputs[0].widened(), inputs[1].widened()));
      });
    }
  };
};

}  // namespace dropforge::rowwise
