// The CUDA backend's choices and index arithmetic, which need no card.
#include "gdn/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "gdn/job_legs.h"
#include "support/random.h"

namespace dropforge::gdn {
namespace {

using test::Random;

constexpr int kSeeds = 2000;

DeviceFacts hopper(int sms = 132) { return {"a Hopper card", 90, sms, 50 << 20}; }

/// A call's description. Plans read no tensor, so all of them can lie at one address.
class Batch {
 public:
  Batch(const std::vector<int>& lengths, int key_heads, int value_heads) {
    for (const int length : lengths) offsets.push_back(offsets.back() + length);
    p.tokens = offsets.back();
    p.sequences = static_cast<int>(lengths.size());
    p.key_heads = key_heads;
    p.value_heads = value_heads;
    p.key_size = p.value_size = kTunedHeadSize;
    p.q = p.k = {memory.data(), std::int64_t{key_heads} * kTunedHeadSize, kTunedHeadSize};
    p.v = p.out = {memory.data(), std::int64_t{value_heads} * kTunedHeadSize, kTunedHeadSize};
    p.source = {memory.data(),
                p.sequences,
                std::int64_t{value_heads} * Summary::kElements,
                Summary::kElements,
                kTunedHeadSize,
                1,
                {}};
    p.target = p.source;
    p.offsets.data = offsets.data();
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  [[nodiscard]] std::vector<Sequence> spans() const {
    std::vector<Sequence> all;
    for (int n = 0, begin = std::max(0, offset_at(p, 0)); n < span_count(p); ++n) {
      all.push_back(sequence_at(p, n, begin));
      begin = all.back().end;
    }
    return all;
  }

  alignas(16) std::array<char, 32> memory{};
  std::vector<int> offsets{0};
  Params p;
};

Batch random_batch(Random& r) {
  std::vector<int> lengths(r.pick({1, 1, 2, 3, 9, 40, 300}));
  const int longest = r.pick({70, 600, 600, 5000, 100000});
  for (int& length : lengths) length = r.one_in(3) ? r.between(0, 3) : r.between(0, longest);
  ++lengths[0];
  const int key_heads = r.pick({1, 2, 4, 16});
  return {lengths, key_heads, key_heads * r.between(1, 6)};
}

TEST(Plan, OnlyAlignedHeadsOf128OnHopperAreChunked) {
  const auto chunked_after = [](auto change) {
    Batch batch({100}, 1, 2);
    change(batch.p, batch.memory.data());
    return fits_chunked(batch.p, hopper());
  };
  EXPECT_TRUE(chunked_after([](Params&, char*) {}));
  EXPECT_TRUE(chunked_after([](Params& p, char*) { p.source = p.target = {}; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.value_size = 192; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.dtype = DType::kFloat32; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.backend = Backend::kGeneral; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.update_rule = UpdateRule::kAdditive; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.g.per_key = true; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.journal.capacity = 1; }));
  EXPECT_FALSE(chunked_after([](Params& p, char* memory) { p.k.data = memory + 8; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.out.token_stride += 4; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.v.token_stride = std::int64_t{1} << 33; }));
  EXPECT_FALSE(chunked_after([](Params& p, char*) { p.target.slot_stride += 2; }));
  EXPECT_FALSE(fits_chunked(Batch({100}, 1, 2).p, {"an Ampere card", 80, 108, 40 << 20}));
}

TEST(Plan, TunedDecodeNeedsPoolsOfOneKind) {
  Batch batch({1, 1}, 1, 2);
  EXPECT_TRUE(fits_decode(batch.p));
  batch.p.target.dtype = DType::kBFloat16;
  EXPECT_FALSE(fits_decode(batch.p));
  batch.p.target = batch.p.source;
  std::swap(batch.p.target.key_stride, batch.p.target.value_stride);
  EXPECT_FALSE(fits_decode(batch.p));
}

TEST(Plan, TilesTakeDecayPerKeyJournalsAndDrafts) {
  Params p = Batch({1, 1}, 1, 2).p;
  p.g.per_key = true;
  EXPECT_TRUE(fits_decode(p));
  p.journal.capacity = 4;
  p.drafts.pool = p.source;
  EXPECT_FALSE(fits_decode(p));
  EXPECT_TRUE(fits_tiles(p));
  p.drafts.pool.slot_stride += 2;
  EXPECT_FALSE(fits_tiles(p));
  p.drafts.pool = p.source;
  p.update_rule = UpdateRule::kAdditive;
  EXPECT_FALSE(fits_tiles(p));
}

TEST(Plan, TunedVerifyReadsABoundedNumberOfOffsets) {
  Params p = Batch({1, 1}, 1, 2).p;
  p.sequences = 1 << 16;
  EXPECT_TRUE(fits_verify(p));
  ++p.sequences;
  EXPECT_FALSE(fits_verify(p));
  p.offsets = {};
  EXPECT_TRUE(fits_verify(p));
}

TEST(Plan, AShortPrefillIsOneLaunchWithNoWorkspace) {
  for (const std::vector<int>& lengths : {std::vector{1}, {139}, {448}, {100, 7, 300}}) {
    const Batch batch(lengths, 16, 32);
    const ChunkedPlan plan = plan_chunked(batch.p, hopper());
    EXPECT_FALSE(plan.has_solve_kernel());
    EXPECT_EQ(workspace_bytes(batch.p, plan), 0U);
  }
}

TEST(Plan, OneLongSequenceOfFewHeadsFillsTheCard) {
  const Batch batch({32768}, 2, 8);
  EXPECT_TRUE(plan_chunked(batch.p, hopper()).scheduled);
  EXPECT_EQ(2 * 8 * lanes_for(512, whole_cost(512), 8, 132), 128);
}

TEST(Plan, ALoneSequenceIsRelayedUnlessLanesAreFaster) {
  const auto relayed = [](const std::vector<int>& lengths, int key_heads, int value_heads) {
    const Batch batch(lengths, key_heads, value_heads);
    return plan_chunked(batch.p, hopper()).relayed;
  };
  for (const int length : {449, 2048, 32768}) EXPECT_TRUE(relayed({length}, 16, 32)) << length;
  EXPECT_TRUE(relayed({8192}, 16, 48));
  EXPECT_FALSE(relayed({8192}, 16, 64));
  EXPECT_FALSE(relayed({8192}, 2, 8));
  EXPECT_FALSE(relayed({4096, 4096}, 16, 32));
}

TEST(Plan, ARelaysKernelsFitTheCardTogether) {
  int relays = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Random r(seed);
    const int key_heads = r.between(1, 16), sms = r.pick({132, 114, 78, 16});
    Batch batch({r.between(1, 20000)}, key_heads, key_heads * r.between(1, 4));
    batch.p.l2_norm = r.one_in(2);
    batch.p.dtype = r.pick({DType::kBFloat16, DType::kFloat16});
    const ChunkedPlan plan = plan_chunked(batch.p, hopper(sms));
    if (!plan.relayed) continue;
    ++relays;
    ASSERT_GT(plan.solve_blocks, 0);
    ASSERT_LE(plan.solve_blocks + plan.chain_blocks, sms);
    ASSERT_FALSE(plan.scheduled);
    // Keys that the solver normalises are not among what its count announces.
    ASSERT_FALSE(batch.p.l2_norm && batch.p.dtype == DType::kFloat16);
  }
  EXPECT_GT(relays, 0);
}

TEST(Plan, ASequenceIsStillLongInALargeBuffer) {
  Batch batch({2048, 0, 0, 0}, 16, 32);
  batch.p.tokens = 32768;
  EXPECT_TRUE(plan_chunked(batch.p, hopper()).long_rule.holds(32, tokens_in_use(batch.p)));
}

TEST(Plan, EverySpanHasRoomForAJobHoweverSmallThePool) {
  Batch batch(std::vector<int>(1024, 0), 16, 32);
  batch.p.tokens = 576;
  batch.p.target.slots = 8;
  EXPECT_GE(max_jobs(batch.p, 1), span_count(batch.p));
}

TEST(Plan, SpansCoverEveryTokenOnceWhateverTheOffsets) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random r(seed);
    Batch batch(std::vector<int>(r.between(1, 9), 5), 1, 1);
    for (int& offset : batch.offsets) offset = r.one_in(3) ? r.between(-3, 50) : offset;
    std::vector<int> owners(batch.p.tokens);
    for (const Sequence& span : batch.spans()) {
      for (int t = span.begin; t < span.end; ++t) ++owners.at(t);
    }
    ASSERT_EQ(owners, std::vector<int>(batch.p.tokens, 1)) << "seed " << seed;
  }
}

TEST(Plan, WorkspaceIsAtMostTheInputsPlus8MiB) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random r(seed);
    Batch batch = random_batch(r);
    Params& p = batch.p;
    p.source = p.target = {};
    p.dtype = DType::kFloat16;
    p.l2_norm = true;
    const std::size_t inputs = std::size_t{256} * p.tokens * (2 * p.key_heads + p.value_heads);
    ASSERT_LE(workspace_bytes(p, plan_chunked(p, hopper())), inputs + (8U << 20)) << seed;
  }
}

TEST(Plan, EveryScheduleFitsItsWorkspace) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Random r(seed);
    Batch batch = random_batch(r);
    batch.p.tokens *= r.pick({1, 1, 4});
    const Params& p = batch.p;
    const int sms = r.pick({132, 132, 114, 78, 16});
    const ChunkedPlan plan = plan_chunked(p, hopper(sms));
    std::int64_t total = 0;
    for (const Sequence& s : batch.spans()) total += s.slots.live ? whole_cost(chunks_of(s)) : 0;

    int next_place = 0;
    int all_lanes = 0;
    int jobs = 0;
    for (const Sequence& s : batch.spans()) {
      jobs += s.slots.live ? 1 : ceil_div(s.end - s.begin, kPaddingPerJob);
      if (!plan.long_rule.holds(s, tokens_in_use(p))) continue;
      ASSERT_GT(plan.solve_blocks, 0);
      ASSERT_GE(first_place(s.begin), next_place);
      next_place = first_place(s.begin) + chunks_of(s);
      const int lanes = lanes_for(chunks_of(s), total, p.value_heads, sms);
      all_lanes += lanes > 1 ? lanes : 0;
      jobs += lanes > 1 ? 4 * lanes - 1 : lanes;
    }
    ASSERT_LE(next_place, first_place(p.tokens));
    ASSERT_LE(all_lanes * p.value_heads, max_summaries(sms));
    ASSERT_LE(jobs, max_jobs(p, sms));
  }
}

TEST(Plan, LanesRunEveryChunkOnceAndInOrder) {
  constexpr int kFirstLane = 5;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Random r(seed);
    const int lanes = r.between(2, 20);
    const int begin = r.between(0, 1000);
    const Sequence s{begin, begin + r.between(kChunk * lanes + 1, 100000), {3, 4, true}};
    Job before = lane_job(0, s, kFirstLane, lanes, 0, 0, 0);
    ASSERT_EQ(before.begin, s.begin);
    ASSERT_EQ(before.source, 3);
    for (int lane = 0; lane < lanes; ++lane) {
      // The lane sums up the segment that ran before its own.
      const Job summary = lane_job(0, s, kFirstLane, lanes, lane, 0, 1);
      ASSERT_EQ(std::pair(summary.begin, summary.end), std::pair(before.begin, before.end));
      ASSERT_EQ(summary.lane, kFirstLane + lane);
      ASSERT_EQ(before.target, kNoSlot);

      const Job job = lane_job(0, s, kFirstLane, lanes, lane, 1, 0);
      ASSERT_EQ(job.begin, before.end);
      ASSERT_LT(job.begin, job.end);
      ASSERT_EQ((job.place - first_place(s.begin)) * kChunk, job.begin - s.begin);
      ASSERT_EQ(job.first_lane + job.folds, summary.lane);
      before = job;
    }
    ASSERT_EQ(before.end, s.end);
    ASSERT_EQ(before.target, 4);
  }
}

TEST(Plan, OnlyEvenBatchesOfShortSequencesGoWithoutASchedule) {
  const auto in_turn = [](const std::vector<int>& lengths, int spare_tokens = 0) {
    Batch batch(lengths, 16, 32);
    batch.p.tokens += spare_tokens;
    const int chunks = ceil_div(*std::max_element(lengths.begin(), lengths.end()), kChunk);
    return needs_no_schedule(batch.p, plan_chunked(batch.p, hopper()).long_rule, chunks, 132);
  };
  EXPECT_TRUE(in_turn({900, 1000, 800, 950}));
  EXPECT_TRUE(in_turn(std::vector<int>(16, 320)));
  EXPECT_FALSE(in_turn(std::vector<int>(16, 320), 5000));
  EXPECT_FALSE(in_turn({3000, 100, 100, 100}));
  EXPECT_FALSE(in_turn({400, 10, 10, 10, 400, 10, 10, 10, 400, 10, 10, 10}));
}

TEST(Plan, ABatchInvariantCallIsNeverCutIntoSegments) {
  Batch batch({32768}, 2, 8);
  batch.p.batch_invariant = true;
  EXPECT_EQ(lanes_for(batch.p, 512, whole_cost(512), 132), 1);
}

/// The legs of the jobs that write the output of a batch's last sequence, in order.
std::vector<Job> legs_of(const Batch& batch, int lanes) {
  const int n = batch.p.sequences - 1;
  const Sequence s = batch.spans()[n];
  std::vector<Job> jobs{lanes > 1 ? lane_job(n, s, 0, lanes, 0, 0, 0)
                                  : job_of(n, s, true, JobKind::kWhole)};
  for (int lane = 0; lanes > 1 && lane < lanes; ++lane)
    jobs.push_back(lane_job(n, s, 0, lanes, lane, 1, 0));
  std::vector<Job> all;
  for (const Job& job : jobs) {
    for (JobLegs legs(batch.p, job); legs.remain();) all.push_back(legs.next(batch.p));
  }
  return all;
}

TEST(Plan, LegsSaveEachCheckpointOnceAndKeepTheChunksInPlace) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Random r(seed);
    const int begin = r.between(0, 100);
    const int length = r.pick({0, 1, 64, 128, 640, r.between(0, 900)});
    Batch batch({begin, length}, 1, 1);
    Params& p = batch.p;
    std::vector<int> positions(r.between(1, 8));
    for (int& x : positions) x = r.between(-1, length + 1) / r.pick({1, 64}) * r.pick({1, 1, 64});
    std::ranges::sort(positions);
    p.checkpoints.positions = {{positions.data()}, 0, 1, static_cast<int>(positions.size())};
    p.checkpoints.slots = p.checkpoints.positions;  // A slot's number is its position.
    p.checkpoints.pool.slots = length + 1;
    std::set<int> wanted;
    for (const int x : positions) {
      if (x >= 0 && x <= length) wanted.insert(x);
    }

    const std::vector<Job> legs = legs_of(batch, r.between(1, std::max(1, length / kChunk - 1)));
    int reached = 0;
    for (const Job& leg : legs) {
      ASSERT_EQ(leg.begin - begin, reached);
      const int last = leg.end - begin;
      if (leg.place != kNoPlace) {
        ASSERT_EQ((leg.place - first_place(begin)) * kChunk, reached);
        ASSERT_TRUE(last % kChunk == 0 || last == length);
      } else {
        ASSERT_EQ(leg.folds, 0);
        ASSERT_LE(last, (reached / kChunk + 1) * kChunk);
      }
      if (leg.saves) {
        ASSERT_EQ(leg.target, last);
        ASSERT_EQ(wanted.erase(last), 1U);
      } else {
        ASSERT_EQ(leg.target, &leg == &legs.back() ? 1 : kNoSlot);
      }
      ASSERT_EQ(leg.source, &leg == &legs.front() ? 1 : kNoSlot);
      reached = last;
    }
    ASSERT_EQ(reached, length);
    ASSERT_TRUE(wanted.empty());
  }
}

}  // namespace
}  // namespace dropforge::gdn
