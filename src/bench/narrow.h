// FP4 and FP8 for the judge. It shares no code with the library, whose results it checks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "dropforge/quantized.h"

namespace dropforge::bench::narrow {

/// To the nearest code, and of two the even one. They saturate.
std::uint8_t to_e4m3(float x);
std::uint8_t to_e2m1(float x);

double from_e4m3(std::uint8_t code);
double from_e2m1(std::uint8_t code);

struct Scheme {
  gemm::Format format;
  gemm::Rule rule;
  float global_scale = 1;  ///< NVFP4's tensor scale, which divides
  bool per_row = false;    ///< FP8 has one scale for a row, not one for each 128.
};

/// As a checkpoint holds it. An FP8 scale is the four bytes of a float.
struct Row {
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
};

/// The values are finite, and whole blocks of FP4.
Row quantize(std::span<const float> values, const Scheme& scheme);

/// What those values are worth once they are quantised.
std::vector<double> round_trip(std::span<const float> values, const Scheme& scheme);

/// Row `row` of matrix `l`, in host memory. The layout is row-major or aiter's.
std::vector<double> decode_row(const gemm::Quantized& matrix, std::int64_t l, std::int64_t row);

/// The same of a floating dtype.
std::vector<float> read_row(const Tensor& matrix, std::int64_t l, std::int64_t row);

}  // namespace dropforge::bench::narrow
