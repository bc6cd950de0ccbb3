// The judge must fail wrong results, and feed and count what it says it does.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "bench/inputs.h"
#include "bench/plan.h"
#include "core/dtype.h"

namespace dropforge::bench {
namespace {

Plan plan_of(const Choice& choice) {
  static const dataset::Dataset dataset = dataset::read_dataset(DATASET);
  return make_plan(dataset, choice, Config({}, {}));
}

struct Judged {
  Verdict verdict;
  bool sampled;

  [[nodiscard]] std::string faults() const {
    return std::accumulate(verdict.faults.begin(), verdict.faults.end(), std::string());
  }
};

/// Runs the real operator once, then lets `spoil` at its results.
Judged run_spoiled(const std::string& name, const std::function<void(const Arguments&)>& spoil) {
  const Plan plan = plan_of({.names = {name}});
  const Operator& op = *plan.tasks.at(0).op;
  const Job& job = plan.tasks[0].jobs.at(0);
  const Json problem = job.layout.problem(1);
  std::vector<std::byte> before(job.layout.bytes());
  fill_block(*job.workload, job.layout, {}, before.data());
  const Reference reference = op.reference({problem, before.data()}, 0);

  std::vector<std::byte> after = before;
  const Arguments arguments(problem, after.data());
  const Call call = op.bind(arguments, Backend::kAuto);
  std::vector<std::byte> scratch(call.workspace_bytes);
  call.run({scratch.data(), scratch.size()}, nullptr);
  spoil(arguments);
  const Bounds bounds{{{"out", error_bound(*find_codec("bfloat16"), false)},
                       {"new_state", error_bound(*find_codec("float32"), false)}}};
  Verdict verdict = compare(job.layout, before.data(), after.data(), reference, bounds);
  check_other_bytes(job.layout, before.data(), after.data(), verdict);
  return {verdict, reference.groups_checked < reference.groups_in_all};
}

/// Multiplies the elements whose first two indices are `i` and `head`.
void scale(const Tensor& tensor, std::int64_t i, std::int64_t head, float factor) {
  const std::int64_t first = i * tensor.strides[0] + head * tensor.strides[1];
  for (std::int64_t at = first; at < first + tensor.strides[1]; ++at) {
    store_float(tensor.data, tensor.dtype, at, factor * load_float(tensor.data, tensor.dtype, at));
  }
}

std::vector<float> drawn(const std::string& name, const std::string& input, Trial trial = {}) {
  const Plan plan = plan_of({.names = {name}});
  const Job& job = plan.tasks.at(0).jobs.at(0);
  const Array& array = job.layout.arrays().at(input);
  std::vector<std::byte> block(job.layout.bytes());
  fill_input(*job.workload, input, array, trial, block.data());
  std::vector<float> values(array.count);
  for (std::int64_t i = 0; i < array.count; ++i) {
    values[i] = array.codec->load(&block[array.offset], i);
  }
  return values;
}

constexpr const char* kPrefill = "prefill-h4-8-1x128";
constexpr const char* kDecode = "decode-h4-8-b1";

TEST(Check, PassesTheLibrary) {
  for (const char* name : {kPrefill, kDecode}) {
    const Judged judged = run_spoiled(name, [](const Arguments&) {});
    EXPECT_EQ(judged.faults(), "") << name;
    EXPECT_GT(judged.verdict.worst().error, 1e-3);  // bf16's rounding
  }
}

TEST(Check, FailsZeros) {
  for (const char* name : {kPrefill, kDecode}) {
    for (const char* output : {"out", "new_state"}) {
      const Judged judged = run_spoiled(name, [&](const Arguments& x) {
        const Tensor t = x.tensor(output);
        std::memset(t.data, 0, t.shape[0] * t.strides[0] * dtype_size(t.dtype));
      });
      EXPECT_EQ(judged.verdict.faults.size(), 1) << name << " " << output;
      EXPECT_EQ(judged.verdict.worst().error, 1.0);
    }
  }
}

TEST(Check, FindsOneNaNAmongSampledHeads) {
  const Judged judged = run_spoiled("prefill-h4-8-32x256", [](const Arguments& x) {
    const Tensor out = x.tensor("out");
    store_float(out.data, out.dtype, 4321 * out.strides[0] + 3 * out.strides[1] + 7, NAN);
  });
  EXPECT_TRUE(judged.sampled);
  EXPECT_EQ(judged.faults(),
            "out: error inf is past 3.0e-03 at [4321, 3, 7], which is unwritten or not finite");
}

TEST(Check, FailsOneBadHeadThatTheWholeWouldHide) {
  const Judged out = run_spoiled("decode-h16-32-b8",
                                 [](const Arguments& x) { scale(x.tensor("out"), 5, 17, 1.01F); });
  EXPECT_TRUE(out.faults().ends_with("is past 3.0e-03 at sequence 5, head 17")) << out.faults();

  const Judged state = run_spoiled(
      kPrefill, [](const Arguments& x) { scale(x.tensor("new_state"), 0, 2, 1.00002F); });
  EXPECT_EQ(state.faults(), "new_state: error 2.0e-05 is past 1.0e-05 at sequence 0, head 2");
}

TEST(Check, FailsTheLastTokenOfALongSequence) {
  const Judged judged = run_spoiled(
      "prefill-h2-8-1x2048", [](const Arguments& x) { scale(x.tensor("out"), 2047, 0, 1.06F); });
  EXPECT_TRUE(judged.faults().ends_with("sequence 0, head 0, last tokens")) << judged.faults();
}

TEST(Check, HoldsAPoolToItsOwnSlots) {
  constexpr const char* kPooled = "decode-pool-h4-8-b3";
  const auto slot = [](const Arguments& x, int n) {
    return static_cast<const std::int32_t*>(x.tensor("state_indices").data)[n];
  };
  EXPECT_EQ(run_spoiled(kPooled, [](const Arguments&) {}).faults(), "");

  const Judged other = run_spoiled(kPooled, [&](const Arguments& x) {
    int free = 0;
    while (free == slot(x, 0) || free == slot(x, 1) || free == slot(x, 2)) ++free;
    scale(x.tensor("state"), free, 7, 1.000001F);
  });
  EXPECT_TRUE(other.faults().ends_with("which it must leave alone")) << other.faults();

  const Judged own = run_spoiled(
      kPooled, [&](const Arguments& x) { scale(x.tensor("state"), slot(x, 1), 2, 1.001F); });
  EXPECT_TRUE(own.faults().ends_with("at sequence 1, head 2")) << own.faults();

  const Judged gap = run_spoiled(kPooled, [](const Arguments& x) {
    const Tensor pool = x.tensor("state");
    store_float(pool.data, pool.dtype, pool.strides[0] - 1, 0);
  });
  EXPECT_EQ(gap.faults(), "it wrote between the elements of new_state");
}

TEST(Check, FindsAStateLeftAsItWasThoughNoSampleHasIt) {
  const Plan plan = plan_of({.names = {"decode-pool-h4-8-b3"}});
  const Job& job = plan.tasks.at(0).jobs.at(0);
  std::vector<std::byte> block(job.layout.bytes());
  fill_block(*job.workload, job.layout, {}, block.data());
  Reference reference = plan.tasks[0].op->reference({job.layout.problem(1), block.data()}, 0);
  reference.groups = {{"new_state", {}}};
  const Verdict verdict =
      compare(job.layout, block.data(), block.data(), reference, {{{"new_state", 1e-5}}});
  EXPECT_TRUE(verdict.faults.at(0).ends_with("sequence 0, head 0, which is unwritten"));
}

/// An operator with one output of four floats, at every other place of its memory.
class StridedOutput : public testing::Test {
 protected:
  using Memory = std::array<float, 7>;

  Verdict judge(Memory result, Memory right) {
    const std::size_t offset = layout_.arrays().at("y").offset;
    const std::vector<std::byte> before(layout_.bytes());
    std::vector<std::byte> after = before;
    std::vector<std::byte> whole = before;
    std::memcpy(&after[offset], result.data(), sizeof result);
    std::memcpy(&whole[offset], right.data(), sizeof right);
    Verdict verdict = compare(layout_, before.data(), after.data(),
                              {row_groups(layout_), whole.data()}, {{{"y", 0.1}}});
    check_other_bytes(layout_, before.data(), after.data(), verdict);
    return verdict;
  }

 private:
  dataset::Definition definition_{.outputs = {{.name = "y"}}};
  dataset::Workload workload_{.tensors = {{"y", {"float32", {2, 2}, dataset::Output{}, {4, 2}}}}};
  Layout layout_{definition_, workload_};
};

TEST_F(StridedOutput, GivesTheRelativeL2) {
  const Errors errors = judge({3, 0, 0, 0, 0, 0, 5}, {3, 0, 0, 0, 0, 0, 4}).worst();
  EXPECT_DOUBLE_EQ(errors.error, 0.2);
  EXPECT_DOUBLE_EQ(errors.max_absolute, 1);
  EXPECT_NEAR(errors.max_relative, 0.25, 1e-8);
  EXPECT_TRUE(std::isinf(judge({1e-30}, {}).worst().error));
}

TEST_F(StridedOutput, AllowsMinusInfinityOnlyWhereItIsRight) {
  EXPECT_TRUE(judge({-INFINITY, 0, 1}, {-INFINITY, 0, 1}).faults.empty());
  EXPECT_FALSE(judge({-INFINITY, 0, 1}, {1, 0, 1}).faults.empty());
  EXPECT_FALSE(judge({1, 0, 1}, {-INFINITY, 0, 1}).faults.empty());
}

TEST_F(StridedOutput, FindsAWriteInAGap) {
  EXPECT_EQ(judge({1, 1}, {1}).faults.at(0), "it wrote between the elements of y");
}

TEST(Float8, HasTheFormatsValuesAndRoundsToEven) {
  struct Format {
    const char* name;
    int largest_code;
    double largest;
    double least;
  };
  for (const Format format :
       {Format{"float8_e4m3fn", 0x7E, 448, 0x1p-9}, Format{"float8_e5m2", 0x7B, 57344, 0x1p-16}}) {
    const Codec& codec = *find_codec(format.name);
    const auto value = [&](int code) {
      const auto byte = static_cast<std::byte>(code);
      return codec.load(&byte, 0);
    };
    const auto code_of = [&](double x) {
      std::byte byte{};
      codec.store(&byte, 0, x);
      return std::to_integer<int>(byte);
    };
    EXPECT_EQ(value(1), format.least);
    EXPECT_EQ(value(format.largest_code), format.largest);
    EXPECT_TRUE(std::isnan(value(kPoison)));
    EXPECT_EQ(code_of(1e9), format.largest_code);
    for (int code = 0; code < format.largest_code; ++code) {
      EXPECT_EQ(code_of(-value(code)), code | 0x80);
      EXPECT_EQ(code_of((value(code) + value(code + 1)) / 2), code + code % 2);
    }
  }
}

/// A target counts the experts that are expected to be chosen, and the judge those that are. So a
/// workload's routing must choose the nearest whole number of them.
double half_an_expert_us(const Job& job) {
  double bytes = 0;
  for (const auto& [name, array] : job.layout.arrays()) {
    if (array.spec->constant && job.layout.repeats()) bytes += array.bytes;
  }
  return bytes == 0 ? 0
                    : bytes / job.workload->axes.at("experts") / 2 / h200_ceilings().bytes_per_us;
}

/// NSA's target gives each token 16 whole blocks, a whole window and half of the 512 means. The
/// judge counts only the keys that causality leaves.
double unseen_keys_us(const Job& job) {
  if (job.workload->uuid != "sparse-nsa-prefill-32768") return 0;
  const double selected = 1024 * 1023 / 2.0 + (32768 - 1024) * 63 / 2.0;
  const double window = 512 * 511 / 2.0, compressed = 32768 / 2.0 - 512;
  return (selected + window + compressed) * 64 * 4 * 128 / h200_ceilings().flop_per_us;
}

TEST(Floor, MatchesTheFiguresThatTheTargetsWereSetWith) {
  int jobs = 0;
  const Plan plan = plan_of({.tags = {"target"}});
  for (const Task& task : plan.tasks) {
    // These were set from rougher counts of bytes than the judge's.
    const std::string& name = task.definition->name;
    const bool rough = name.starts_with("kda") || name.starts_with("gdn_layer") ||
                       name == "gdn_verify" || name == "gemm_fp8_block";
    for (const Job& job : task.jobs) {
      const double recorded = Json::parse(job.workload->text)["dropforge"]["targets"]["floor_us"];
      const double slack = rough ? recorded / 100 : 0.05 + half_an_expert_us(job);
      EXPECT_NEAR(h200_ceilings().floor_us(job.cost) + unseen_keys_us(job), recorded, slack)
          << job.workload->uuid;
      ++jobs;
    }
  }
  EXPECT_EQ(jobs, 102);
}

TEST(Peaks, AllowForWhatStaysInTheCache) {
  const Peaks peaks{.bytes_per_us = 10, .flop_per_us = 100, .cache_bytes = 400};
  EXPECT_EQ(peaks.least_us({.bytes = 1000}, 2), 80);
  EXPECT_EQ(peaks.least_us({.bytes = 100, .flop = 300}, 2), 3);
}

TEST(Timing, DropsTwoSamplesAndTakesTheMedianOfEleven) {
  const std::vector<double> samples{99, 99, 11, 1, 10, 2, 9, 3, 8, 4, 7, 5, 6};
  std::size_t taken = 0;
  EXPECT_EQ(median_of_samples({}, [&] { return samples.at(taken++); }), 6);
  EXPECT_EQ(taken, samples.size());
}

TEST(Inputs, ChangeTheirDistributionOnlyWhereItIsPlain) {
  const Trial small{Trial::Kind::kSmall};
  EXPECT_EQ(drawn(kDecode, "state", small)[7], drawn(kDecode, "state")[7] / 32);
  EXPECT_EQ(drawn(kPrefill, "k", small), drawn(kPrefill, "k"));
  EXPECT_NE(drawn(kPrefill, "k", {.draw = 1}), drawn(kPrefill, "k"));
  EXPECT_EQ(drawn("decode-captured", "v", small)[7], drawn("decode-captured", "v")[7] / 2);
}

TEST(Inputs, DependOnTheNameButNotOnThreads) {
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const std::vector<float> alone = drawn(kPrefill, "k");
  omp_set_num_threads(3);
  EXPECT_EQ(drawn(kPrefill, "k"), alone);
  EXPECT_NE(drawn(kPrefill, "q"), alone);
  omp_set_num_threads(threads);
}

TEST(Inputs, FollowTheirFills) {
  const std::vector<float> v = drawn(kPrefill, "v");
  EXPECT_NEAR(std::accumulate(v.begin(), v.end(), 0.0) / v.size(), 0, 0.01);
  EXPECT_NEAR(std::inner_product(v.begin(), v.end(), v.begin(), 0.0) / v.size(), 1, 0.02);

  const std::vector<float> k = drawn(kPrefill, "k");
  for (auto row = k.begin(); row != k.end(); row += 128) {
    EXPECT_NEAR(std::inner_product(row, row + 128, row, 0.0), 1, 5e-3);
  }
  for (const float beta : drawn(kPrefill, "beta")) EXPECT_TRUE(beta > 0 && beta < 1);
  for (const float x : drawn("prefill-contest", "dt_bias")) EXPECT_TRUE(x >= -6.9F && x <= -2.25F);

  constexpr double kMeanSoftplus = 0.806;  // of N(0, 1)
  const std::vector<float> g = drawn("prefill-h2-8-1x2048", "g");
  for (int head = 0; head < 8; ++head) {
    double mean = 0;
    for (int token = 0; token < 2048; ++token) mean += g[token * 8 + head] / 2048;
    EXPECT_NEAR(-mean / std::pow(1e-3, 1 - head / 7.0), kMeanSoftplus, 0.05) << head;
  }
}

}  // namespace
}  // namespace dropforge::bench
