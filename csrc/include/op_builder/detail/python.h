// What a direct call uses of Python and of torch's internals. Python looks them up, checks them, and hands
// them over, so the binary needs no Python header and serves every Python.
#pragma once

#include <op_builder/detail/attach.h>

namespace op_builder::detail {

using Object = void*;

// X(result, name, parameters). Every CPython from 3.10 exports these.
#define OP_BUILDER_PYTHON(X)                                                  \
  X(void, Py_IncRef, (Object))                                                \
  X(void, Py_DecRef, (Object))                                                \
  X(void*, PyEval_SaveThread, ())                                             \
  X(void, PyEval_RestoreThread, (void*))                                      \
  X(void, PyErr_SetString, (Object, const char*))                             \
  X(void, PyErr_Clear, ())                                                    \
  X(Object, PyObject_VectorcallDict, (Object, const Object*, size_t, Object)) \
  X(int, PyType_IsSubtype, (Object, Object))                                  \
  X(long long, PyLong_AsLongLongAndOverflow, (Object, int*))                  \
  X(Object, PyLong_FromLongLong, (long long))                                 \
  X(double, PyFloat_AsDouble, (Object))                                       \
  X(Object, PyFloat_FromDouble, (double))                                     \
  X(Object, PyComplex_FromDoubles, (double, double))                          \
  X(const char*, PyUnicode_AsUTF8AndSize, (Object, ptrdiff_t*))               \
  X(Object, PyUnicode_FromStringAndSize, (const char*, ptrdiff_t))            \
  X(char*, PyBytes_AsString, (Object))                                        \
  X(Object, PySequence_List, (Object))                                        \
  X(Object, PyList_New, (ptrdiff_t))                                          \
  X(ptrdiff_t, PyList_Size, (Object))                                         \
  X(Object, PyList_GetItem, (Object, ptrdiff_t))                              \
  X(int, PyList_SetItem, (Object, ptrdiff_t, Object))                         \
  X(Object, PyTuple_New, (ptrdiff_t))                                         \
  X(ptrdiff_t, PyTuple_Size, (Object))                                        \
  X(Object, PyTuple_GetItem, (Object, ptrdiff_t))                             \
  X(int, PyTuple_SetItem, (Object, ptrdiff_t, Object))                        \
  X(ptrdiff_t, PyDict_Size, (Object))                                         \
  X(int, PyDict_Next, (Object, ptrdiff_t*, Object*, Object*))                 \
  X(Object, PyDict_New, ())                                                   \
  X(Object, PyDict_GetItem, (Object, Object))                                 \
  X(int, PyDict_SetItem, (Object, Object, Object))

struct Python {
  OP_BUILDER_PYTHON(OP_BUILDER_MEMBER)
};

// Each member is one word. op_builder/live/internals.py packs them, in this order, and says what each is.
struct Internals {
  Object none, yes, no, runtime_error;
  Object tensor_type, parameter_type, int_type, float_type, str_type, list_type, tuple_type, dtype_type;
  Object dtypes;  // a tuple, by DType
  Object forward_ad, level_name, no_level;
  int64_t handle_offset, keys_offset, storage_offset;
  uint64_t harmless_included, autograd_keys, plain_keys, cpu_required, cpu_allowed;
  const char* local_keys_symbol;
  bool (*function_mode_enabled)();
  bool (*has_callbacks)();
  bool (*grad_mode_enabled)();
  bool (*requires_grad)(const void* tensor_impl);
  const void* (*registered_kernel)(const void* entry, uint16_t key);
  Object (*wrap)(Handle);
};

static Python python;
static Internals internals;
static Find find_symbol;
static void* torch_library;

// Python's PyMethodDef. A function's `self` is a tuple whose first item is the bytes of its state.
struct Method {
  const char* name;
  void* function;
  int flags;
  const char* doc;
};
constexpr int kMostArguments = 64;
constexpr int kFastCall = 0x80, kKeywords = 0x2;

// These are macros because the binding is compiled without inlining.
#define OP_BUILDER_TYPE_OF(object) (static_cast<const Object*>(object)[1])
#define OP_BUILDER_HANDLE_OF(tensor) (static_cast<char*>(tensor) + internals.handle_offset)
#define OP_BUILDER_IMPL_OF(tensor) (*reinterpret_cast<char**>(OP_BUILDER_HANDLE_OF(tensor)))
#define OP_BUILDER_WORD_OF(impl, offset) (*reinterpret_cast<const uint64_t*>((impl) + internals.offset))
#define OP_BUILDER_STATE_OF(State, self) \
  (*reinterpret_cast<const State*>(python.PyBytes_AsString(python.PyTuple_GetItem(self, 0))))

// Returns the name of a function that this Python lacks, or null.
extern "C" OP_BUILDER_EXPORT const char* op_builder_attach_python_2(Find find, void* interpreter, void* torch,
                                                                    const void* words) {
  find_symbol = find;
  torch_library = torch;
  __builtin_memcpy(&internals, words, sizeof internals);
  return find_all(find, interpreter, OP_BUILDER_PYTHON(OP_BUILDER_SYMBOL), &python);
}

}  // namespace op_builder::detail
