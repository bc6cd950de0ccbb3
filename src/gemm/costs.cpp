// The figures here are microseconds on an H200, fitted to sweeps over every shape and split.
#include "gemm/costs.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/clusters.h"

namespace dropforge::gemm {
namespace {

using ByShape = std::array<double, std::size(kTileShapes)>;

/// One step of one tile, on an SM of its own.
constexpr ByShape step_us(Path path) {
  switch (path) {
    case Path::kAiter: return {0.42, 0.44, 0.52, 0.68};
    case Path::kFolded: return {0.27, 0.27, 0.29, 0.35, 0.90};
    case Path::kFp8: return {0.25, 0.26, 0.29, 0.35, 0.98};
    case Path::kUpright: return {0, 0, 0, 0, 0.74};
    default: return {0.29, 0.30, 0.33, 0.37, 1.10};
  }
}

/// Starting a tile and storing it, and adding it up if it was split.
constexpr ByShape kEndsUs = {1.0, 1.0, 1.2, 1.8, 4.0};
constexpr double kUprightEndsUs = 1.7;
constexpr ByShape kSplitUs = {0.3, 0.35, 0.5, 0.9, 4.0};
constexpr double kRankUs = 0.03;
constexpr double kLaunchUs = 3;

constexpr double kSharedSmGain = 0.93;
constexpr double kPairGain = 0.975;

double estimate_us(Path path, int shape, const Schedule& s, int sms) {
  const auto [split, paired] = s.cluster;
  const int one_to_an_sm = resident_clusters(s.cluster.blocks(), 1, sms);
  if (one_to_an_sm == 0) return std::numeric_limits<double>::infinity();
  const std::int64_t turns = divide_up(s.jobs, one_to_an_sm);
  const std::int64_t waves =
      divide_up(s.jobs, resident_clusters(s.cluster.blocks(), s.shape.blocks_per_sm(), sms));
  const bool shares = turns > waves && path != Path::kAiter;  // Its helpers already fill the gaps.
  const double gain = paired ? kPairGain : shares ? kSharedSmGain : 1;
  const double ends = path == Path::kUpright ? kUprightEndsUs : kEndsUs.at(shape);
  const double sum = split == 1 ? 0 : kSplitUs.at(shape) + split * kRankUs;
  return static_cast<double>(turns * divide_up(s.steps, split)) * step_us(path).at(shape) * gain +
         static_cast<double>(waves) * (ends + sum);
}

Choice choose_one_launch(Path path, int tokens, Extent b, int sms) {
  Choice best{.us = std::numeric_limits<double>::infinity()};
  const int most_splits =
      static_cast<int>(std::min<std::int64_t>(kMaxSplit, divide_up(b.columns, kStep)));
  for (int shape = 0; shape < std::ssize(kTileShapes); ++shape) {
    const TileShape tile = kTileShapes[shape];
    if (!has_instance(path, tile)) continue;
    const auto weigh = [&](Cluster cluster) {
      const Schedule s(tile, cluster, tokens, b, sms);
      if (const double us = estimate_us(path, shape, s, sms); us < best.us)
        best = {.schedule = s, .us = us};
    };
    weigh({});
    if (path == Path::kUpright) {
      weigh({.paired = true});
    } else {
      for (int split = 2; split <= most_splits; ++split) weigh({.split = split});
    }
    if (tile.tokens >= tokens) break;
  }
  return best;
}

}  // namespace

Choice choose_schedule(Path path, int tokens, Extent b, int sms) {
  const Choice whole = choose_one_launch(path, tokens, b, sms);
  constexpr int kLargest = std::size(kTileShapes) - 1;
  if (path == Path::kUpright || !has_instance(path, kTileShapes[kLargest])) return whole;

  // Full waves of the largest tile take as many tokens as they hold, and a second launch the rest.
  const Schedule s(kTileShapes[kLargest], {}, tokens, b, sms);
  const int head_tiles = s.jobs / sms * sms / (s.jobs / s.token_tiles);
  const int head_tokens = head_tiles * s.shape.tokens;
  if (head_tokens == 0 || head_tokens >= tokens) return whole;
  const Schedule head(s.shape, {}, head_tokens, b, sms);
  Choice tail = choose_one_launch(path, tokens - head_tokens, b, sms);
  tail.schedule.first_token = head_tokens;
  const double us = estimate_us(path, kLargest, head, sms) + kLaunchUs + tail.us;
  return us < whole.us ? Choice{head, us, tail.schedule} : whole;
}

}  // namespace dropforge::gemm
