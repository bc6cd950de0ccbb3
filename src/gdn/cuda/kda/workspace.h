// What the kernels of per-key prefill leave for one another. A chunk is up to 64 tokens, and ends
// early at a checkpoint. Its operands lie by token, so a short chunk takes only its own rows.
#pragma once

#include <cstdint>

#include "gdn/schedule.h"
#include "gdn/workspace.h"

namespace dropforge::gdn::cuda::kda {

struct alignas(8) Chunk {
  int first;
  int count;
};

/// A span of tokens, which the chain runs once for each value head.
struct alignas(16) Job {
  Sequence span;
  int sequence;
  int first_chunk;
  JobKind kind;  ///< whole, a half, or padding
};

struct Counts {
  int chunks;
  int jobs;
};

/// Where each operand begins in a token's row, for one value head. D(s, t] is the product of the
/// decays of the tokens after s and up to t; q and k are normalised.
namespace column {
constexpr int kRecall = 0;                      ///< k D(start, t]
constexpr int kRead = kTunedHeadSize;           ///< q D(start, t]
constexpr int kWrite = 2 * kTunedHeadSize;      ///< k beta D(t, end]
constexpr int kTriangles = 3 * kTunedHeadSize;  ///< the first kCorner columns of each triangle
}  // namespace column

/// The two lower triangles of a chunk, in the order in which they share a row.
enum class Lower : std::uint8_t {
  kScores,   ///< P
  kInverse,  ///< (I + M)^-1 - I
};

constexpr int kCorner = kChunk / 2;
constexpr int kCornerColumns = 2 * kCorner;
constexpr int kRowColumns = column::kTriangles + kCornerColumns;

/// Only a chunk's tokens from kCorner on have more columns of the triangles. They are at most half
/// of its tokens, so from this row on they stay clear of the next chunk's.
DROPFORGE_HOST_DEVICE int first_corner_row(int first_token) { return first_token / 2; }
DROPFORGE_HOST_DEVICE int corner_rows(int tokens) { return tokens / 2 + 1; }

/// The parts of the workspace. They hold the value heads of one pass.
struct Board {
  Counts* counts;
  int* tickets;  ///< how many the chain has drawn in this pass
  Chunk* chunks;
  Job* jobs;               ///< longest first
  std::uint16_t* rows;     ///< [heads, tokens, kRowColumns]
  std::uint16_t* corners;  ///< [heads, corner_rows, kCornerColumns]
  float* decays;           ///< [chunks, heads, K]: D(start, end]
};

/// The value heads that go through the workspace together.
struct Pass {
  int first_head;
  int heads;
};

}  // namespace dropforge::gdn::cuda::kda
