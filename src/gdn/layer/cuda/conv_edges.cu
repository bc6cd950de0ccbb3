// All that the convolution does with sequences: their first tokens, their histories, and padding.
//
// A thread owns a few channels of one sequence, so it alone reads and writes their part of a slot.
// It takes any width, dtypes and strides. Short sequences need no other kernel.

#include <algorithm>

#include "gdn/cuda/addressing.cuh"
#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/cuda/sheets.cuh"
#include "gdn/layer/history.h"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 2;  ///< of a thread, kThreads apart
constexpr int kShortTokens = 8;

/// A thread's channels, as history.h asks for them.
template <int kWidth>
class Channels {
 public:
  using Histories = float[kWidth - 1][kChannels][kThreads];

  __device__ Channels(const ConvParams& p, Histories& histories) : p_(p), histories_(histories) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias_[c] = load_bits(p.bias, source(c));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) taps_[i][c] = load_bits(p.weight, source(c), tap_column(i));
    }
  }

  __device__ static int channel(int c) {
    return (blockIdx.x * kChannels + c) * kThreads + threadIdx.x;
  }

  __device__ void open(const Sheets& x, const Sheets& history) {
    x_ = x;
    uint32_t bits[kWidth - 1][kChannels];
    for_each<kWidth - 1>(p_.width - 1, [&](int i, int c) {
      bits[i][c] = load_bits(history, source(c), p_.width - 2 - i);
    });
    for_each<kWidth - 1>(p_.width - 1, [&](int i, int c) {
      histories_[i][c][threadIdx.x] = widen(bits[i][c], history.dtype);
    });
  }

  __device__ void copy(int position, const Sheets& to, int column) const {
    float values[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values[c] = input(position, c);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) put(to, column, c, values[c]);
  }

  __device__ void convolve(const Window& window, const Sheets& out, int token) const {
    float sums[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = widen(bias_[c], p_.bias.dtype);
    for_each<kWidth>(p_.width, [&](int i, int c) {
      sums[c] = fmaf(widen(taps_[i][c], p_.weight.dtype), input(window.at[i], c), sums[c]);
    });
#pragma unroll
    for (int c = 0; c < kChannels; ++c) put(out, token, c, activate(p_.activation, sums[c]));
  }

  __device__ void zero(const Sheets& out, int token) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) put(out, token, c, 0.0F);
  }

  /// The steps above wait for one input at a time, so these are sent for together.
  __device__ void prefetch(const Sheets& x, int token) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(x.skip(x.at(source(c), token)).data));
    }
  }

 private:
  template <int kMost, class Body>
  __device__ static void for_each(int count, Body body) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i >= count) break;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) body(i, c);
    }
  }

  /// Threads past the last channel read that one, and store nothing.
  __device__ int source(int c) const { return min(channel(c), p_.channels - 1); }
  __device__ int tap_column(int i) const { return max(p_.width - 1 - i, 0); }

  __device__ float input(int position, int c) const {
    return position < 0 ? histories_[-1 - position][c][threadIdx.x] : load(x_, source(c), position);
  }

  __device__ void put(const Sheets& to, int column, int c, float value) const {
    if (channel(c) < p_.channels) store(to, channel(c), column, value);
  }

  const ConvParams& p_;
  Histories& histories_;  ///< the newest input first
  Sheets x_;
  uint32_t bias_[kChannels];
  uint32_t taps_[kWidth][kChannels];  ///< likewise
};

/// Block x takes a group of channels; block y takes spans y, y + gridDim.y, ...
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    edges_kernel(const __grid_constant__ Params batch, const __grid_constant__ ConvParams p,
                 const int reach) {
  __shared__ typename Channels<kWidth>::Histories histories;
  hint_sequences(batch, blockIdx.y);
  await_previous_kernel();

  Channels<kWidth> channels(p, histories);
  SpanCursor cursor;
  for (int n = blockIdx.y; n < span_count(batch); n += gridDim.y) {
    const ConvSequence sequence(batch, p, n, cursor.seek(batch, n, threadIdx.x % kWarpSize));
    const int tokens = sequence.live_tokens();
    for (int i = 0; i < min(tokens, kShortTokens); ++i) {
      channels.prefetch(sequence.x(),
                        i < kShortTokens / 2 ? i : tokens - 1 - (i - kShortTokens / 2));
    }
    sequence.save_histories(channels);
    sequence.write_outputs(channels, reach);
  }
}

}  // namespace

void launch_conv(const Params& batch, const ConvParams& p, const DeviceFacts& device,
                 Stream stream) {
  // Every block reads all the offsets before its last span, so their number is capped.
  constexpr int kMaxSpansAtOnce = 1024;
  if (span_count(batch) == 0) return;
  const bool packed = batch.offsets.data != nullptr;
  const int length = packed ? batch.tokens : batch.uniform_length;
  const bool has_body = length > kShortTokens && p.x.data != p.out.data && !has_drafts(batch);
  if (has_body) launch_conv_body(p, packed ? 1 : batch.sequences, length, device, stream);

  const auto kernel =
      p.width <= kTunedConvWidth ? edges_kernel<kTunedConvWidth> : edges_kernel<kMaxConvWidth>;
  const dim3 grid(ceil_div(p.channels, kThreads * kChannels),
                  std::min(span_count(batch), kMaxSpansAtOnce));
  const int reach = has_body ? p.width - 1 : length;
  launch("gdn: the convolution's edge kernel", kernel, {grid, kThreads}, device, stream, batch, p,
         reach);
}

}  // namespace dropforge::gdn::cuda
