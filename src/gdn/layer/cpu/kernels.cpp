// The convolution and the norm, in fp32. Highway compiles this file once per instruction set.
#include "gdn/layer/cpu/kernels.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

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

HWY_INLINE Line column_of(const Sheets& sheet, int column, int first, int count) {
  return line_at(sheet.data, sheet.dtype, sheet.at(first, column), sheet.channel_stride, count);
}

/// Reads a line, and clears the rest of its last vector.
void fill(const Line& line, Row& row) {
  store(hn::Zero(kTag), row.at + (line.size - 1) / kLanes * kLanes);
  read(line, row.at);
}

/// Neighbouring channels, as history.h asks for them.
class Channels {
 public:
  Channels(const ConvParams& p, int first, int count) : p_(p), first_(first), count_(count) {
    for (int i = 0; i < p.width; ++i) fill(column(p.weight, p.width - 1 - i), taps_[i]);
    if (p.bias.data != nullptr) fill(column(p.bias, 0), bias_);
  }

  void open(const Sheets& x, const Sheets& history) {
    x_ = x;
    held_.fill(kNothing);
    for (int i = 0; i < p_.width - 1; ++i) {
      Row& row = history_[p_.width - 2 - i];
      if (history.data == nullptr) {
        row = {};
      } else {
        fill(column(history, i), row);
      }
    }
  }

  void copy(int position, const Sheets& to, int to_column) {
    write(input(position, {}), column(to, to_column));
  }

  void convolve(const Window& window, const Sheets& out, int token) {
    std::array<const float*, kMaxConvWidth> inputs;
    const int width = p_.width;
    for (int i = 0; i < width; ++i) inputs[i] = input(window.at[i], std::span(window.at, width));
    Row result;
    for (int c = 0; c < count_; c += kLanes) {
      Vector sum = load(bias_.at + c);
      for (int i = 0; i < width; ++i)
        sum = hn::MulAdd(load(taps_[i].at + c), load(inputs[i] + c), sum);
      store(activate(p_.activation, sum), result.at + c);
    }
    write(result.at, column(out, token));
  }

  void zero(const Sheets& out, int token) const {
    static constexpr Row kZeros{};
    write(kZeros.at, column(out, token));
  }

 private:
  static constexpr int kNothing = -1;
  static constexpr int kTokensAhead = 4;

  [[nodiscard]] Line column(const Sheets& sheet, int i) const {
    return column_of(sheet, i, first_, count_);
  }

  /// The widened input at a position. Making room for it spares those `in_use`.
  const float* input(int position, std::span<const int> in_use) {
    if (position < 0) return history_[-1 - position].at;
    const std::span held(held_.data(), p_.width);
    auto place = std::ranges::find(held, position);
    if (place == held.end()) {
      place = std::ranges::find_if(held, [&](int other) {
        return other == kNothing || std::ranges::find(in_use, other) == in_use.end();
      });
      *place = position;
      fill(column(x_, position), tokens_[place - held.begin()]);
      if (position >= kTokensAhead) prefetch(column(x_, position - kTokensAhead));
    }
    return tokens_[place - held.begin()].at;
  }

  /// Tokens lie pages apart, where the processor does not look ahead by itself.
  static void prefetch(const Line& line) {
    constexpr int kLineBytes = 64;
    if (line.stride != 1) return;
    for (int at = 0; at < line.size * dtype_size(line.dtype); at += kLineBytes) {
      __builtin_prefetch(static_cast<const std::byte*>(line.data) + at);
    }
  }

  const ConvParams& p_;
  int first_;
  int count_;
  Sheets x_;
  std::array<int, kMaxConvWidth> held_{};  ///< the position in each of tokens_
  Row bias_{};
  std::array<Row, kMaxConvWidth> taps_;         ///< the newest input's first
  std::array<Row, kMaxConvWidth - 1> history_;  ///< likewise
  std::array<Row, kMaxConvWidth> tokens_;
};

}  // namespace

void convolve_channels(const Params& batch, const ConvParams& p, int first, int count) {
  Channels channels(p, first, count);
  int begin = std::max(offset_at(batch, 0), 0);
  for (int n = 0; n < span_count(batch); ++n) {
    const ConvSequence sequence(batch, p, n, sequence_at(batch, n, begin));
    sequence.save_histories(channels);
    sequence.write_outputs(channels, batch.tokens);
    if (n < batch.sequences) begin = std::max(begin, offset_at(batch, n + 1));
  }
}

void normalise_rows(const NormParams& p, std::int64_t first_row, std::int64_t count) {
  Row x, z, weight;
  const bool fits = p.size <= kPiece;
  if (fits) fill(column_of(p.weight, 0, 0, p.size), weight);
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
        fill(column_of(p.weight, 0, at, out.size), weight);
      }
      fill(piece(p.z, at), z);
      for (int i = 0; i < out.size; i += kLanes) {
        const Vector gain = hn::Mul(load(weight.at + i), activate(p.activation, load(z.at + i)));
        const Vector y = hn::Mul(hn::Mul(load(x.at + i), factor), gain);
        store(squares == 0.0F ? hn::Zero(kTag) : y, z.at + i);
      }
      write(z.at, out);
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
#pragma omp parallel for schedule(static) if (1.0 * p.rows * p.size >= kThreadedWork)
  for (std::int64_t first = 0; first < p.rows; first += kRowsAtOnce) {
    kernel(p, first, std::min(kRowsAtOnce, p.rows - first));
  }
}

}  // namespace dropforge::gdn::cpu
#endif
