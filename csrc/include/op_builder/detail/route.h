// Picking a kernel from a table by what the author's hook says of a call: the quick form of `Router` in
// op_builder/live/router.py.
#pragma once

#include <op_builder/detail/python.h>

namespace op_builder::detail {

struct Routing {
  Object hook, table;
  Object fill;              // takes a key and the arguments, where the table lacks the key
  Object plain;             // takes the arguments, where the hook returned no dict
  Object options, changes;  // a dict and its entry, whose value is part of the key
  int64_t tensor;           // the argument whose device is part of the key, or -1
};

static Object route(Object self, const Object* args, ptrdiff_t count) {
  const Routing& routing = OP_BUILDER_STATE_OF(Routing, self);
  const Object facts = python.PyObject_VectorcallDict(routing.hook, args, count, nullptr);
  if (!facts) return nullptr;
  if (OP_BUILDER_TYPE_OF(facts) != OP_BUILDER_TYPE_OF(routing.table)) {
    python.Py_DecRef(facts);
    return python.PyObject_VectorcallDict(routing.plain, args, count, nullptr);
  }
  int32_t device = -1;
  if (routing.tensor >= 0)
    shim.aoti_torch_get_device_index(OP_BUILDER_HANDLE_OF(args[routing.tensor]), &device);
  const Object key = python.PyTuple_New(2 + 3 * python.PyDict_Size(facts));
  Object parts[3] = {python.PyDict_GetItem(routing.options, routing.changes)};
  python.Py_IncRef(parts[0]);
  python.PyTuple_SetItem(key, 0, parts[0]);
  python.PyTuple_SetItem(key, 1, python.PyLong_FromLongLong(device));
  for (ptrdiff_t next = 0, at = 2; python.PyDict_Next(facts, &next, parts, parts + 1);) {
    parts[2] = OP_BUILDER_TYPE_OF(parts[1]);
    for (const Object part : parts) python.Py_IncRef(part), python.PyTuple_SetItem(key, at++, part);
  }
  python.Py_DecRef(facts);
  Object kernel = python.PyDict_GetItem(routing.table, key), result;
  if (kernel) {
    python.Py_IncRef(kernel);
    result = python.PyObject_VectorcallDict(kernel, args, count, nullptr);
    python.Py_DecRef(kernel);
  } else {
    Object values[1 + kMostArguments] = {key};
    __builtin_memcpy(values + 1, args, count * sizeof(Object));
    result = python.PyObject_VectorcallDict(routing.fill, values, 1 + count, nullptr);
  }
  python.Py_DecRef(key);
  return result;
}

extern "C" {
OP_BUILDER_EXPORT Method op_builder_route_2 = {"route", reinterpret_cast<void*>(route), kFastCall, nullptr};
}

}  // namespace op_builder::detail
