// Version 1 of the packed form of FP4 weights. Stored bytes depend on everything in this file.
//
// A matrix is cut into tiles of 128 rows and 128 columns, padded with zero bytes, and stored one
// row of tiles after another. A tile is one bulk copy. It holds four pieces of 64 x 64: the upper
// two from left to right, then the lower two. A piece is 16 bytes of codes for each thread of a
// warpgroup, which are that thread's wgmma fragments, and then the scales of each quad of threads.
#pragma once

#include <cstdint>

#include "dropforge/quantized.h"

namespace dropforge::gemm::tiles {

constexpr int kSide = 128;
constexpr int kPieceSide = 64;
constexpr int kPieceCodeBytes = kPieceSide * kPieceSide / 2;
constexpr int kPieceWords = kPieceCodeBytes / 4;
constexpr int kWordSlots = 8;

/// A row folds if no block with a code that is not zero has a scale byte this far below its peak,
/// which is the greatest such byte. Each value is then a normal E4M3 number times the row's factor.
constexpr int kFoldSpan = 12;

constexpr int block_size(Format format) { return format == Format::kNvfp4 ? 16 : 32; }

/// A quad's scales: for each block of the piece, that of its row g and that of its row g + 8.
constexpr int quad_scale_bytes(Format format) { return 2 * kPieceSide / block_size(format); }
constexpr int piece_bytes(Format format) { return kPieceCodeBytes + 32 * quad_scale_bytes(format); }
constexpr int tile_bytes(Format format) { return 4 * piece_bytes(format); }

/// Tiles along an axis of `size` elements.
constexpr std::int64_t count(std::int64_t size) { return (size + kSide - 1) / kSide; }

constexpr std::int64_t matrix_bytes(Format format, std::int64_t rows, std::int64_t columns) {
  return count(rows) * count(columns) * tile_bytes(format);
}

/// The first byte of the piece that holds an element.
constexpr std::int64_t piece_at(Format format, int columns, int row, int column) {
  const std::int64_t tile = row / kSide * count(columns) + column / kSide;
  return (4 * tile + row / kPieceSide % 2 * 2 + column / kPieceSide % 2) * piece_bytes(format);
}

/// The byte of a piece that holds the scale of its element (row, column).
constexpr int scale_at(Format format, int row, int column) {
  const int quad = row / 16 * 8 + row % 8;
  return kPieceCodeBytes + quad * quad_scale_bytes(format) + column / block_size(format) * 2 +
         row / 8 % 2;
}

struct Element {
  int row;
  int column;
};

/// One of the eight codes in one of a piece's words.
struct Slot {
  int word;
  int slot;
};

// For 16-bit tensor cores a word is one step of 16 columns, and slots 2 i and 2 i + 1 are the
// halves of fragment register i. Folded, a word is one row's share of a step of 32 columns, and its
// slots are the bytes of two registers.

constexpr Element element_in(bool folded, Slot at) {
  const auto [word, slot] = at;
  const int row = word / 128 * 16 + word / 16 % 8;
  const int lane = word / 4 % 4;  // in its quad
  if (folded) return {row + word % 2 * 8, word / 2 % 2 * 32 + slot / 4 * 16 + lane * 4 + slot % 4};
  return {row + slot / 2 % 2 * 8, word % 4 * 16 + slot / 4 * 8 + lane * 2 + slot % 2};
}

constexpr Slot slot_of(bool folded, Element at) {
  const auto [row, k] = at;
  const int first = row / 16 * 128 + row % 8 * 16;
  const int lower = row / 8 % 2;
  if (folded) return {first + k / 4 % 4 * 4 + k / 32 * 2 + lower, k / 16 % 2 * 4 + k % 4};
  return {first + k / 2 % 4 * 4 + k / 16, k / 8 % 2 * 4 + lower * 2 + k % 2};
}

/// Where in its word a slot keeps bit `bit` of its code. widen.cuh shows why.
constexpr int bit_at(bool folded, int slot, int bit) {
  if (folded) return bit < 3 ? 4 * slot + bit : slot % 4 * 8 + (slot < 4 ? 7 : 3);
  const int half = slot % 2 * 16;
  if (slot / 2 == 3) return half + (0x1043 >> 4 * bit & 15);
  return (half + (bit < 3 ? 6 + bit : 15) + slot / 2 * 3) % 32;
}

constexpr std::uint32_t deposit(bool folded, int slot, std::uint32_t code) {
  std::uint32_t word = 0;
  for (int bit = 0; bit < 4; ++bit) word |= (code >> bit & 1) << bit_at(folded, slot, bit);
  return word;
}

constexpr std::uint32_t extract(bool folded, int slot, std::uint32_t word) {
  std::uint32_t code = 0;
  for (int bit = 0; bit < 4; ++bit) code |= (word >> bit_at(folded, slot, bit) & 1) << bit;
  return code;
}

}  // namespace dropforge::gemm::tiles
