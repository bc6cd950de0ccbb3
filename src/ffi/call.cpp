#include "ffi/call.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "core/check.h"
#include "dropforge/error.h"

namespace dropforge::ffi {
namespace {

constexpr DLDataType kByte{kDLUInt, 8, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1};

constexpr std::array<std::pair<DLDataType, DType>, 6> kDTypes{{
    {{kDLBfloat, 16, 1}, DType::kBFloat16},
    {{kDLFloat, 32, 1}, DType::kFloat32},
    {{kDLFloat, 16, 1}, DType::kFloat16},
    {{kDLInt, 32, 1}, DType::kInt32},
    {{kDLInt, 64, 1}, DType::kInt64},
    {{kDLBool, 8, 1}, DType::kBool},
}};

constexpr std::array<std::pair<DLDataType, DType>, 6> kNarrowDTypes{{
    {kByte, DType::kUInt8},
    {kE4M3, DType::kFloat8E4M3},
    {{kDLFloat, 32, 1}, DType::kFloat32},
    {{kDLFloat8_e8m0fnu, 8, 1}, DType::kFloat8E8M0},
    {{kDLInt, 8, 1}, DType::kUInt8},
    {{kDLFloat4_e2m1fn, 4, 2}, DType::kUInt8},  // Its shape and strides count pairs.
}};

std::optional<DType> dtype_of(DLDataType dtype,
                              std::span<const std::pair<DLDataType, DType>> known) {
  for (const auto& [theirs, ours] : known) {
    if (theirs == dtype) return ours;
  }
  return std::nullopt;
}

std::string spell(DLDataType dtype) {
  // TVM-FFI has no name for these, and would throw.
  if (dtype.code == kDLComplex) return "complex" + std::to_string(dtype.bits);
  return tvm::ffi::DLDataTypeToString(dtype);
}

/// As Python would say it, where TVM-FFI has three kinds of string and two of tensor.
std::string type_name(tvm::ffi::AnyView value) {
  if (value.try_cast<tvm::ffi::String>()) return "str";
  if (value.try_cast<DLTensor*>()) return "Tensor";
  if (value.type_index() == kTVMFFIArray) return "a sequence";
  return value.GetTypeKey();
}

void* first_element(const DLTensor& view) {
  return static_cast<std::byte*>(view.data) + view.byte_offset;
}

}  // namespace

template <typename T>
T Call::next(const char* name, const char* expected) {
  if (!at_end()) {
    if (auto converted = args_[position_].try_cast<T>()) {
      ++position_;
      return *std::move(converted);
    }
  }
  refuse_next(name, expected);
}

void Call::refuse_next(const char* name, const char* expected) const {
  refuse(name, expected, at_end() ? "too few arguments" : type_name(args_[position_]));
}

void Call::refuse(const char* name, const std::string& expected, const std::string& got) const {
  const std::string whole = owner_ == nullptr ? name : std::string(owner_) + '.' + name;
  Checker(op_, Device{}).fail(whole.c_str(), expected, got);
}

Device Call::device_of(const char* name, DLDevice device) const {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  refuse(name, "a CPU or CUDA tensor", "DLPack device type " + std::to_string(device.device_type));
}

Tensor Call::tensor(const char* name) {
  const DLTensor& view = *next<DLTensor*>(name, "a tensor");
  const std::optional<DType> dtype = dtype_of(view.dtype, kDTypes);
  if (!dtype) {
    const bool whole = view.dtype.code == kDLInt || view.dtype.code == kDLUInt;
    refuse(name,
           whole ? "integers to be int32 or int64" : "floats to be float32, float16 or bfloat16",
           spell(view.dtype));
  }
  return view_of(name, view, *dtype);
}

Tensor Call::cache_tensor(const char* name) {
  const DLTensor& view = *next<DLTensor*>(name, "a tensor");
  const std::optional<DType> dtype =
      view.dtype == kE4M3 ? DType::kFloat8E4M3 : dtype_of(view.dtype, kDTypes);
  if (!dtype) refuse(name, "dtype float32, float16, bfloat16 or float8_e4m3fn", spell(view.dtype));
  return view_of(name, view, *dtype);
}

Tensor Call::packable_tensor(const char* name) {
  const DLTensor& view = *next<DLTensor*>(name, "a tensor");
  std::optional<DType> dtype = dtype_of(view.dtype, kDTypes);
  if (!dtype) dtype = dtype_of(view.dtype, kNarrowDTypes);
  if (!dtype) refuse(name, "floats, float8_e4m3fn or packed bytes", spell(view.dtype));
  return view_of(name, view, *dtype);
}

Tensor Call::narrow_tensor(const char* name) {
  const DLTensor& view = *next<DLTensor*>(name, "a tensor");
  const std::optional<DType> dtype = dtype_of(view.dtype, kNarrowDTypes);
  if (!dtype) {
    refuse(name, "dtype uint8, int8, float4_e2m1fn_x2, float8_e4m3fn, float8_e8m0fnu or float32",
           spell(view.dtype));
  }
  return view_of(name, view, *dtype);
}

Tensor Call::view_of(const char* name, const DLTensor& view, DType dtype) const {
  if (view.ndim > Tensor::kMaxRank) {
    refuse(name, "at most " + std::to_string(Tensor::kMaxRank) + " axes",
           std::to_string(view.ndim));
  }
  Tensor tensor{.data = first_element(view),
                .dtype = dtype,
                .device = device_of(name, view.device),
                .rank = view.ndim};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = view.shape[axis];
    tensor.strides[axis] = view.strides[axis];
  }
  return tensor;
}

std::optional<Workspace> Call::optional_workspace(const char* name, Device device) {
  if (skip_none()) return std::nullopt;
  const DLTensor& view = *next<DLTensor*>(name, "a tensor");
  if (view.dtype != kByte) refuse(name, "dtype uint8", spell(view.dtype));
  if (view.ndim != 1) refuse(name, "1 axis", std::to_string(view.ndim));
  if (view.shape[0] > 1 && view.strides[0] != 1) {
    refuse(name, "stride 1", std::to_string(view.strides[0]));
  }
  if (const Device own = device_of(name, view.device); own != device) {
    refuse(name, "device " + describe(device), describe(own));
  }
  return Workspace{first_element(view), static_cast<std::size_t>(view.shape[0])};
}

float Call::real(const char* name) { return static_cast<float>(next<double>(name, "a number")); }

std::optional<float> Call::optional_real(const char* name) {
  if (skip_none()) return std::nullopt;
  return real(name);
}

std::int64_t Call::integer(const char* name) { return next<std::int64_t>(name, "an integer"); }

int Call::int32(const char* name) {
  const std::int64_t value = integer(name);
  if (!std::in_range<int>(value)) refuse(name, "a 32-bit integer", std::to_string(value));
  return static_cast<int>(value);
}

bool Call::flag(const char* name) { return next<bool>(name, "a bool"); }

tvm::ffi::String Call::text(const char* name) { return next<tvm::ffi::String>(name, "a string"); }

std::string_view Call::next_word(const char* name) {
  if (at_end()) refuse_next(name, "a string");
  const auto& value = reinterpret_cast<const TVMFFIAny&>(args_.data()[position_]);
  const auto take = [&](TVMFFIByteArray bytes) {
    ++position_;
    return std::string_view(bytes.data, bytes.size);
  };
  switch (value.type_index) {
    case kTVMFFIRawStr: return take({value.v_c_str, std::strlen(value.v_c_str)});
    case kTVMFFISmallStr: return take(TVMFFISmallBytesGetContentByteArray(&value));
    case kTVMFFIStr: return take(*TVMFFIBytesGetByteArrayPtr(value.v_obj));
    default: refuse_next(name, "a string");
  }
}

std::size_t Call::word_index(const char* name, std::initializer_list<std::string_view> words) {
  const std::string_view word = next_word(name);
  const auto* found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<std::size_t>(found - words.begin());
  std::string expected = "one of";
  for (const std::string_view known : words) expected.append(" '").append(known) += '\'';
  refuse(name, expected, std::string("'").append(word) + "'");
}

Stream current_stream(Device device) {
  if (device.kind == Device::Kind::kCpu) return nullptr;
  return static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, device.index));
}

Scratch::Scratch(std::size_t bytes, Device device) {
  if (bytes == 0) return;
  const auto size = static_cast<std::int64_t>(bytes);
  const DLDevice where{device.kind == Device::Kind::kCpu ? kDLCPU : kDLCUDA, device.index};
  owner_ = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {&size, 1}, kByte, where);
  workspace_ = {first_element(*owner_.GetDLTensorPtr()), bytes};
}

int invoke(tvm::ffi::Any (*function)(tvm::ffi::PackedArgs), const TVMFFIAny* args,
           std::int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  // The errors carry no native backtrace: reading the symbols for one takes a second.
  try {
    *reinterpret_cast<tvm::ffi::Any*>(result) =
        function({reinterpret_cast<const tvm::ffi::AnyView*>(args), count});
  } catch (const ArgumentError& error) {
    throw tvm::ffi::Error("ValueError", error.what(), "");
  } catch (const DeviceError& error) {
    throw tvm::ffi::Error("RuntimeError", error.what(), "");
  }
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace dropforge::ffi
