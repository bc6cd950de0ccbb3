// The index arithmetic of rows and teams, and the choice of pieces. No memory is touched.
#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "dropforge/loss.h"
#include "rowwise/args.h"
#include "rowwise/operands.h"
#include "support/random.h"

namespace dropforge::rowwise {
namespace {

alignas(16) std::array<std::byte, 32> nowhere;

Tensor fake(std::initializer_list<std::int64_t> shape, DType dtype = DType::kBFloat16) {
  return Tensor::contiguous(nowhere.data(), dtype, shape);
}

TEST(Rows, FoldedAxesFindEveryRow) {
  for (int seed = 0; seed < 2000; ++seed) {
    test::Random random(seed);
    Tensor t = fake({});
    t.rank = random.between(1, Tensor::kMaxRank);
    std::int64_t reach = 1;
    for (int axis = t.rank - 1; axis >= 0; --axis) {
      t.shape[axis] = random.between(1, 3);
      t.strides[axis] =
          random.pick<std::int64_t>({reach, reach, 0, 5, (std::int64_t{1} << 33) + 1});
      reach = t.strides[axis] * t.shape[axis];
    }
    const int repeats = random.between(1, 3);
    const Rows rows = rows_of(t, t.rank - 1, repeats);
    for (int row = 0; row < count_of(leading_axes(t)) * repeats; ++row) {
      std::int64_t start = 0;
      for (int axis = t.rank - 2, rest = row / repeats; axis >= 0; rest /= t.shape[axis--]) {
        start += rest % t.shape[axis] * t.strides[axis];
      }
      ASSERT_EQ(rows.start(row), start) << "seed " << seed << ", row " << row;
    }
  }
  EXPECT_EQ(rows_of(fake({2, 3, 1, 5, 8})).inner_axes, 0);
}

TEST(Teams, EachRankOfEachJobHasOneSeat) {
  for (int pieces = 0; pieces < 5000; pieces += 1 + pieces / 20) {
    const Teams teams = Teams::holding(37, pieces, 4);
    EXPECT_GE(teams.size * 4, std::min(pieces, 4 * Teams::kMostThreads));
    EXPECT_EQ(teams.threads() % Teams::kLanes, 0);
    EXPECT_LE(teams.threads(), Teams::kMostThreads);
    std::vector<int> taken(teams.jobs * teams.size);
    for (int block = 0; block < teams.blocks(); ++block) {
      for (int thread = 0; thread < teams.threads(); ++thread) {
        const auto [job, rank] = teams.seat(block, thread);
        ASSERT_EQ(rank, thread % teams.size);  // as shuffles need
        if (std::cmp_less(job, teams.jobs)) ++taken[job * teams.size + rank];
      }
    }
    EXPECT_EQ(taken, std::vector<int>(taken.size(), 1)) << pieces << " pieces";
  }
}

TEST(Plan, PiecesAreWideWhereTheLayoutAllows) {
  const Tensor odd = fake({7, 123});
  EXPECT_TRUE(plan(ActivateArgs{.x = odd, .out = odd}).wide);
  Tensor padded = odd;
  padded.strides[0] = 128;
  EXPECT_TRUE(plan(ActivateArgs{.x = padded, .out = padded}).wide);
  EXPECT_FALSE(plan(ActivateArgs{.x = padded, .out = odd}).wide);

  Tensor heads = fake({7, 6, 128}), weight = fake({128}, DType::kFloat32);
  heads.strides[0] *= 3;
  EXPECT_TRUE(plan(NormArgs{.x = heads, .out = heads, .weight = weight}).wide);
  weight.data = &nowhere[4];
  EXPECT_FALSE(plan(NormArgs{.x = heads, .out = heads, .weight = weight}).wide);
}

TEST(Plan, SpansReachPast2ToThe32) {
  const Tensor x = fake({1048641, 4096});
  const ActivateParams p = plan(ActivateArgs{.x = x, .out = x});
  EXPECT_EQ(p.width, std::int64_t{1048641} * 4096);
  EXPECT_EQ(p.teams.jobs, ceil_div<std::int64_t>(p.width, p.span_width));
}

TEST(Plan, AProjectionHoldsOnlyAChunkOfItsLogits) {
  constexpr std::int64_t kRows = 16384, kClasses = 128256;
  const LossArgs args{.logits = Projection{fake({kRows, 64}), fake({kClasses, 64}), {}, 256},
                      .labels = fake({kRows}, DType::kInt64),
                      .loss = fake({}, DType::kFloat32)};
  EXPECT_LE(workspace_bytes(args), 256 * kClasses * 2 + 16 * kRows + 256);
}

}  // namespace
}  // namespace dropforge::rowwise
