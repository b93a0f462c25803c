// What a function returned. `check` may throw. After it, `box` makes a value for the dispatcher's stack, and
// `wrap` a Python object.
#pragma once

#include <op_builder/detail/call.h>

namespace op_builder::detail {

template <class Value>
struct Result;

template <class Value>
struct Unchecked {
  static void check(const Value&) {}
};

inline Object shared(Object object) {
  python.Py_IncRef(object);
  return object;
}

template <>
struct Result<int64_t> : Unchecked<int64_t> {
  static uint64_t box(int64_t value) { return static_cast<uint64_t>(value); }
  static Object wrap(int64_t value) { return python.PyLong_FromLongLong(value); }
};

template <>
struct Result<double> : Unchecked<double> {
  static uint64_t box(double value) { return bit_cast<uint64_t>(value); }
  static Object wrap(double value) { return python.PyFloat_FromDouble(value); }
};

template <>
struct Result<bool> : Unchecked<bool> {
  static uint64_t box(bool value) { return value; }
  static Object wrap(bool value) { return shared(value ? internals.yes : internals.no); }
};

template <>
struct Result<DType> {
  static void check(DType value) {
    OP_BUILDER_CHECK(shim.dtype_codes[static_cast<int32_t>(value)] >= 0, "it returned ", value);
  }
  static uint64_t box(DType value) { return shim.dtype_codes[static_cast<int32_t>(value)]; }
  static Object wrap(DType value) {
    return shared(python.PyTuple_GetItem(internals.dtypes, static_cast<int32_t>(value)));
  }
};

// An op with a device in its schema is only called with a stack.
template <>
struct Result<Device> {
  static void check(Device value) { OP_BUILDER_CHECK(value.is_cpu() || shim.gpu >= 0, "it returned a GPU"); }
  static uint64_t box(Device value) {
    return static_cast<uint64_t>(value.is_cpu() ? shim.cpu : shim.gpu) << 32 |
           static_cast<uint32_t>(value.index());
  }
  static Object wrap(Device) { return nullptr; }
};

template <>
struct Result<Scalar> : Unchecked<Scalar> {
  static uint64_t box(Scalar value) {
    const uint64_t kind = value.is_boolean()          ? 0
                          : value.is_integral()       ? 1
                          : value.is_floating_point() ? 2
                                                      : 3;
    const complex128 parts = value.to_complex();
    Handle list = nullptr;
    shim.torch_new_list_reserve_size(3, &list);
    shim.torch_list_push_back(list, kind);
    shim.torch_list_push_back(list, kind < 2 ? value.to<uint64_t>() : bit_cast<uint64_t>(parts.real));
    shim.torch_list_push_back(list, bit_cast<uint64_t>(parts.imag));
    return reinterpret_cast<uint64_t>(list);
  }
  static Object wrap(Scalar value) {
    if (value.is_boolean()) return Result<bool>::wrap(value.to<bool>());
    if (value.is_integral()) return Result<int64_t>::wrap(value.to<int64_t>());
    const complex128 parts = value.to_complex();
    return value.is_complex() ? python.PyComplex_FromDoubles(parts.real, parts.imag)
                              : python.PyFloat_FromDouble(parts.real);
  }
};

template <>
struct Result<Tensor> {
  static void check(const Tensor& value) {
    if (!value.defined())
      throw Error(static_cast<const char*>("it returned a Tensor that was never allocated"));
  }
  static uint64_t box(Tensor& value) { return reinterpret_cast<uint64_t>(reference_of(value).release()); }
  static Object wrap(Tensor& value) { return internals.wrap(reference_of(value).get()); }
};

#if defined(OP_BUILDER_HAS_STRING)
template <>
struct Result<std::string> : Unchecked<std::string> {
  static uint64_t box(const std::string& value) {
    Handle text = nullptr;
    shim.torch_new_string_handle(value.data(), value.size(), &text);
    return reinterpret_cast<uint64_t>(text);
  }
  static Object wrap(const std::string& value) {
    return python.PyUnicode_FromStringAndSize(value.data(), value.size());
  }
};
#endif

#if defined(OP_BUILDER_HAS_OPTIONAL)
template <class Item>
struct Result<std::optional<Item>> {
  static void check(const std::optional<Item>& value) {
    if (value) Result<Item>::check(*value);
  }
  static uint64_t box(std::optional<Item>& value) {
    return value ? reinterpret_cast<uint64_t>(new uint64_t(Result<Item>::box(*value))) : 0;
  }
  static Object wrap(std::optional<Item>& value) {
    return value ? Result<Item>::wrap(*value) : shared(internals.none);
  }
};
#endif

#if defined(OP_BUILDER_HAS_VECTOR)
template <class Item>
struct Result<std::vector<Item>> {
  static void check(const std::vector<Item>& values) {
    for (const auto& value : values) Result<Item>::check(value);
  }
  static uint64_t box(std::vector<Item>& values) {
    Handle list = nullptr;
    shim.torch_new_list_reserve_size(values.size(), &list);
    for (auto&& value : values) shim.torch_list_push_back(list, Result<Item>::box(value));
    return reinterpret_cast<uint64_t>(list);
  }
  static Object wrap(std::vector<Item>& values) {
    const Object list = python.PyList_New(values.size());
    for (size_t at = 0; list && at < values.size(); ++at) {
      const Object item = Result<Item>::wrap(values[at]);
      if (!item) return python.Py_DecRef(list), nullptr;
      python.PyList_SetItem(list, at, item);
    }
    return list;
  }
};
#endif

// Autograd and compiled graphs take each result for memory of its own.
struct Distinct {
  const void** seen = nullptr;
  size_t count = 0;

  ~Distinct() { __builtin_free(seen); }
  template <class Value>
  void add(const Value&) {}
  void add(const Tensor& tensor) {
    for (size_t at = 0; at < count && tensor.numel(); ++at) {
      OP_BUILDER_CHECK(seen[at] != tensor.raw_data(), "it returned one tensor as two results");
    }
    void* grown = __builtin_realloc(seen, (count + 1) * sizeof *seen);
    OP_BUILDER_CHECK(grown, "out of memory");
    (seen = static_cast<const void**>(grown))[count++] = tensor.raw_data();
  }
#if defined(OP_BUILDER_HAS_OPTIONAL)
  template <class Item>
  void add(const std::optional<Item>& value) {
    if (value) add(*value);
  }
#endif
#if defined(OP_BUILDER_HAS_VECTOR)
  template <class Item>
  void add(const std::vector<Item>& values) {
    for (const auto& value : values) add(value);
  }
#endif
};

template <class Value>
void give(Call& call, Value& value) {
  Result<Value>::check(value);
#if defined(OP_BUILDER_HAS_VECTOR)
  Distinct().add(value);
#endif
  if (call.objects) {
    call.result = Result<Value>::wrap(value);
  } else {
    call.stack[0] = Result<Value>::box(value);
  }
}

#if defined(OP_BUILDER_HAS_TUPLE)
template <class... Values>
void give(Call& call, std::tuple<Values...>& tuple) {
  ptrdiff_t at = 0;
  const auto put = [&](Object item) {
    if (item) return python.PyTuple_SetItem(call.result, at++, item), true;
    python.Py_DecRef(call.result);
    call.result = nullptr;
    return false;
  };
  std::apply(
      [&](Values&... values) {
        Distinct distinct;
        ((Result<Values>::check(values), distinct.add(values)), ...);
        if (!call.objects) {
          ((call.stack[at++] = Result<Values>::box(values)), ...);
        } else if ((call.result = python.PyTuple_New(sizeof...(Values)))) {
          static_cast<void>((put(Result<Values>::wrap(values)) && ...));
        }
      },
      tuple);
}
#endif

}  // namespace op_builder::detail
