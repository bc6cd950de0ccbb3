// Runs a tile's tokens eight at a time. Highway includes this once per instruction set.
//
// Token by token, each element of the state costs four operations, a load and a store. A chunk
// reads the state it starts from with all its queries and keys, in one matrix product, and then
// writes all its updates in another: three operations for each element and token, on registers. In
// between, with w_s the key of token s as decayed up to token t,
//
//   u_t   = beta_t (v_t - S (carried_t k_t) - sum over s <  t of (w_s . k_t) u_s)
//   out_t =               S (carried_t q_t) + sum over s <= t of (w_s . q_t) u_s
//
// where carried_t is the decay since the chunk began. Decays are only ever multiplied, so they may
// be zero, or differ from key to key. The state lies as [K, rows] with lanes along the rows, so
// neither product sums across lanes.
#if defined(DROPFORGE_GDN_CPU_CHUNKED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DROPFORGE_GDN_CPU_CHUNKED_INL_H
#undef DROPFORGE_GDN_CPU_CHUNKED_INL_H
#else
#define DROPFORGE_GDN_CPU_CHUNKED_INL_H
#endif

#include "gdn/cpu/view_inl.h"

HWY_BEFORE_NAMESPACE();
namespace dropforge::gdn::cpu::HWY_NAMESPACE {

constexpr int kChunkTokens = 8;
constexpr int kCacheLineBytes = 64;

// The products take the rows a strip at a time, which stays in L1 between them. Their sums fill
// half of the vector registers.
constexpr int kStripVectors = 2;
constexpr int kStripRows = kStripVectors * kLanes;
constexpr int kBlock = kLanes == 16 ? 8 : 4;
static_assert(kMinTileRows % kStripRows == 0);

using Strip = Vector[kStripVectors];

/// sums[i] += scalar(i, j) * row(j), over j < steps.
template <class Scalar, class Row>
HWY_INLINE void accumulate(Strip (&sums)[kBlock], int steps, Scalar scalar, Row row) {
  for (int j = 0; j < steps; ++j) {
    Strip values;
    for (int v = 0; v < kStripVectors; ++v) values[v] = load(row(j) + v * kLanes);
    for (int i = 0; i < kBlock; ++i) {
      const Vector factor = splat(scalar(i, j));
      for (int v = 0; v < kStripVectors; ++v)
        sums[i][v] = hn::MulAdd(factor, values[v], sums[i][v]);
    }
  }
}

/// Tokens lie pages apart, which the processor's own prefetcher does not follow. And a burst of
/// hints stalls as loads would, so the next chunk's are handed out a few at a time, between
/// products.
class Prefetcher {
 public:
  void clear() { next_ = count_ = 0; }
  void add(const Line line) {
    for (int at = 0; at < line.size * dtype_size(line.dtype); at += kCacheLineBytes) {
      lines_[count_++] = static_cast<const std::byte*>(line.data) + at;
    }
  }
  HWY_INLINE void hint() {
    if (next_ < count_) __builtin_prefetch(lines_[next_++]);
  }

 private:
  const void*
      lines_[kChunkTokens * 2 * (kMaxHeadSize + kMaxTileRows) * sizeof(float) / kCacheLineBytes];
  int count_ = 0;
  int next_ = 0;
};

class ChunkedTile {
 public:
  ChunkedTile(const Params& p, const Tile& tile) : p_(p), tile_(tile), view_(p, tile_) {
    restart();
  }

  /// Takes up the initial state.
  void restart() {
    for (int key = 0; key < std::min(p_.key_size + kBlock, kMaxHeadSize); ++key) {
      std::fill_n(state_[key], kMaxTileRows, 0.0F);
    }
    if (tile_.sequence.slots.source != kNoSlot) read_state(tile_.sequence.slots.source);
  }

  void advance(int first, int count) {
    std::fill_n(carried_, p_.key_size, 1.0);
    for (int t = 0; t < count; ++t) {
      view_.fetch(first + t, tokens_[t]);
      relate(t);
    }
    for (int key = 0; key < p_.key_size; ++key) {
      remainder_[key] = static_cast<float>(carried_[key] - rounded_[key]);
    }
    prefetcher_.clear();
    for (int t = 0; t < std::min(tile_.sequence.end - first - count, kChunkTokens); ++t) {
      for (const Line& line : view_.lines(first + count + t)) prefetcher_.add(line);
    }
    for (int row = 0; row < tile_.rows; row += kStripRows) {
      Strip readings[2 * kChunkTokens];
      probe(row, count, readings);
      solve(row, count, readings);
      update(row, count);
    }
    for (int t = 0; t < count; ++t) view_.deliver(first + t, tokens_[t]);
  }

  void save(const Pool& pool, std::int64_t slot) const {
    if (slot != kNoSlot) write_state(pool, slot);
  }

 private:
  // A line more than a power of two, so that a column spreads over the cache's sets.
  static constexpr int kPad = kCacheLineBytes / sizeof(float);
  using Keys = float[kMaxHeadSize + kPad];

  /// Everything about token t that needs no state.
  void relate(int t) {
    const Token& token = tokens_[t];
    for (int s = 0; s < t; ++s) {
      Vector with_k = hn::Zero(kTag);
      Vector with_q = hn::Zero(kTag);
      for (int i = 0; i < p_.key_size; i += kLanes) {
        const Vector w = hn::Mul(load(written_[s] + i), load(token.decay + i));
        store(w, written_[s] + i);
        with_k = hn::MulAdd(w, load(token.k + i), with_k);
        with_q = hn::MulAdd(w, load(token.q + i), with_q);
      }
      overlap_[t][s] = total(with_k);
      score_[t][s] = total(with_q);
    }
    score_[t][t] = dot(token.k, token.q, p_.key_size);
    for (int key = 0; key < p_.key_size; ++key) {
      carried_[key] *= token.decay[key];
      rounded_[key] = static_cast<float>(carried_[key]);
    }
    for (int i = 0; i < p_.key_size; i += kLanes) {
      store(load(token.k + i), written_[t] + i);
      store(hn::Mul(load(rounded_ + i), load(token.k + i)), probes_[2 * t] + i);
      store(hn::Mul(load(rounded_ + i), load(token.q + i)), probes_[2 * t + 1] + i);
    }
  }

  void probe(int row, int count, Strip* readings) {
    for (int first = 0; first < 2 * count; first += kBlock) {
      Strip sums[kBlock];
      for (Strip& sum : sums) std::fill_n(sum, kStripVectors, hn::Zero(kTag));
      accumulate(
          sums, p_.key_size, [&](int i, int key) { return probes_[first + i][key]; },
          [&](int key) {
            if (key % 2 == 0) prefetcher_.hint();
            return state_[key] + row;
          });
      for (int i = 0; i < kBlock; ++i) {
        for (int v = 0; v < kStripVectors; ++v) readings[first + i][v] = sums[i][v];
      }
    }
  }

  void solve(int row, int count, const Strip* readings) {
    const bool recalls = p_.update_rule == UpdateRule::kDelta;
    for (int t = 0; t < count; ++t) {
      for (int v = 0; v < kStripVectors; ++v) {
        const int at = row + v * kLanes;
        Vector recalled = readings[2 * t][v];
        Vector out = readings[2 * t + 1][v];
        for (int s = 0; s < t; ++s) {
          const Vector earlier = load(tokens_[s].v + at);
          recalled = hn::MulAdd(splat(overlap_[t][s]), earlier, recalled);
          out = hn::MulAdd(splat(score_[t][s]), earlier, out);
        }
        Token& token = tokens_[t];
        const Vector value = load(token.v + at);
        const Vector u = hn::Mul(splat(token.beta), recalls ? hn::Sub(value, recalled) : value);
        store(u, token.v + at);
        store(hn::MulAdd(splat(score_[t][t]), u, out), token.out + at);
      }
    }
  }

  /// A product of floats near 1 always rounds the same way, and a long memory would add that up. So
  /// the decay is applied in two parts.
  void update(int row, int count) {
    for (int first = 0; first < p_.key_size; first += kBlock) {
      const auto cell = [&](int i, int v) { return state_[first + i] + row + v * kLanes; };
      Strip sums[kBlock];
      for (int i = 0; i < kBlock; ++i) {
        for (int v = 0; v < kStripVectors; ++v) {
          sums[i][v] = hn::Mul(splat(remainder_[first + i]), load(cell(i, v)));
        }
      }
      accumulate(
          sums, count, [&](int i, int t) { return written_[t][first + i]; },
          [&](int t) { return tokens_[t].v + row; });
      for (int i = 0; i < kBlock; ++i) {
        for (int v = 0; v < kStripVectors; ++v) {
          store(hn::MulAdd(splat(rounded_[first + i]), load(cell(i, v)), sums[i][v]), cell(i, v));
        }
      }
    }
  }

  // Both follow the pool's contiguous axis.
  void read_state(std::int64_t slot) {
    if (p_.source.key_stride != 1) {
      for (int key = 0; key < p_.key_size; ++key) {
        read(view_.state_column(p_.source, slot, key), state_[key]);
      }
      return;
    }
    Keys line;
    for (int row = 0; row < tile_.rows; ++row) {
      read(view_.state_row(p_.source, slot, row), line);
      for (int key = 0; key < p_.key_size; ++key) state_[key][row] = line[key];
    }
  }

  void write_state(const Pool& pool, std::int64_t slot) const {
    if (pool.key_stride != 1) {
      for (int key = 0; key < p_.key_size; ++key) {
        write(state_[key], view_.state_column(pool, slot, key));
      }
      return;
    }
    Keys line;
    for (int row = 0; row < tile_.rows; ++row) {
      for (int key = 0; key < p_.key_size; ++key) line[key] = state_[key][row];
      write(line, view_.state_row(pool, slot, row));
    }
  }

  const Params& p_;
  const Tile tile_;
  const TileView view_;
  Prefetcher prefetcher_;
  Token tokens_[kChunkTokens];
  float overlap_[kChunkTokens][kChunkTokens];  ///< w_s . k_t
  float score_[kChunkTokens][kChunkTokens];    ///< w_s . q_t
  double carried_[kMaxHeadSize];
  HWY_ALIGN Keys rounded_ = {};  ///< carried_ is rounded_ + remainder_
  HWY_ALIGN Keys remainder_ = {};
  HWY_ALIGN Keys written_[kChunkTokens] = {};     ///< w_s
  HWY_ALIGN Keys probes_[2 * kChunkTokens] = {};  ///< carried_t k_t and carried_t q_t, by turns
  HWY_ALIGN float state_[kMaxHeadSize][kMaxTileRows + kPad];
};

}  // namespace dropforge::gdn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
