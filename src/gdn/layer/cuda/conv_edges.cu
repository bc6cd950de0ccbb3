// All that the convolution does with sequences: their first tokens, their histories, and padding.
//
// A thread owns a few channels of one sequence, so it alone reads and writes their part of a slot.
// Short sequences need no other kernel. Finding a sequence costs as many instructions as convolving
// a token, so the usual width and dtype have instances of their own, with more channels a thread.

#include <algorithm>

#include "gdn/cuda/addressing.cuh"
#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/cuda/sheets.cuh"
#include "gdn/layer/history.h"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 128;

/// W is 4, and every tensor has this dtype.
template <DType kDType>
struct Usual {
  static constexpr int kChannels = 4;
  static constexpr int kResidentBlocks = 6;
  static constexpr int kMaxWidth = kTunedConvWidth;
  __device__ static int width(const ConvParams& /*unused*/) { return kMaxWidth; }
  __device__ static DType dtype(const Sheets& /*unused*/) { return kDType; }
  __device__ static int bytes(const Sheets& /*unused*/) { return 2; }
};

struct General {
  static constexpr int kChannels = 2;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMaxWidth = kMaxConvWidth;
  __device__ static int width(const ConvParams& p) { return p.width; }
  __device__ static DType dtype(const Sheets& sheet) { return sheet.dtype; }
  __device__ static int bytes(const Sheets& sheet) { return sheet.element_bytes; }
};

/// A thread's channels, kThreads apart, as history.h asks for them.
template <class Form>
class Channels {
 public:
  __device__ explicit Channels(const ConvParams& p)
      : p_(p), first_(blockIdx.x * Form::kChannels * kThreads + threadIdx.x) {}

  __device__ void hint(const Sheets& column) const {
    for_channels(column, [](int, const std::byte* at, bool exists) {
      if (exists) hint_l2(at);
    });
  }

  __device__ void load_filter() {
    read(p_.bias, bias_);
    for_window(width(), [&](int i) { read(p_.weight.from(0, width() - 1 - i), taps_[i]); });
  }

  __device__ int width() const { return Form::width(p_); }

  template <class Body>
  __device__ void for_history(Body body) const {
    for_window(width() - 1, body);
  }

  __device__ void recall(int i, const Sheets& from) { read(from, window_[i]); }

  __device__ void step(const Sheets& x, const Sheets& out) {
    Column latest, sums = bias_;
    read(x, latest);
#pragma unroll
    for (int i = Form::kMaxWidth - 1; i > 0; --i) window_[i] = window_[i - 1];
    window_[0] = latest;
    for_window(width(), [&](int i) {
#pragma unroll
      for (int c = 0; c < Form::kChannels; ++c)
        sums.at[c] = fmaf(taps_[i].at[c], window_[i].at[c], sums.at[c]);
    });
    for (float& sum : sums.at) sum = activate(p_.activation, sum);
    write(sums, out);
  }

  __device__ void save(int count, const Sheets& to) const {
    for_window(count, [&](int i) { write(window_[i], to.from(0, count - 1 - i)); });
  }

  __device__ void zero(const Sheets& out) const { write({}, out); }

 private:
  struct Column {
    float at[Form::kChannels];
  };

  /// Unrolled, so that the window stays in registers.
  template <class Body>
  __device__ static void for_window(int count, Body body) {
#pragma unroll
    for (int i = 0; i < Form::kMaxWidth; ++i) {
      if (i < count) body(i);
    }
  }

  template <class Body>
  __device__ void for_channels(const Sheets& column, Body body) const {
    std::byte* at = column.at(first_);
#pragma unroll
    for (int c = 0; c < Form::kChannels; ++c, at += kThreads * column.channel_bytes) {
      body(c, at, first_ + c * kThreads < p_.channels);
    }
  }

  __device__ void read(const Sheets& from, Column& column) const {
    for_channels(from, [&](int c, const std::byte* at, bool exists) {
      column.at[c] =
          widen(load_bits(at, exists && from.exists() ? Form::bytes(from) : 0), Form::dtype(from));
    });
  }

  __device__ void write(const Column& column, const Sheets& to) const {
    for_channels(to, [&](int c, std::byte* at, bool exists) {
      store(at, exists ? Form::bytes(to) : 0, Form::dtype(to), column.at[c]);
    });
  }

  const ConvParams& p_;
  int first_;
  Column bias_;
  Column taps_[Form::kMaxWidth];
  Column window_[Form::kMaxWidth] = {};  ///< the latest first, as are the taps
};

/// Block x takes a group of channels; block y takes spans y, y + gridDim.y, ...
template <class Form>
__global__ void __launch_bounds__(kThreads, Form::kResidentBlocks)
    edges_kernel(const __grid_constant__ Params batch, const __grid_constant__ ConvParams p,
                 const int spans, const int reach, const bool follows_body) {
  Channels<Form> channels(p);
  hint_sequences(batch, blockIdx.y);
  channels.hint(p.weight);
  // The body has waited for all before it, and writes only the output.
  follows_body ? forget_stale_reads() : await_previous_kernel();

  SpanCursor cursor;
  for (int n = blockIdx.y; n < spans; n += gridDim.y) {
    const ConvSequence sequence(batch, p, n, cursor.seek(batch, n, threadIdx.x % kWarpSize));
    // It waits for one token at a time, so they are sent for together.
    const int tokens = sequence.live_tokens();
#pragma unroll 1
    for (int t = 0; t < min(tokens, min(reach, kShortTokens)); ++t)
      channels.hint(sequence.x().from(0, t));
    if (tokens > reach)
      channels.for_history([&](int i) { channels.hint(sequence.x().from(0, tokens - 1 - i)); });
    channels.load_filter();
    if (follows_body) await_previous_kernel();
    sequence.run(channels, reach);
  }
}

template <class Form>
void launch_edges(const Params& batch, const ConvParams& p, int reach, bool follows_body,
                  const DeviceFacts& device, Stream stream) {
  // Every block reads all the offsets before its last span, so their number is capped.
  constexpr int kMaxSpansAtOnce = 1024;
  const int spans = p.zeroes_padding ? span_count(batch) : batch.sequences;
  if (spans == 0) return;
  const dim3 grid(ceil_div(p.channels, kThreads * Form::kChannels),
                  std::min(spans, kMaxSpansAtOnce));
  launch("gdn: the convolution's edge kernel", edges_kernel<Form>, {grid, kThreads}, device, stream,
         batch, p, spans, reach, follows_body);
}

}  // namespace

void launch_conv(const Params& batch, const ConvParams& p, const DeviceFacts& device,
                 Stream stream) {
  const bool packed = batch.offsets.data != nullptr;
  const int length = packed ? batch.tokens : batch.uniform_length;
  const bool has_body = has_conv_body(batch, p);
  if (has_body) launch_conv_body(p, packed ? 1 : batch.sequences, length, device, stream);

  const auto edges = !has_one_narrow_dtype(p) || p.width != kTunedConvWidth ? launch_edges<General>
                     : p.x.dtype == DType::kBFloat16 ? launch_edges<Usual<DType::kBFloat16>>
                                                     : launch_edges<Usual<DType::kFloat16>>;
  edges(batch, p, has_body ? p.width - 1 : length, has_body, device, stream);
}

}  // namespace dropforge::gdn::cuda
