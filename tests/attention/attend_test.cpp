// Attention against fp64, with NaN in every byte that it must not use.
#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/scene.h"

namespace dropforge::test {
namespace {

using Requests = std::vector<Lengths>;

/// Lengths that Hopper gives to its decode kernel, and to its prefill kernel.
const Requests kDecode{{1, 300}, {1, 0}, {0, 40}, {2, 129}, {1, 1}};
const Requests kPrefill{{140, 300}, {3, 0}, {0, 40}, {70, 70}, {1, 129}};

class Attend : public TargetTest {
 protected:
  static void expect_close(const AttentionSpec& spec) {
    EXPECT_TRUE(AttentionScene(GetParam(), spec).run().is_close());
  }

  /// With a spec for each of Hopper's kernels, and for each way in which it reads keys.
  template <class Body>
  static void for_each_kernel(Body body) {
    body(AttentionSpec{kPrefill});
    body(AttentionSpec{kDecode});
    body(AttentionSpec{.requests = kDecode, .fp8 = true});
    body(AttentionSpec{kDecode}.mla(8));
    body(AttentionSpec{kDecode}.mla(40, Latent::kApart));
  }
};
DROPFORGE_ON_ATTENTION_TARGETS(Attend);

TEST_P(Attend, EveryLayoutOfKeysAndQueries) {
  for_each_kernel([](AttentionSpec spec) {
    for (const Cache cache : kAllCaches) {
      for (const bool ragged : {false, true}) {
        spec.cache = cache;
        spec.ragged_queries = ragged;
        spec.heads_first = ragged == (cache == Cache::kPageTable);
        spec.window = ragged ? kCausal : attention::Window{};
        expect_close(spec);
      }
    }
  });
}

TEST_P(Attend, AnyPageSize) {
  for_each_kernel([](AttentionSpec spec) {
    for (const int page : {1, 4, 7, 24, 64, 128, 256}) {
      spec.cache = page % 8 == 0 ? Cache::kPageTable : Cache::kPageLists;
      spec.page = page;
      spec.window = kCausal;
      expect_close(spec);
    }
  });
}

TEST_P(Attend, EveryHeadSize) {
  for (const auto& [width, value_width] : {std::pair{64, 64},
                                           {96, 96},
                                           {128, 128},
                                           {192, 128},
                                           {256, 256},
                                           {64, 256},
                                           {16, 32},
                                           {70, 33},
                                           {320, 512}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      for (const Requests& requests : {kPrefill, kDecode}) {
        AttentionSpec spec{requests, 2, 1, width, value_width, Latent::kNone, dtype};
        spec.window = kCausal;
        expect_close(spec);
        spec.fp8 = true;
        expect_close(spec);
      }
    }
  }
}

TEST_P(Attend, AnyRatioOfHeads) {
  for (const auto& [heads, kv_heads] :
       {std::pair{1, 1}, {10, 2}, {12, 1}, {16, 16}, {40, 1}, {141, 141}}) {
    for (const int queries : {1, 4, 19}) {
      expect_close({.requests = {{queries, 150}, {1, 20}},
                    .heads = heads,
                    .kv_heads = kv_heads,
                    .width = 64,
                    .value_width = 64,
                    .window = kCausal});
    }
  }
}

TEST_P(Attend, LatentsForAnyNumberOfHeads) {
  for (const int heads : {8, 16, 20, 32, 64, 128}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      const int queries = dtype == DType::kFloat16 ? 2 : 1;
      AttentionSpec spec{.requests = {{queries, 200}, {1, 13}},
                         .dtype = dtype,
                         .cache = Cache::kPageTable,
                         .page = 64,
                         .window = kCausal};
      expect_close(spec.mla(heads, queries == 1 ? Latent::kJoined : Latent::kApart));
    }
  }
}

TEST_P(Attend, Windows) {
  for_each_kernel([](AttentionSpec spec) {
    for (const attention::Window window :
         {attention::Window{0, 0}, {127, 0}, {20, 30}, {-1, 5}, {50, -1}, {2'000'000'000, 0}}) {
      spec.window = window;
      spec.cache = Cache::kPageTable;
      expect_close(spec);
    }
  });
}

TEST_P(Attend, SharpScoresCapsAndSinks) {
  for_each_kernel([](AttentionSpec spec) {
    spec.sharpness = 12;
    expect_close(spec);
    spec.softcap = 30;
    spec.lse_form = {true, INFINITY};
    expect_close(spec);
    spec.sharpness = 1;
    spec.sinks = true;
    expect_close(spec);
  });
}

TEST_P(Attend, QueriesBeforeTheFirstKeyGiveZeros) {
  for (const int queries : {5, 300}) {
    expect_close({.requests = {{queries, 2}},
                  .cache = Cache::kPageLists,
                  .ragged_queries = true,
                  .window = kCausal});
  }
}

TEST_P(Attend, NothingToDoIsNoError) {
  for (const Requests& requests : {Requests{}, Requests{{0, 5}}, Requests{{2, 0}}}) {
    for (const Cache cache : kAllCaches) expect_close({.requests = requests, .cache = cache});
  }
}

TEST_P(Attend, TheNumberOfSplitsDoesNotMatter) {
  for (const int sms : {1, 2, 16, 0}) {
    for (const int left : {127, -1}) {
      AttentionSpec spec{.requests = {{1, 4096}},
                         .kv_heads = 1,
                         .window = {left, 0},
                         .softcap = sms == 2 ? 20.0F : 0,
                         .sinks = true,
                         .max_sms = sms};
      expect_close(spec);
      spec.requests = {{1, 1200}};
      expect_close(spec.mla(sms == 1 ? 16 : 64));
    }
  }
}

TEST_P(Attend, AShortChunkAfterALongContext) {
  expect_close({.requests = {{75, 2200}, {20, 90}},
                .width = 64,
                .value_width = 64,
                .cache = Cache::kPageTable,
                .ragged_queries = true,
                .window = kCausal});
}

TEST_P(Attend, AChunkBesideDecodesWhateverTheHint) {
  for (const attention::Window window :
       {kCausal, attention::Window{70, 0}, attention::Window{3, 140}}) {
    for (const int sms : {0, 5}) {
      AttentionSpec spec{.requests = {{1, 200}, {150, 600}, {1, 0}, {1, 333}},
                         .fp8 = true,
                         .cache = Cache::kPageTable,
                         .ragged_queries = true,
                         .window = window,
                         .max_sms = sms};
      for (const bool latent : {false, true}) {
        if (latent) spec.mla(70).requests[1].queries = 5, spec.fp8 = false;
        AttentionScene scene(GetParam(), spec);
        if (sms != 0) scene.args().max_q_length = 2;
        EXPECT_TRUE(scene.run().is_close());
      }
    }
  }
}

TEST_P(Attend, ANegativeLengthHasNoNewKeys) {
  AttentionScene scene(GetParam(), {{{1, 0}, {1, 9}}});
  const Array& k_lengths = scene.integers()[3];
  k_lengths.set_integers({-1, 7});
  k_lengths.memory->upload();
  scene.args().new_keys = 2;
  EXPECT_TRUE(scene.run().is_close());
}

TEST_P(Attend, ManyRequests) {
  Random random(1);
  for (const int most_queries : {1, 70}) {
    Requests requests(most_queries == 1 ? 900 : 100);
    for (Lengths& r : requests)
      r = {random.between(0, most_queries), random.between(0, random.pick({3, 40, 200}))};
    expect_close({.requests = requests,
                  .heads = 2,
                  .kv_heads = 1,
                  .width = 16,
                  .value_width = 16,
                  .cache = Cache::kRagged,
                  .ragged_queries = true,
                  .window = kCausal});
  }
}

TEST_P(Attend, TheErrorDoesNotGrowWithAnFp8Context) {
  expect_close({.requests = {{1, 128 * 1024}},
                .heads = 2,
                .kv_heads = 1,
                .width = 32,
                .value_width = 128,
                .fp8 = true,
                .sharpness = 3});
}

TEST_P(Attend, RandomCalls) {
  for (int seed = 0; seed < (GetParam() == Target::kCudaAuto ? 500 : 100); ++seed) {
    Random random(seed);
    AttentionSpec spec{Requests(random.between(1, 5))};
    const int most_queries = random.pick({1, 1, 4, 40, 200});
    for (Lengths& r : spec.requests)
      r = {random.between(0, most_queries), random.between(0, random.pick({5, 150, 700}))};
    spec.kv_heads = random.between(1, 3);
    spec.heads = spec.kv_heads * random.between(1, most_queries > 4 ? 2 : 12);
    spec.width = random.pick({64, 80, 128, 192, 256});
    spec.value_width = spec.width == 192 ? 128 : spec.width;
    spec.dtype = random.pick(
        {DType::kBFloat16, DType::kBFloat16, DType::kFloat16, DType::kFloat16, DType::kFloat32});
    spec.fp8 = random.one_in(4);
    if (most_queries <= 4 && random.one_in(3))
      spec.mla(random.between(1, 70), random.pick({Latent::kJoined, Latent::kApart}));
    spec.cache = kAllCaches[random.bits() % 4];
    spec.ragged_queries = random.one_in(2);
    spec.page = random.pick({1, 5, 8, 16, 64, 320});
    spec.heads_first = random.one_in(2);
    spec.gap = random.pick({0, 0, 8, 8, 8, 3});
    spec.indices = random.pick({DType::kInt32, DType::kInt64});
    spec.window = {random.pick({-1, -1, 3, 200}), random.pick({-1, 0, 0, 9})};
    spec.softcap = random.pick({0.0F, 0.0F, 5.0F});
    spec.sinks = random.one_in(3);
    spec.sharpness = random.pick({0.3F, 1.0F, 4.0F});
    spec.max_sms = random.pick({0, 0, 1, 3, 7});
    spec.seed = seed;
    expect_close(spec);
  }
}

TEST_P(Attend, AGraphFollowsLengthsAndPages) {
  for_each_kernel([](AttentionSpec spec) {
    for (const Cache cache : {Cache::kPageTable, Cache::kPageLists}) {
      spec.cache = cache;
      spec.ragged_queries = cache == Cache::kPageLists;
      spec.window = kCausal;
      spec.max_sms = cache == Cache::kPageTable ? 3 : 0;
      AttentionScene scene(GetParam(), spec);
      const auto replay = record(device_of(GetParam()), [&](Stream stream) {
        attention::attend(scene.args(), scene.workspace(), stream);
      });
      Requests requests = spec.requests;
      for (int turn = 0; turn < 2; ++turn) {
        std::rotate(requests.begin(), requests.begin() + 1, requests.end());
        for (Lengths& r : requests) r.keys = (r.keys + 97) % 301;
        scene.assign(requests);
        EXPECT_TRUE(scene.run(replay).is_close());
      }
      const auto bytes = scene.result_bytes();
      EXPECT_TRUE(scene.run(replay).result_bytes() == bytes) << spec;
    }
  });
}

TEST_P(Attend, IndicesOutOfRangeCauseNoStrayAccess) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  Random random(2);
  for_each_kernel([&](AttentionSpec spec) {
    for (int round = 0; round < 8; ++round) {
      spec.cache = kAllCaches[round % 4];
      spec.ragged_queries = round >= 4;
      spec.page = random.pick({4, 16});
      spec.indices = random.pick({DType::kInt32, DType::kInt64});
      AttentionScene scene(GetParam(), spec);
      for (const Array& vector : scene.integers()) {
        std::vector<std::int64_t> junk(vector.shape[0]);
        for (auto& x : junk)
          x = random.pick<std::int64_t>({random.between(-3, 8), random.between(0, 400), 0x7FFFFFFF,
                                         -0x7FFFFFFF - 1, kHuge, -kHuge - 1});
        vector.set_integers(junk);
        vector.memory->upload();
      }
      EXPECT_TRUE(scene.run().wrote_only_rows());
    }
  });
}

/// Every instance of Hopper's kernels, on so few SMs that each ring goes round and units are cut.
/// The calls are small enough for compute-sanitizer.
class Instances : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Instances, testing::Values(Target::kCudaAuto),
                         testing::PrintToStringParamName());

TEST_P(Instances, TakePieceAfterPiece) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const auto expect_close = [&](AttentionSpec spec) {
      spec.dtype = dtype;
      spec.cache = Cache::kPageTable;
      spec.page = dtype == DType::kBFloat16 ? 16 : 4;
      spec.window = kCausal;
      spec.max_sms = 2;
      EXPECT_TRUE(AttentionScene(GetParam(), spec).run().is_close());
    };
    const Requests decode{{1, 140}, {2, 900}, {1, 0}};
    for (const int width : {64, 128, 192, 256}) {
      expect_close(
          {{{100, 300}, {1, 0}, {110, 130}, {2, 9}}, 2, 1, width, width == 192 ? 128 : width});
      if (width != 192) expect_close({decode, 12, 1, width, width});
      if (width % 128 == 0)
        expect_close({.requests = decode,
                      .heads = 3,
                      .kv_heads = 1,
                      .width = width,
                      .value_width = width,
                      .fp8 = true});
    }
    for (const int heads : {8, 24})
      expect_close(AttentionSpec{{{1, 40}, {2, 400}, {1, 0}}}.mla(heads));
  }
}

}  // namespace
}  // namespace dropforge::test
