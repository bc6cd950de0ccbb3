// What `bench --explain` concludes from a result's figures.
#include "bench/explain.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <set>

#include "bench/report.h"

namespace dropforge::bench {
namespace {

/// The work that takes so long at an H200's ceilings.
Cost work(double memory_us, double tensor_us) { return {memory_us * 4.4e6, tensor_us * 795e6}; }

Kernel kernel(std::int64_t blocks, int blocks_per_sm = 1, double share = 1) {
  return {std::string("k").append(std::to_string(blocks)), blocks, 256, blocks_per_sm, share};
}

Explanation on_h200(double us, Cost cost, const std::vector<Kernel>& kernels, int count = 0) {
  return explain(us, cost, h200_ceilings(),
                 Launches{132, std::max<int>(count, kernels.size()), kernels});
}

std::string limit(double us, Cost cost, const std::vector<Kernel>& kernels, int count = 0) {
  return on_h200(us, cost, kernels, count).limit.name;
}

TEST(Explain, NamesTheRoofThatIsNear) {
  EXPECT_EQ(limit(100, work(80, 10), {kernel(4096)}), "memory");
  EXPECT_EQ(limit(100, work(75, 85), {kernel(132)}), "tensor cores");
  EXPECT_EQ(limit(100, work(90, 1), {kernel(64)}), "memory") << "more blocks would not help";
  EXPECT_EQ(limit(100, work(40, 40), {kernel(132)}), "none of those measured") << "roofs overlap";
}

TEST(Explain, CountsEveryLaunch) {
  EXPECT_EQ(limit(1.7, work(0.25, 0), {kernel(32)}), "launch");
  EXPECT_EQ(limit(3.5, work(2, 0), {kernel(256)}), "memory");
  EXPECT_EQ(limit(40, work(1, 0), {kernel(8)}, 20), "launch");
  EXPECT_EQ(limit(40, work(1, 0), {kernel(8)}, 1), "too few blocks");
}

TEST(Explain, FindsAPartialLastWave) {
  const Explanation tail = on_h200(200, work(30, 60), {kernel(144)});
  EXPECT_STREQ(tail.limit.page, "pattern-tail-effect");
  EXPECT_EQ(tail.reason,
            "At the best rates, its bytes take 15% of the time, its FLOP 30%, 1 launch 1%. k144, "
            "with 100% of the time, has 144 blocks of 256 threads for 132 SMs that hold 1 each: "
            "1.09 waves. Filling the card would save up to 45%.");
  EXPECT_EQ(limit(200, work(30, 60), {kernel(600, 4)}), "a partial last wave");
  EXPECT_EQ(limit(200, work(30, 60), {kernel(144, 4)}), "a partial last wave");
  for (const Kernel& even : {kernel(128), kernel(264), kernel(264, 4), kernel(1321)}) {
    EXPECT_EQ(limit(200, work(30, 60), {even}), "none of those measured") << even.name;
  }
}

TEST(Explain, SendsASlowStreamToMemory) {
  for (const double tensor_us : {0.0, 0.1}) {
    EXPECT_EQ(limit(64, work(23, tensor_us), {kernel(97657, 8)}), "memory, below its best rate");
  }
  EXPECT_EQ(limit(64, work(23, 20), {kernel(97657, 8)}), "none of those measured");
}

TEST(Explain, SmallBlocksFillAnSmOnlyTogether) {
  for (const int blocks : {132, 144, 256}) {
    EXPECT_EQ(limit(64, work(23, 0), {{"k", blocks, 32, 32, 1}}), "too few blocks") << blocks;
  }
  EXPECT_EQ(limit(64, work(5, 5), {{"k", 132, 128, 1, 1}}), "none of those measured") << "no room";
}

TEST(Explain, WeighsKernelsByTheirTime) {
  EXPECT_EQ(limit(200, work(30, 60), {kernel(132, 1, 0.95), kernel(1, 1, 0.05)}),
            "none of those measured");
  const Explanation few = on_h200(200, work(30, 60), {kernel(1320, 1, 0.6), kernel(33, 1, 0.4)});
  EXPECT_STREQ(few.limit.name, "too few blocks");
  EXPECT_NE(few.reason.find("k33, with 40%"), std::string::npos) << few.reason;
  EXPECT_TRUE(few.reason.ends_with("up to 30%.")) << few.reason;
  EXPECT_TRUE(on_h200(120, work(60, 0), {kernel(1)}).reason.ends_with("up to 49%.")) << "the floor";
  const Kernel third = kernel(1320, 1, 0.33);
  EXPECT_EQ(limit(200, work(30, 60), {third, third, third}), "many kernels");
}

TEST(Explain, SaysWhatItCannotKnow) {
  EXPECT_EQ(limit(100, work(10, 0), {kernel(132)}), "unknown") << "no FLOP are counted";
  EXPECT_EQ(limit(100, work(300, 0), {kernel(132)}), "fewer bytes than counted");
  EXPECT_EQ(limit(100, work(102, 0), {kernel(132)}), "memory");
  EXPECT_EQ(limit(100, work(10, 10), {}, 1), "unknown") << "it only copies";
  const Ceilings cpu{.bytes_per_us = 1e4};
  EXPECT_STREQ(explain(100, {9e5, 1e9}, cpu, {}).limit.name, "memory");
  EXPECT_EQ(explain(100, {1e5, 1e9}, cpu, {}).reason,
            "At the best rates, its bytes take 10% of the time. Nothing is known of its kernels, "
            "and arithmetic is left out.");
}

TEST(Explain, ReachesEveryLimitAndNamesOnlyPagesThatExist) {
  std::mt19937 random(1);
  const auto up_to = [&](double most) {
    return std::pow(most, std::uniform_real_distribution<>()(random));
  };
  std::set<std::string> seen;
  for (int i = 0; i < 2000; ++i) {
    const int count = up_to(6);
    const std::vector kernels(count, kernel(up_to(1e5), up_to(32), 1.0 / count));
    const Explanation found = on_h200(up_to(1e3), work(up_to(100), i % 2 * up_to(100)), kernels);
    seen.insert(found.limit.name);
    ASSERT_EQ(found.reason.find("nan"), std::string::npos) << found.reason;
    ASSERT_TRUE(std::filesystem::exists(WIKI "/pages/" + std::string(found.limit.page) + ".md"))
        << found.limit.page;
  }
  EXPECT_EQ(seen.size(), kLimits.size());
}

TEST(Explain, KeepsAKernelsNameFromTheTerminal) {
  const std::string text = paragraph(on_h200(100, work(1, 1), {{"a\033[2J\nb", 8, 32, 1, 1}}));
  EXPECT_NE(text.find(" a?[2J?b,"), std::string::npos) << text;
  EXPECT_TRUE(text.ends_with("\n    Read: dropforge wiki page pattern-low-sm-utilization\n"));
}

TEST(Explain, LaunchesSurviveATrace) {
  const Json written = Launches{132, 3, {{"chain", std::int64_t{1} << 33, 384, 2, 0.75}}};
  EXPECT_EQ(written.dump(),
            R"({"multiprocessors":132,"count":3,"kernels":[{"name":"chain",)"
            R"("blocks":8589934592,"threads":384,"blocks_per_sm":2,"share":0.75}]})");
  EXPECT_EQ(Json(written.get<Launches>()), written);
}

}  // namespace
}  // namespace dropforge::bench
