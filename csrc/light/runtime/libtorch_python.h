// Python.h, and what libtorch_python exports for its own pybind11 functions.
#pragma once

#include <Python.h>

#include <cstdint>
#include <exception>

extern "C" PyTypeObject THPDtypeType, THPDeviceType;

namespace torch {

void translate_exception_to_python(const std::exception_ptr&);

// Turns the warnings of its lifetime into Python's. Its size is only an upper bound.
struct PyWarningHandler {
  PyWarningHandler() noexcept;
  ~PyWarningHandler() noexcept(false);
  void* state[32];
};

bool load_tensor(void* caster, PyObject*,
                 bool) __asm__("_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb");
bool load_int_array(void* caster, PyObject*,
                    bool) __asm__("_ZN8pybind116detail11type_casterIN3c108ArrayRefIlEEvE4loadENS_6handleEb");
PyObject* wrap_tensor(const void* tensor) __asm__("_Z16THPVariable_WrapRKN2at10TensorBaseE");
PyObject* wrap_device(const void* device) __asm__("_Z13THPDevice_NewRKN3c106DeviceE");
PyObject* borrow_dtype(int8_t dtype) __asm__("_ZN5torch11getTHPDtypeEN3c1010ScalarTypeE");

}  // namespace torch
