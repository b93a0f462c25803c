// op_builder._runtime: the quick way from Python to a kernel. It uses Python's limited API and no header of
// torch's, so one build serves every Python and every torch. op_builder/live/native.py is its only user.
#include "dispatched.h"
#include "filling.h"
#include "function.h"
#include "launch.h"
#include "router.h"

namespace op_builder::runtime {
namespace {

// Raise it here and in native.py when what they pass each other changes.
constexpr long kInterface = 4;

PyObject* call_native(PyObject* self, PyObject* args, PyObject* keywords) {
  const Py_ssize_t count = PyTuple_Size(args);
  PyObject* items[2 * kMostArguments];
  if (count > 2 * kMostArguments) return call_python(native_of(self)->plain, args, keywords);
  for (Py_ssize_t at = 0; at < count; ++at) items[at] = PyTuple_GetItem(args, at);
  try {
    return native_of(self)->run({items, count}, keywords && PyDict_Size(keywords) ? keywords : nullptr);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(reinterpret_cast<NativeObject*>(self)->parts);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void destroy(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete native_of(self);
  Py_XDECREF(reinterpret_cast<NativeObject*>(self)->parts);
  PyObject_GC_Del(self);
  Py_DECREF(native_type);
}

template <class Made>
PyObject* make(PyObject*, PyObject* parts) {
  auto native = std::make_unique<Made>();
  auto* object =
      native->read(parts) ? reinterpret_cast<NativeObject*>(PyType_GenericAlloc(native_type, 0)) : nullptr;
  if (!object) return nullptr;
  object->native = native.release();
  object->parts = shared(parts);
  return &object->base;
}

template <class Pointer>
bool read_pointer(PyObject* address, Pointer* pointer) {
  return (*pointer = reinterpret_cast<Pointer>(PyLong_AsVoidPtr(address)));
}

PyObject* attach(PyObject*, PyObject* parts) {
  Torch& at = torch;
  PyObject *item_sizes, *addresses[8];
  void (*bump_version)(Handle);
  if (!PyArg_ParseTuple(parts, "(OOOOOOOOOOO)(nnnnnnnnK)(KKK(KK))Sy(OOOOOOOO)", &at.tensor_type,
                        &at.parameter_type, &at.dtype_type, &at.keys_type, &at.dtypes, &at.forward_ad,
                        &at.level_name, &at.no_level, &at.count_modes, &at.pop_mode, &at.push_mode,
                        &at.handle, &at.keys, &at.storage, &at.owners, &at.first, &at.numel, &at.traits,
                        &at.capacity, &at.contiguous_bit, &at.harmless_included, &at.autograd_keys,
                        &at.any_plain_keys, &at.cpu.required, &at.cpu.allowed, &item_sizes,
                        &at.local_keys_symbol, addresses, addresses + 1, addresses + 2, addresses + 3,
                        addresses + 4, addresses + 5, addresses + 6, addresses + 7)) {
    return nullptr;
  }
  Py_INCREF(parts);
  std::copy_n(PyBytes_AsString(item_sizes), std::min<size_t>(PyBytes_Size(item_sizes), 256), at.item_sizes);
  const bool is_attached =
      read_pointer(addresses[0], &at.library) && read_pointer(addresses[1], &bump_version) &&
      read_pointer(addresses[2], &at.function_mode_enabled) &&
      read_pointer(addresses[3], &at.has_callbacks) && read_pointer(addresses[4], &at.grad_mode_enabled) &&
      read_pointer(addresses[5], &at.requires_grad) && read_pointer(addresses[6], &at.registered_kernel) &&
      read_pointer(addresses[7], &at.wrap) && !detail::op_builder_attach_2(dlsym, at.library, bump_version);
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(is_attached);
}

PyObject* registered_kernel(PyObject*, PyObject* args) {
  unsigned long long entry;
  unsigned short key;
  if (!PyArg_ParseTuple(args, "KH", &entry, &key)) return nullptr;
  return PyLong_FromVoidPtr(const_cast<void*>(torch.registered_kernel(pointer_from<void*>(entry), key)));
}

// A daemon thread whose call is in torch's hands, as in outputs(), is ended where only std::terminate can see
// it.
PyObject* exiting(PyObject*, PyObject*) {
  static const unsigned long last_thread = PyThread_get_thread_ident();
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (!Py_IsInitialized() && PyThread_get_thread_ident() != last_thread) pause();
    earlier();
  });
  return shared(Py_None);
}

PyMethodDef methods[] = {
    {"attach", attach, METH_VARARGS, nullptr},
    {"exiting", exiting, METH_NOARGS, nullptr},
    {"registered_kernel", registered_kernel, METH_VARARGS, nullptr},
    {"dispatched", make<Dispatched>, METH_VARARGS, nullptr},
    {"filling", make<Filling>, METH_VARARGS, nullptr},
    {"function", make<Function>, METH_VARARGS, nullptr},
    {"gate", make<Gate>, METH_VARARGS, nullptr},
    {"launch", make<Launch>, METH_VARARGS, nullptr},
    {"launching", make<Launching>, METH_VARARGS, nullptr},
    {"router", make<Router>, METH_VARARGS, nullptr},
    {},
};
PyType_Slot slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(call_native)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {},
};
PyType_Spec spec = {"op_builder._runtime.Native", sizeof(NativeObject), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "op_builder._runtime", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__runtime() {
  if (!native_type) native_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  Ref module(native_type ? PyModule_Create(&definition) : nullptr);
  return module && !PyModule_AddIntConstant(module, "INTERFACE", kInterface) ? module.release() : nullptr;
}

}  // namespace op_builder::runtime
