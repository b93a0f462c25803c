// The functions of torch's stable C ABI (2.10) that a binding uses, looked up when the op is loaded.
// Declaring them here saves parsing torch's headers and linking its libraries, most of a small op's build.
#pragma once

#include <op_builder/dtype.h>

namespace op_builder::detail {

using Handle = void*;
using Status = int32_t;

// X(result, name, parameters)
#define OP_BUILDER_SHIM(X)                                      \
  X(Status, aoti_torch_delete_tensor_object, (Handle))          \
  X(Status, aoti_torch_get_data_ptr, (Handle, void**))          \
  X(Status, aoti_torch_get_dim, (Handle, int64_t*))             \
  X(Status, aoti_torch_get_sizes, (Handle, int64_t**))          \
  X(Status, aoti_torch_get_strides, (Handle, int64_t**))        \
  X(Status, aoti_torch_get_dtype, (Handle, int32_t*))           \
  X(Status, aoti_torch_get_device_type, (Handle, int32_t*))     \
  X(Status, aoti_torch_get_device_index, (Handle, int32_t*))    \
  X(size_t, aoti_torch_dtype_element_size, (int32_t))           \
  X(int32_t, aoti_torch_device_type_cpu, ())                    \
  X(bool, aoti_torch_grad_mode_is_enabled, ())                  \
  X(Status, aoti_torch_create_device_guard, (int32_t, Handle*)) \
  X(Status, aoti_torch_delete_device_guard, (Handle))           \
  X(Status, torch_list_size, (Handle, size_t*))                 \
  X(Status, torch_list_get_item, (Handle, size_t, uint64_t*))   \
  X(Status, torch_delete_list, (Handle))                        \
  X(Status, torch_parallel_for, (int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*))

struct Shim {
#define OP_BUILDER_MEMBER(result, name, parameters) result(*name) parameters;
  OP_BUILDER_SHIM(OP_BUILDER_MEMBER)
#undef OP_BUILDER_MEMBER
  // Null under a torch that was built without that device.
  Status (*aoti_torch_get_current_cuda_stream)(int32_t, void**);
  Status (*aoti_torch_get_current_sycl_queue)(void**);
  // Null if Python does their work. A handle is an at::Tensor*, and an at::Tensor is a TensorImpl*.
  bool (*requires_grad)(const void* tensor_impl);
  void (*bump_version)(Handle);

  static constexpr int32_t kDTypes = 64;
  DType dtypes[kDTypes];
  int32_t cpu;
};

static Shim shim;

}  // namespace op_builder::detail

// Returns the name of a function that this torch lacks, or null.
extern "C" OP_BUILDER_EXPORT const char* op_builder_attach_1(void* (*find)(void*, const char*), void* torch,
                                                             bool (*requires_grad)(const void*),
                                                             void (*bump_version)(void*)) {
  using namespace op_builder;
  using detail::shim;
#define OP_BUILDER_FIND(name) (shim.name = reinterpret_cast<decltype(shim.name)>(find(torch, #name)))
#define OP_BUILDER_REQUIRE(result, name, parameters) \
  if (!OP_BUILDER_FIND(name)) return #name;
  OP_BUILDER_SHIM(OP_BUILDER_REQUIRE)
  OP_BUILDER_FIND(aoti_torch_get_current_cuda_stream);
  OP_BUILDER_FIND(aoti_torch_get_current_sycl_queue);
  shim.requires_grad = requires_grad;
  shim.bump_version = bump_version;
  shim.cpu = shim.aoti_torch_device_type_cpu();

#define OP_BUILDER_GETTER(ours, theirs) "aoti_torch_dtype_" #theirs,
  int32_t ours = 0;
  static constexpr const char* getters[] = {OP_BUILDER_DTYPES(OP_BUILDER_GETTER)};
  for (const char* getter : getters) {
    const auto code = reinterpret_cast<int32_t (*)()>(find(torch, getter));
    ++ours;
    if (code && code() < shim.kDTypes) shim.dtypes[code()] = static_cast<DType>(ours);
  }
  return nullptr;
}
