// A call whose results Python's outputs() allocates: the quick form of `Filling` in
// op_builder/live/results.py.
#pragma once

#include <op_builder/detail/gate.h>

namespace op_builder::detail {

struct Filling {
  Object outputs, into;
  Object finish;  // takes what outputs() returned, and the arguments, where that needs a closer look
  int64_t results;
};

// Whether the last of these values is a plain tensor, whose memory no tensor before it shares.
static bool is_fresh(const Object* values, ptrdiff_t last) {
  if (OP_BUILDER_TYPE_OF(values[last]) != internals.tensor_type) return false;
  const char* impl = OP_BUILDER_IMPL_OF(values[last]);
  if (OP_BUILDER_WORD_OF(impl, keys_offset) & ~internals.plain_keys || internals.requires_grad(impl))
    return false;
  for (ptrdiff_t at = 0; at < last; ++at) {
    const Object type = OP_BUILDER_TYPE_OF(values[at]);
    if ((type == internals.tensor_type || python.PyType_IsSubtype(type, internals.tensor_type)) &&
        OP_BUILDER_WORD_OF(OP_BUILDER_IMPL_OF(values[at]), storage_offset) ==
            OP_BUILDER_WORD_OF(impl, storage_offset)) {
      return false;
    }
  }
  return true;
}

static Object fill(Object self, const Object* args, ptrdiff_t count) {
  const Filling& filling = OP_BUILDER_STATE_OF(Filling, self);
  const Object made = python.PyObject_VectorcallDict(filling.outputs, args, count, nullptr);
  if (!made) return nullptr;
  Object values[1 + kMostArguments];
  values[0] = made;
  __builtin_memcpy(values + 1, args, count * sizeof(Object));
  bool is_plain = filling.results == 1 || (OP_BUILDER_TYPE_OF(made) == internals.tuple_type &&
                                           python.PyTuple_Size(made) == filling.results);
  for (ptrdiff_t at = 0; is_plain && at < filling.results; ++at) {
    values[1 + count + at] = filling.results == 1 ? made : python.PyTuple_GetItem(made, at);
    is_plain = is_fresh(values + 1, count + at);
  }
  const Object done =
      is_plain ? python.PyObject_VectorcallDict(filling.into, values + 1, count + filling.results, nullptr)
               : python.PyObject_VectorcallDict(filling.finish, values, 1 + count, nullptr);
  const bool returns_made = is_plain && done;
  python.Py_DecRef(returns_made ? done : made);
  return returns_made ? made : done;
}

}  // namespace op_builder::detail

extern "C" {
OP_BUILDER_EXPORT op_builder::detail::Method op_builder_fill_2 = {
    "fill", reinterpret_cast<void*>(op_builder::detail::fill), op_builder::detail::kFastCall, nullptr};
}
