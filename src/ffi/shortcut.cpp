// The way from Python into an export that costs the host least: 3 us a call less than TVM-FFI's.
#include <tvm/ffi/any.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <array>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

// What Shortcut needs of Python's stable ABI, as of 3.10. The interpreter that loads the library
// supplies these, so a build needs neither its headers nor its library.
extern "C" {
struct PyObject;
struct PyThreadState;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* args, std::ptrdiff_t count);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct, PyBool_Type, PyFloat_Type, PyLong_Type, PyUnicode_Type;
extern PyObject *PyExc_MemoryError, *PyExc_RuntimeError;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyCapsule_New(void*, const char* name, void (*destroy)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
void PyErr_Clear();
void PyErr_SetString(PyObject* type, const char* message);
PyThreadState* PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState*);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyObject_CallMethod(PyObject*, const char* name, const char* format, ...);
PyObject* PyObject_CallObject(PyObject*, PyObject* tuple);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_New(std::ptrdiff_t size);
int PyTuple_SetItem(PyObject*, std::ptrdiff_t index, PyObject* stolen);
int PyType_IsSubtype(PyObject*, PyObject* base);
const char* PyUnicode_AsUTF8AndSize(PyObject*, std::ptrdiff_t* size);
PyObject* PyUnicode_FromStringAndSize(const char*, std::ptrdiff_t size);
}

namespace dropforge::ffi {
namespace {

/// An export as a built-in function of Python. TVM-FFI's own makes two heap objects of each tensor
/// and a copy of each string; this one borrows them for the call. It leaves to `general` any call
/// that has an argument of another kind, or that the export refuses.
struct Shortcut {
  TVMFFISafeCallType symbol;
  PyObject* general;
  PyObject* tensor_type;
  const DLPackExchangeAPI* framework;
};

/// DLPack drops PyTorch's lazy negation. It is found on the imaginary part of a conjugate, whose
/// elements are never neighbours, so most tensors need not be asked.
bool is_negated(PyObject* object, const DLTensor& tensor) {
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.strides[axis] == 1 && tensor.shape[axis] > 1) return false;
  }
  PyObject* const answer = PyObject_CallMethod(object, "is_neg", nullptr);
  if (answer == nullptr) return true;
  const bool negated = PyObject_IsTrue(answer) != 0;
  Py_DecRef(answer);
  return negated;
}

/// Views of Python's values, as TVM-FFI's C convention has them.
class Borrowed {
 public:
  explicit Borrowed(const Shortcut& shortcut) : shortcut_(shortcut) {}

  /// False if it cannot; a Python error may then be set.
  bool read(std::span<PyObject* const> objects) {
    if (objects.size() > kCapacity) return false;
    for (PyObject* object : objects) {
      if (!read(object, values_[count_], tensors_[count_])) return false;
      ++count_;
    }
    return true;
  }

  /// Runs the export without the GIL, with the framework's stream and allocator as TVM-FFI's.
  int run(tvm::ffi::Any& result) const {
    DLPackManagedTensorAllocator outer_allocator = nullptr;
    void* outer_stream = nullptr;
    TVMFFIEnvSetDLPackManagedTensorAllocator(shortcut_.framework->managed_tensor_allocator, 0,
                                             &outer_allocator);
    if (card_) TVMFFIEnvSetStream(kDLCUDA, *card_, stream_, &outer_stream);
    PyThreadState* const thread = PyEval_SaveThread();
    const int status =
        shortcut_.symbol(nullptr, values_.data(), count_, reinterpret_cast<TVMFFIAny*>(&result));
    PyEval_RestoreThread(thread);
    if (card_) TVMFFIEnvSetStream(kDLCUDA, *card_, outer_stream, nullptr);
    TVMFFIEnvSetDLPackManagedTensorAllocator(outer_allocator, 0, nullptr);
    return status;
  }

 private:
  static constexpr std::size_t kCapacity = 256;  ///< A list of eight products has 184.

  bool read(PyObject* object, TVMFFIAny& value, DLTensor& tensor) {
    value = {};
    if (object == &_Py_NoneStruct) return true;
    PyObject* const type = PyObject_Type(object);
    Py_DecRef(type);  // The object still holds it.
    if (type == &PyUnicode_Type) {
      std::ptrdiff_t size = 0;
      value.type_index = kTVMFFIRawStr;
      value.v_c_str = PyUnicode_AsUTF8AndSize(object, &size);
      return value.v_c_str != nullptr && std::cmp_equal(std::strlen(value.v_c_str), size);
    }
    if (type == &PyBool_Type) {
      value.type_index = kTVMFFIBool;
      value.v_int64 = PyObject_IsTrue(object);
      return true;
    }
    if (type == &PyFloat_Type) {
      value.type_index = kTVMFFIFloat;
      value.v_float64 = PyFloat_AsDouble(object);
      return true;
    }
    if (type == &PyLong_Type) {
      int overflow = 0;
      value.type_index = kTVMFFIInt;
      value.v_int64 = PyLong_AsLongLongAndOverflow(object, &overflow);
      return overflow == 0;
    }
    value.type_index = kTVMFFIDLTensorPtr;
    value.v_ptr = &tensor;
    return PyType_IsSubtype(type, shortcut_.tensor_type) != 0 && read(object, tensor);
  }

  /// The first CUDA tensor chooses the stream.
  bool read(PyObject* object, DLTensor& tensor) {
    const DLPackExchangeAPI& framework = *shortcut_.framework;
    if (framework.dltensor_from_py_object_no_sync(object, &tensor) != 0) return false;
    if (is_negated(object, tensor)) return false;
    if (card_ || tensor.device.device_type != kDLCUDA) return true;
    card_ = tensor.device.device_id;
    return framework.current_work_stream(kDLCUDA, *card_, &stream_) == 0;
  }

  const Shortcut& shortcut_;
  std::array<TVMFFIAny, kCapacity> values_;
  std::array<DLTensor, kCapacity> tensors_;
  int count_ = 0;
  std::optional<int> card_;
  void* stream_ = nullptr;
};

/// An export returns nothing, an integer or a string.
PyObject* to_python(const tvm::ffi::Any& result) {
  if (const auto number = result.as<std::int64_t>()) return PyLong_FromLongLong(*number);
  if (const auto text = result.as<tvm::ffi::String>()) {
    return PyUnicode_FromStringAndSize(text->data(), std::ssize(*text));
  }
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

PyObject* call_general(const Shortcut& shortcut, std::span<PyObject* const> objects) {
  PyErr_Clear();
  PyObject* const tuple = PyTuple_New(std::ssize(objects));
  if (tuple == nullptr) return nullptr;
  for (std::ptrdiff_t i = 0; i < std::ssize(objects); ++i) {
    Py_IncRef(objects[i]);
    PyTuple_SetItem(tuple, i, objects[i]);
  }
  PyObject* const result = PyObject_CallObject(shortcut.general, tuple);
  Py_DecRef(tuple);
  return result;
}

PyObject* call_shortcut(PyObject* self, PyObject* const* args, std::ptrdiff_t count) {
  const auto& shortcut = *static_cast<const Shortcut*>(PyCapsule_GetPointer(self, nullptr));
  const std::span objects(args, count);
  Borrowed borrowed(shortcut);
  if (!borrowed.read(objects)) return call_general(shortcut, objects);
  tvm::ffi::Any result;
  if (borrowed.run(result) == 0) return to_python(result);

  const tvm::ffi::Error error = tvm::ffi::details::MoveFromSafeCallRaised();
  // A refusal wrote nothing, so the call can be made again. After any other error it cannot.
  if (error.kind() == "ValueError") return call_general(shortcut, objects);
  PyErr_SetString(error.kind() == "MemoryError" ? PyExc_MemoryError : PyExc_RuntimeError,
                  error.message().c_str());
  return nullptr;
}

}  // namespace

/// Makes a Shortcut that lasts as long as the process. Python calls this through ctypes, holding
/// the GIL. `exchange_api` is the tensor type's `__dlpack_c_exchange_api__`, or None.
extern "C" TVM_FFI_DLL_EXPORT PyObject* dropforge_shortcut(TVMFFISafeCallType symbol,
                                                           PyObject* general, PyObject* tensor_type,
                                                           PyObject* exchange_api) {
  constexpr int kFastCall = 0x80;  // METH_FASTCALL
  static PyMethodDef method{"dropforge_export", call_shortcut, kFastCall, nullptr};
  const auto* framework = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(exchange_api, "dlpack_exchange_api"));
  PyErr_Clear();
  Py_IncRef(general);
  // DLPack leaves it to a framework whether to lend its tensors.
  if (framework == nullptr || framework->header.version.major != DLPACK_MAJOR_VERSION ||
      framework->dltensor_from_py_object_no_sync == nullptr) {
    return general;
  }
  Py_IncRef(tensor_type);
  PyObject* const self =
      PyCapsule_New(new Shortcut{symbol, general, tensor_type, framework}, nullptr, nullptr);
  if (self == nullptr) return nullptr;
  PyObject* const function = PyCFunction_NewEx(&method, self, nullptr);
  Py_DecRef(self);
  return function;
}

}  // namespace dropforge::ffi
