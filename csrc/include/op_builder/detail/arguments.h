// An argument of each type. `take` owns a value of the dispatcher's stack, and never throws. `parse` borrows
// a Python object, or says that it is unsure of it. `read` makes the `value` that the function gets.
#pragma once

#include <op_builder/detail/call.h>

namespace op_builder::detail {

template <class Value>
struct Argument;

// For all but tensors, and what holds them, `read` has nothing left to do.
template <class Value>
struct Plain {
  Value value;
  void take(uint64_t bits) { __builtin_memcpy(&value, &bits, sizeof value); }
  void read(Call&, const char*, int) {}
};

template <>
struct Argument<int64_t> : Plain<int64_t> {
  bool parse(Object object) {
    int overflow = OP_BUILDER_TYPE_OF(object) != internals.int_type;
    if (!overflow) value = python.PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
  }
};

template <>
struct Argument<double> : Plain<double> {
  bool parse(Object object) {
    if (OP_BUILDER_TYPE_OF(object) != internals.float_type) return false;
    value = python.PyFloat_AsDouble(object);
    return true;
  }
};

template <>
struct Argument<bool> : Plain<bool> {
  bool parse(Object object) { return (value = object == internals.yes) || object == internals.no; }
};

template <>
struct Argument<DType> : Plain<DType> {
  void take(uint64_t bits) {
    const uint32_t code = static_cast<uint32_t>(bits);
    value = code < Shim::kDTypes ? shim.dtypes[code] : DType::Other;
  }
  bool parse(Object object) {
    for (int32_t at = 1; at < kDTypeCount; ++at) {
      value = static_cast<DType>(at);
      if (python.PyTuple_GetItem(internals.dtypes, at) == object) return shim.dtype_codes[at] >= 0;
    }
    return false;
  }
};

template <>
struct Argument<Device> {
  Device value;
  int32_t type, index;

  void take(uint64_t bits) { type = static_cast<int32_t>(bits >> 32), index = static_cast<int32_t>(bits); }
  bool parse(Object) { return false; }
  void read(Call& call, const char* name, int) {
    if (type != shim.cpu) {
      if (type != shim.gpu || (index < 0 && shim.aoti_torch_get_current_device_index(&index))) {
        call.fail("%s is neither the CPU nor a device of this back end", name);
      }
      value = Device(index);
    }
    // The device of the tensors, if there are any, is the one that the op runs on. They are read first.
    if (!call.first) call.place(name, value.index());
  }
};

template <>
struct Argument<TensorView> {
  TensorView value;
  Handle handle, owned = nullptr;

  ~Argument() {
    if (owned) shim.aoti_torch_delete_tensor_object(owned);
  }
  void take(uint64_t bits) { handle = owned = reinterpret_cast<Handle>(bits); }
  bool parse(Object object) {
    const Object type = OP_BUILDER_TYPE_OF(object);
    handle = OP_BUILDER_HANDLE_OF(object);
    return type == internals.tensor_type || python.PyType_IsSubtype(type, internals.tensor_type);
  }
  void read(Call& call, const char* name, int role) { call.read(handle, name, role, value); }
};

// A Python list is the call's own: the gate or the dispatcher made it, so no other thread changes it.
template <class Item>
struct Argument<Span<Item>> {
  Span<Item> value;
  size_t size = 0;
  Argument<Item>* items = nullptr;
  Item* values = nullptr;

  ~Argument() {
    delete[] items;
    delete[] values;
  }
  void take(uint64_t bits) {
    const Handle list = reinterpret_cast<Handle>(bits);
    shim.torch_list_size(list, &size);
    items = new Argument<Item>[size];
    for (size_t at = 0; at < size; ++at) {
      shim.torch_list_get_item(list, at, &bits);
      items[at].take(bits);
    }
    shim.torch_delete_list(list);
  }
  bool parse(Object list) {
    if (OP_BUILDER_TYPE_OF(list) != internals.list_type) return false;
    size = python.PyList_Size(list);
    items = new Argument<Item>[size];
    for (size_t at = 0; at < size; ++at) {
      if (!items[at].parse(python.PyList_GetItem(list, at))) return false;
    }
    return true;
  }
  void read(Call& call, const char* name, int role) {
    values = new Item[size];
    for (size_t at = 0; at < size; ++at) {
      items[at].read(call, name, role);
      values[at] = items[at].value;
    }
    value = {values, static_cast<int64_t>(size)};
  }
};

#if defined(OP_BUILDER_HAS_SCALAR)
// The stable ABI has no scalar, so it crosses as three integers: its kind, and the bits of its parts.
template <>
struct Argument<Scalar> : Plain<Scalar> {
  void take(uint64_t bits) {
    Argument<Span<int64_t>> list;
    list.take(bits);
    if (list.size != 3) return;
    const int64_t kind = list.items[0].value, first = list.items[1].value;
    const complex128 parts(bit_cast<double>(first), bit_cast<double>(list.items[2].value));
    value = kind == 0   ? Scalar(first != 0)
            : kind == 1 ? Scalar(first)
            : kind == 2 ? Scalar(parts.real)
                        : parts;
  }
  bool parse(Object object) {
    return parse_as<double>(object) || parse_as<int64_t>(object) || parse_as<bool>(object);
  }

  template <class Number>
  bool parse_as(Object object) {
    Argument<Number> number;
    if (!number.parse(object)) return false;
    value = number.value;
    return true;
  }
};
#endif

#if defined(OP_BUILDER_HAS_STRING_VIEW)
template <>
struct Argument<std::string_view> : Plain<std::string_view> {
  Handle owned = nullptr;

  ~Argument() {
    if (owned) shim.torch_delete_string(owned);
  }
  void take(uint64_t bits) {
    const char* text = nullptr;
    size_t size = 0;
    owned = reinterpret_cast<Handle>(bits);
    shim.torch_string_c_str(owned, &text);
    shim.torch_string_length(owned, &size);
    value = {text, size};
  }
  bool parse(Object object) {
    ptrdiff_t size = 0;
    const char* text = python.PyUnicode_AsUTF8AndSize(object, &size);
    if (!text) return python.PyErr_Clear(), false;
    value = {text, static_cast<size_t>(size)};
    return true;
  }
};
#endif

#if defined(OP_BUILDER_HAS_OPTIONAL)
template <class Item>
struct Argument<std::optional<Item>> {
  std::optional<Item> value;
  bool is_present = false;
  Argument<Item> item;

  void take(uint64_t bits) {
    const uint64_t* boxed = reinterpret_cast<uint64_t*>(bits);
    if ((is_present = boxed)) item.take(*boxed);
    delete boxed;
  }
  bool parse(Object object) { return !(is_present = object != internals.none) || item.parse(object); }
  void read(Call& call, const char* name, int role) {
    if (!is_present) return;
    item.read(call, name, role);
    value = item.value;
  }
};
#endif

}  // namespace op_builder::detail
