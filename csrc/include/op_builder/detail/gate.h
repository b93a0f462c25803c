// The gate stands in an op's __call__. It passes a call straight to the kernel if nothing would see a trip
// through torch's dispatcher, and to the dispatcher otherwise. It knows no op: op_builder/live/direct.py
// describes one to it.
#pragma once

#include <op_builder/detail/route.h>

namespace op_builder::detail {

constexpr int kWatchedKeys = 8;

// One device type that the op has a kernel for.
struct Route {
  uint64_t required, allowed;  // a plain tensor's dispatch keys
  Object run, differentiate;
  uint64_t keys[kWatchedKeys];
  const void* kernels[kWatchedKeys];  // what the dispatcher held for those keys when the op was defined
};

struct Parameter {
  Object name, fallback;
  const char* kind;  // such as "?[T" for an optional list of tensors
};

struct Gate {
  Object dispatch;
  const void* entry;
  int64_t count, positional, route_count;
  const Parameter* parameters;
  const Route* routes;
  const Route* without_tensors;
};

struct Seen {
  const Route* route;
  bool requires_grad;
};

// A new reference to the value as the dispatcher would pass it on, or null if only the dispatcher can tell.
static Object admit(const Gate& gate, const char* kind, Object value, Seen& seen) {
  const Object type = OP_BUILDER_TYPE_OF(value);
  int overflow = 0;
  switch (*kind) {
    case 'T':
    case 'c': {
      if (type != internals.tensor_type && type != internals.parameter_type) return nullptr;
      const char* impl = OP_BUILDER_IMPL_OF(value);
      const uint64_t keys = OP_BUILDER_WORD_OF(impl, keys_offset);
      if (*kind == 'c') {
        if (~keys & internals.cpu_required || keys & ~internals.cpu_allowed) return nullptr;
      } else {
        const Route *route = gate.routes, *end = route + gate.route_count;
        while (route < end && (~keys & route->required || keys & ~route->allowed)) ++route;
        if (route == end || (seen.route && seen.route != route)) return nullptr;
        seen.route = route;
      }
      seen.requires_grad |= internals.requires_grad(impl);
      break;
    }
    case '?':
      if (value != internals.none) return admit(gate, kind + 1, value, seen);
      break;
    case '[': {
      if (type != internals.list_type && !python.PyType_IsSubtype(type, internals.tuple_type)) return nullptr;
      const Object list = python.PySequence_List(value);
      if (!list) return python.PyErr_Clear(), nullptr;
      for (ptrdiff_t at = python.PyList_Size(list); at--;) {
        const Object item = admit(gate, kind + 1, python.PyList_GetItem(list, at), seen);
        if (!item) return python.Py_DecRef(list), nullptr;
        python.PyList_SetItem(list, at, item);
      }
      return list;
    }
    case 'S':
      if (value == internals.yes || value == internals.no) break;
      [[fallthrough]];
    case 'f':
      if (type == internals.float_type) break;
      [[fallthrough]];
    case 'i': {
      const bool is_exact = type == internals.int_type;
      if (!is_exact && (value == internals.yes || value == internals.no ||
                        !python.PyType_IsSubtype(type, internals.int_type))) {
        return nullptr;
      }
      const long long number = python.PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow) return nullptr;
      if (*kind == 'f') return python.PyFloat_FromDouble(static_cast<double>(number));
      if (!is_exact) return python.PyLong_FromLongLong(number);
      break;
    }
    case 'b':
      if (value != internals.yes && value != internals.no) return nullptr;
      break;
    default:
      if (type != (*kind == 's' ? internals.str_type : internals.dtype_type)) return nullptr;
  }
  python.Py_IncRef(value);
  return value;
}

// The function that may be called in place of the dispatcher, or null.
static Object target_of(const Gate& gate, const Seen& seen) {
  // This thread's included and excluded dispatch keys, where they differ from the defaults.
  static __thread const uint64_t* cached;
  const uint64_t* local = cached;
  if (!local)
    local = cached = static_cast<uint64_t*>(find_symbol(torch_library, internals.local_keys_symbol));
  const Route* route = seen.route ? seen.route : gate.without_tensors;
  if (!route || local[0] & ~internals.harmless_included || internals.function_mode_enabled() ||
      internals.has_callbacks() ||
      python.PyDict_GetItem(internals.forward_ad, internals.level_name) != internals.no_level) {
    return nullptr;
  }
  for (int at = 0; at < kWatchedKeys; ++at) {
    if (internals.registered_kernel(gate.entry, route->keys[at]) != route->kernels[at]) return nullptr;
  }
  if (!seen.requires_grad || !internals.grad_mode_enabled()) return route->run;
  return local[1] & internals.autograd_keys ? nullptr : route->differentiate;
}

static Object pass(Object self, const Object* args, ptrdiff_t given, Object names) {
  // A reload in another thread may drop the last other reference to the state.
  python.Py_IncRef(self);
  const Gate& gate = OP_BUILDER_STATE_OF(Gate, self);
  const Object keywords = names ? python.PyDict_New() : nullptr;
  ptrdiff_t unused = names ? python.PyTuple_Size(names) : 0, count = 0;
  for (ptrdiff_t at = 0; at < unused; ++at) {
    python.PyDict_SetItem(keywords, python.PyTuple_GetItem(names, at), args[given + at]);
  }
  Object values[kMostArguments];
  Seen seen = {nullptr, false};
  for (; given <= gate.positional && count < gate.count; ++count) {
    const Parameter& parameter = gate.parameters[count];
    Object value = parameter.fallback;
    if (count < given) {
      value = args[count];
    } else if (const Object named = keywords ? python.PyDict_GetItem(keywords, parameter.name) : nullptr) {
      value = named;
      --unused;
    }
    if (!value || !(values[count] = admit(gate, parameter.kind, value, seen))) break;
  }
  const Object target = count == gate.count && given <= count && !unused ? target_of(gate, seen) : nullptr;
  const Object result = target ? python.PyObject_VectorcallDict(target, values, count, nullptr)
                               : python.PyObject_VectorcallDict(gate.dispatch, args, given, keywords);
  while (count--) python.Py_DecRef(values[count]);
  if (keywords) python.Py_DecRef(keywords);
  python.Py_DecRef(self);
  return result;
}

}  // namespace op_builder::detail

extern "C" {
OP_BUILDER_EXPORT op_builder::detail::Method op_builder_gate_2 = {
    "__call__", reinterpret_cast<void*>(op_builder::detail::pass),
    op_builder::detail::kFastCall | op_builder::detail::kKeywords,
    "__call__($module, *args, **kwargs)\n--\n\n"};
}
