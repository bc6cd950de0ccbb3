#include "sm90/tensor_map.h"

#include <array>
#include <string>

#include "core/cuda_check.h"

namespace dropforge::sm90 {
namespace {

/// Looked up at run time, so that the library loads where there is no driver.
auto find_encoder() {
  constexpr unsigned kSinceCuda = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceCuda,
                                              cudaEnableDefault, nullptr),
             "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw DeviceError("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

using Sizes = std::array<cuuint64_t, 5>;
using ByteStrides = std::array<cuuint64_t, 4>;

CUtensorMap encode(void* data, int element_bytes, const Sizes& sizes, const ByteStrides& strides,
                   Box copied = {}) {
  static const auto encoder = find_encoder();
  const std::array<cuuint32_t, 5> box{copied.row_bytes / element_bytes, copied.rows, copied.layers,
                                      1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  const auto type = element_bytes == 4   ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = copied.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status =
      encoder(&map, type, sizes.size(), data, sizes.data(), strides.data(), box.data(),
              steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("cuTensorMapEncodeTiled failed with status " + std::to_string(status));
  }
  return map;
}

cuuint64_t wide(std::int64_t x) { return static_cast<cuuint64_t>(x); }

}  // namespace

TileMap make_tile_map(void* data, int element_bytes, const std::array<std::int64_t, 4>& sizes,
                      const std::array<std::int64_t, 3>& outer_strides, Box box) {
  const auto bytes = [&](int axis) { return wide(outer_strides[axis] * element_bytes); };
  return {encode(data, element_bytes,
                 {wide(sizes[0]), wide(sizes[1]), wide(sizes[2]), wide(sizes[3]), 1},
                 {bytes(0), bytes(1), bytes(2), 0}, box)};
}

RaggedMap make_ragged_map(void* data, int tokens, int heads, int columns, std::int64_t token_stride,
                          std::int64_t head_stride) {
  constexpr cuuint64_t kRows = RaggedMap::kRows;
  constexpr cuuint64_t kWrap = cuuint64_t{1} << 34;  // times kRows is 2^64
  const cuuint64_t token_bytes = wide(2 * token_stride);
  return {encode(data, 2, {wide(columns), kRows, wide(tokens) + 1, wide(heads), kRows + 1},
                 {token_bytes, token_bytes, wide(2 * head_stride), kWrap - token_bytes})};
}

}  // namespace dropforge::sm90
