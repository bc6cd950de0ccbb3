// How many clusters a Hopper card holds at once.
#pragma once

#include <initializer_list>

namespace dropforge {

/// A cluster's blocks share a GPC, and GPCs differ in size. These sizes account for which launches
/// fit an H200 at once; other cards are taken to be in proportion.
constexpr int resident_clusters(int blocks, int blocks_per_sm, int sms) {
  if (blocks > sms) return 0;
  if (blocks <= 2) return sms * blocks_per_sm / blocks;
  int clusters = 0;
  for (const int gpc : {18, 18, 16, 16, 16, 16, 16, 8}) clusters += gpc * blocks_per_sm / blocks;
  return clusters * sms / 132;
}

}  // namespace dropforge
