// What every export shares: reading a TVM-FFI call's arguments, the framework's stream and
// allocator, and turning exceptions into the caller's.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "dropforge/tensor.h"

namespace dropforge::ffi {

/// Reads a call's arguments from left to right. One that does not convert throws ArgumentError,
/// under the name that it was asked for by.
class Call {
 public:
  Call(const char* op, tvm::ffi::PackedArgs args) : op_(op), args_(args) {}

  Tensor tensor(const char* name);
  std::optional<Tensor> optional_tensor(const char* name) {
    if (skip_none()) return std::nullopt;
    return tensor(name);
  }
  /// As `tensor`, or float8_e4m3fn.
  Tensor cache_tensor(const char* name);
  std::optional<Tensor> optional_cache_tensor(const char* name) {
    if (skip_none()) return std::nullopt;
    return cache_tensor(name);
  }
  /// As `cache_tensor`, or packed bytes: uint8 or int8.
  Tensor packable_tensor(const char* name);
  /// Codes or scales: one byte each, or float32. int8 and float4_e2m1fn_x2 count as uint8.
  Tensor narrow_tensor(const char* name);
  /// A contiguous uint8 vector on `device`.
  std::optional<Workspace> optional_workspace(const char* name, Device device);
  float real(const char* name);
  std::optional<float> optional_real(const char* name);
  std::int64_t integer(const char* name);
  int int32(const char* name);
  bool flag(const char* name);
  tvm::ffi::String text(const char* name);

  /// One of `words`, which spell the enumerators in order.
  template <typename Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> words) {
    return static_cast<Enum>(word_index(name, words));
  }

  /// Returns `read(*this)`, whose arguments errors call `owner`.name.
  template <typename Read>
  auto members_of(const char* owner, Read read) {
    owner_ = owner;
    auto result = read(*this);
    owner_ = nullptr;
    return result;
  }

  /// An optional struct is a flag, and then what `read` takes or None for each of its `fields`.
  template <typename Read>
  auto optional(const char* name, int fields, Read read) -> std::optional<decltype(read(*this))> {
    if (flag(name)) return read(*this);
    for (int i = 0; i < fields; ++i) {
      if (!skip_none()) refuse(name, "none of its fields, as it is absent", "one");
    }
    return std::nullopt;
  }

  [[nodiscard]] bool at_end() const { return position_ == args_.size(); }
  /// Consumes the next argument if it is None.
  bool skip_none() {
    const bool none = !at_end() && args_[position_] == nullptr;
    if (none) ++position_;
    return none;
  }
  /// Consumes up to `count` of them.
  void skip_nones(int count) {
    while (count > 0 && skip_none()) --count;
  }
  [[noreturn]] void refuse(const char* name, const std::string& expected,
                           const std::string& got) const;

 private:
  template <typename T>
  T next(const char* name, const char* expected);
  /// As `text`, without a copy.
  std::string_view next_word(const char* name);
  [[noreturn]] void refuse_next(const char* name, const char* expected) const;
  std::size_t word_index(const char* name, std::initializer_list<std::string_view> words);
  [[nodiscard]] Tensor view_of(const char* name, const DLTensor& view, DType dtype) const;
  [[nodiscard]] Device device_of(const char* name, DLDevice device) const;

  const char* op_;
  const char* owner_ = nullptr;
  tvm::ffi::PackedArgs args_;
  int position_ = 0;
};

/// The stream that is current in the calling framework.
Stream current_stream(Device device);

/// Memory from the calling framework's allocator, held for a scope. It may be released while
/// kernels on the current stream still use it, since that allocator reuses it in stream order.
class Scratch {
 public:
  Scratch(std::size_t bytes, Device device);
  [[nodiscard]] Workspace workspace() const { return workspace_; }

 private:
  tvm::ffi::Tensor owner_;
  Workspace workspace_;
};

/// Runs an export under TVM-FFI's C convention. ArgumentError reaches Python as ValueError, and
/// DeviceError as RuntimeError.
int invoke(tvm::ffi::Any (*function)(tvm::ffi::PackedArgs), const TVMFFIAny* args,
           std::int32_t count, TVMFFIAny* result);

}  // namespace dropforge::ffi

/// Exports `tvm::ffi::Any name(tvm::ffi::PackedArgs)`.
#define DROPFORGE_FFI_EXPORT(name)                                                            \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* args,   \
                                                     std::int32_t count, TVMFFIAny* result) { \
    return ::dropforge::ffi::invoke(name, args, count, result);                               \
  }
