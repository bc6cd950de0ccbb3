// The convolution of every token that has W - 1 others before it in memory, as if no sequence
// ended.
//
// That needs no look-up, so it runs at the speed of moving the rows. conv_edges.cu follows, and
// redoes the few tokens at the start of each sequence.

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/cuda/sheets.cuh"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 128;

/// Where a block works. Neighbouring blocks take neighbouring channels.
struct Place {
  int group;  ///< of channels
  int run;    ///< of tokens
  int sheet;
};

struct Tiling {
  unsigned groups;
  unsigned runs;
  int length;  ///< of a sheet

  __device__ Place place(unsigned block) const {
    return {int(block % groups), int(block / groups % runs), int(block / groups / runs)};
  }
};

constexpr int kChannels = 4;  ///< of a thread
constexpr int kTokens = 8;    ///< likewise, all of them in flight at once

template <class Element>
__global__ void __launch_bounds__(kThreads)
    body_kernel(const __grid_constant__ ConvParams p, const Tiling tiling) {
  using Piece = Vector<uint32_t, kChannels / 2>;
  constexpr int kHistory = kTunedConvWidth - 1;
  // From the end, so that the L2 is left with the first tokens, which the next kernel wants first.
  const auto [group, run, sheet] = tiling.place(gridDim.x - 1 - blockIdx.x);
  const int channel = (group * kThreads + threadIdx.x) * kChannels;
  const int first = run * kTokens;  // the oldest input
  const int count = tiling.length - first;
  const std::byte* x = p.x.from(sheet, first).at(channel);
  std::byte* out = p.out.from(sheet, first + kHistory).at(channel);
  await_previous_kernel();
  if (channel >= p.channels) return;

  Piece inputs[kHistory + kTokens] = {};
#pragma unroll
  for (int t = 0; t < kHistory + kTokens; ++t, x += p.x.column_bytes) {
    if (t < count) inputs[t] = *reinterpret_cast<const Piece*>(x);
  }
  float taps[kChannels][kTunedConvWidth], bias[kChannels];
  uint32_t bias_bits[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) bias_bits[c] = load_bits(p.bias, channel + c);
  with_elements(p.weight.data, p.weight.dtype, [&]<class Weight>(Weight*) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const auto row =
          *reinterpret_cast<const Vector<Weight, kTunedConvWidth>*>(p.weight.at(channel + c));
#pragma unroll
      for (int i = 0; i < kTunedConvWidth; ++i) taps[c][i] = row.at[i];
      bias[c] = widen(bias_bits[c], p.bias.dtype);
    }
  });

#pragma unroll
  for (int t = kHistory; t < kHistory + kTokens; ++t, out += p.out.column_bytes) {
    Piece result;
#pragma unroll
    for (int j = 0; j < kChannels / 2; ++j) {
      float2 sum{bias[2 * j], bias[2 * j + 1]};
#pragma unroll
      for (int i = kHistory; i >= 0; --i) {
        const float2 pair = unpack<Element>(inputs[t - kHistory + i].at[j]);
        sum = {fmaf(taps[2 * j][i], pair.x, sum.x), fmaf(taps[2 * j + 1][i], pair.y, sum.y)};
      }
      result.at[j] = pack<Element>(activate(p.activation, sum.x), activate(p.activation, sum.y));
    }
    if (t < count) *reinterpret_cast<Piece*>(out) = result;
  }
}

/// Any width, dtypes and strides. A block takes 32 channels of 32 tokens, and its lanes lie along
/// whichever are closer in x.
__global__ void __launch_bounds__(kThreads)
    general_body_kernel(const __grid_constant__ ConvParams p, const Tiling tiling) {
  const auto [group, run, sheet] = tiling.place(blockIdx.x);
  const Sheets x = p.x.from(sheet), out = p.out.from(sheet);
  const bool along_channels = x.channel_bytes <= x.column_bytes;
  await_previous_kernel();
  for (int i = threadIdx.x; i < kWarpSize * kWarpSize; i += kThreads) {
    const int lane = i % kWarpSize, line = i / kWarpSize;
    const int channel = group * kWarpSize + (along_channels ? lane : line);
    const int first = run * kWarpSize + (along_channels ? line : lane);
    if (channel >= p.channels || first > tiling.length - p.width) continue;
    float sum = load(p.bias, channel);
    for (int tap = p.width - 1; tap >= 0; --tap) {
      sum = fmaf(load(p.weight, channel, tap), load(x, channel, first + tap), sum);
    }
    store(out, channel, first + p.width - 1, activate(p.activation, sum));
  }
}

}  // namespace

void launch_conv_body(const ConvParams& p, int sheets, int length, const DeviceFacts& device,
                      Stream stream) {
  const bool tuned = fits_vector_conv(p);
  const Tiling tiling{ceil_div<unsigned>(p.channels, tuned ? kThreads * kChannels : kWarpSize),
                      ceil_div<unsigned>(length - (p.width - 1), tuned ? kTokens : kWarpSize),
                      length};
  const auto kernel = !tuned                          ? general_body_kernel
                      : p.x.dtype == DType::kBFloat16 ? body_kernel<bf16>
                                                      : body_kernel<fp16>;
  const dim3 grid(tiling.groups * tiling.runs * sheets);
  launch("gdn: the convolution's body kernel", kernel, {grid, kThreads}, device, stream, p, tiling);
}

}  // namespace dropforge::gdn::cuda
