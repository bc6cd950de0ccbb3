// The convolution and the norm, in fp32. Highway compiles this file once per instruction set.
#include "gdn/layer/cpu/kernels.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "gdn/cpu/gates.h"
#include "gdn/cpu/tile.h"
#include "gdn/layer/history.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gdn/layer/cpu/kernels.cpp"
#include <hwy/foreach_target.h>

#include "gdn/cpu/view_inl.h"
// Only after foreach_target.h.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace dropforge::gdn::cpu::HWY_NAMESPACE {
namespace {

/// Channels that a thread takes at once. Their taps and inputs then fit the L1.
constexpr int kPiece = 512;

/// What lies past a row's last element is computed with the rest, and never stored.
struct Row {
  HWY_ALIGN float at[kPiece];
};

HWY_INLINE Vector activate(Activation activation, Vector x) {
  if (activation == Activation::kNone) return x;
  // Exp needs a bounded argument, and drops a NaN.
  const Vector power = hn::Exp(kTag, hn::Min(hn::Neg(x), splat(88.0F)));
  const Vector one = hn::IfThenElse(hn::Eq(x, x), splat(1.0F), x);
  return hn::Div(activation == Activation::kSilu ? x : one, hn::Add(splat(1.0F), power));
}

HWY_INLINE Line line_of(const Sheets& sheet, int first, int count) {
  return {sheet.at(first), sheet.dtype, sheet.channel_bytes / sheet.element_bytes, count};
}

/// Reads a line, and clears the rest of its last vector.
void fill(const Line& line, Row& row) {
  store(hn::Zero(kTag), row.at + (line.size - 1) / kLanes * kLanes);
  read(line, row.at);
}

/// The compiler needs to see a stride of 1 to store whole vectors.
void drain(const Row& row, const Line& line) {
  if (line.stride == 1) return write(row.at, {line.data, line.dtype, 1, line.size});
  write(row.at, line);
}

/// Neighbouring channels, as history.h asks for them.
class Channels {
 public:
  Channels(const ConvParams& p, int first, int count) : p_(p), first_(first), count_(count) {
    for (int i = 0; i < width(); ++i) {
      fill(line(p.weight.from(0, width() - 1 - i)), taps_[i]);
      window_[i] = &inputs_[i];
    }
    if (p.bias.exists()) fill(line(p.bias), bias_);
  }

  [[nodiscard]] int width() const { return p_.width; }

  template <class Body>
  void for_history(Body body) const {
    for (int i = 0; i < width() - 1; ++i) body(i);
  }

  void recall(int i, const Sheets& from) {
    if (from.exists()) return fill(line(from), *window_[i]);
    *window_[i] = {};
  }

  void step(const Sheets& x, const Sheets& out) {
    const int taps = width();
    std::rotate(window_.begin(), window_.begin() + taps - 1, window_.begin() + taps);
    fill(line(x), *window_[0]);
    prefetch(x.from(0, kTokensAhead));
    prefetch(out.from(0, kTokensAhead));
    Row result;
    for (int c = 0; c < count_; c += kLanes) {
      Vector sum = load(bias_.at + c);
      for (int i = 0; i < taps; ++i)
        sum = hn::MulAdd(load(taps_[i].at + c), load(window_[i]->at + c), sum);
      store(activate(p_.activation, sum), result.at + c);
    }
    drain(result, line(out));
  }

  void save(int count, const Sheets& to) const {
    for (int i = 0; i < count; ++i) drain(*window_[i], line(to.from(0, count - 1 - i)));
  }

  void zero(const Sheets& out) const {
    static constexpr Row kZeros{};
    drain(kZeros, line(out));
  }

 private:
  static constexpr int kTokensAhead = 4;

  [[nodiscard]] Line line(const Sheets& sheet) const { return line_of(sheet, first_, count_); }

  /// Tokens lie pages apart, where the processor does not look ahead by itself.
  void prefetch(const Sheets& token) const {
    constexpr int kLineBytes = 64;
    if (token.channel_bytes != token.element_bytes) return;
    for (int at = 0; at < count_ * token.element_bytes; at += kLineBytes) {
      __builtin_prefetch(token.at(first_) + at, 0, 2);  // In the L1 they would share a few sets.
    }
  }

  const ConvParams& p_;
  int first_;
  int count_;
  std::array<Row*, kMaxConvWidth> window_{};  ///< of inputs_, the latest first
  Row bias_{};
  std::array<Row, kMaxConvWidth> taps_;  ///< in the window's order
  std::array<Row, kMaxConvWidth> inputs_;
};

}  // namespace

void convolve_channels(const Params& batch, const ConvParams& p, int first, int count) {
  Channels channels(p, first, count);
  int begin = std::max(offset_at(batch, 0), 0);
  for (int n = 0; n < span_count(batch); ++n) {
    ConvSequence(batch, p, n, sequence_at(batch, n, begin)).run(channels, batch.tokens);
    if (n < batch.sequences) begin = std::max(begin, offset_at(batch, n + 1));
  }
}

void normalise_rows(const NormParams& p, std::int64_t first_row, std::int64_t count) {
  Row x, z, weight;
  const bool fits = p.size <= kPiece;
  if (fits) fill(line_of(p.weight, 0, p.size), weight);
  for (std::int64_t row = first_row; row < first_row + count; ++row) {
    const std::int64_t token = row / p.heads;
    const std::int64_t head = row % p.heads;
    const auto piece = [&](const Rows& rows, std::int64_t at) {
      const std::int64_t start = token * rows.token_stride + head * rows.head_stride + at;
      return line_at(rows.data, p.dtype, start, 1, std::min<std::int64_t>(p.size - at, kPiece));
    };
    float squares = 0.0F;
    for (std::int64_t at = 0; at < p.size; at += kPiece) {
      const Line line = piece(p.x, at);
      fill(line, x);
      squares += dot(x.at, x.at, line.size);
    }
    const Vector factor = splat(1.0F / std::sqrt(squares / p.size + p.eps));
    for (std::int64_t at = 0; at < p.size; at += kPiece) {
      const Line out = piece(p.out, at);
      if (!fits) {
        fill(piece(p.x, at), x);
        fill(line_of(p.weight, at, out.size), weight);
      }
      fill(piece(p.z, at), z);
      for (int i = 0; i < out.size; i += kLanes) {
        const Vector gain = hn::Mul(load(weight.at + i), activate(p.activation, load(z.at + i)));
        const Vector y = hn::Mul(hn::Mul(load(x.at + i), factor), gain);
        store(squares == 0.0F ? hn::Zero(kTag) : y, z.at + i);
      }
      drain(z, out);
    }
  }
}

}  // namespace dropforge::gdn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropforge::gdn::cpu {
namespace {

// Fewer elements than this are done sooner than a second thread is woken.
constexpr double kThreadedWork = 1 << 13;

}  // namespace

void convolve(const Params& batch, const ConvParams& p, Isa isa) {
  constexpr int kLeastPiece = 64;
  const auto kernel = DROPFORGE_SIMD_COPY(isa, convolve_channels);
  int piece = HWY_STATIC_DISPATCH(kPiece);
  while (piece > kLeastPiece && p.channels / piece < omp_get_max_threads()) piece /= 2;
#pragma omp parallel for schedule(dynamic) if (1.0 * batch.tokens * p.channels >= kThreadedWork)
  for (std::int64_t first = 0; first < p.channels; first += piece) {
    kernel(batch, p, first, std::min<std::int64_t>(piece, p.channels - first));
  }
}

void normalise(const NormParams& p, Isa isa) {
  constexpr std::int64_t kRowsAtOnce = 64;
  const auto kernel = DROPFORGE_SIMD_COPY(isa, normalise_rows);
  const std::int64_t rows = std::int64_t{p.tokens} * p.heads;
#pragma omp parallel for schedule(static) if (1.0 * rows * p.size >= kThreadedWork)
  for (std::int64_t first = 0; first < rows; first += kRowsAtOnce) {
    kernel(p, first, std::min(kRowsAtOnce, rows - first));
  }
}

}  // namespace dropforge::gdn::cpu
#endif
