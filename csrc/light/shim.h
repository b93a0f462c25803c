// The functions of torch's C interface that read a tensor. A handle is the address of an at::Tensor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace op_builder::light {

using Status = int32_t;

extern "C" {
Status aoti_torch_new_tensor_handle(const void* tensor, void** copy);
Status aoti_torch_delete_tensor_object(void* tensor);
Status aoti_torch_get_dim(const void* tensor, int64_t* dim);
Status aoti_torch_get_numel(const void* tensor, int64_t* numel);
Status aoti_torch_get_size(const void* tensor, int64_t dimension, int64_t* size);
Status aoti_torch_get_sizes(const void* tensor, const int64_t** sizes);
Status aoti_torch_get_strides(const void* tensor, const int64_t** strides);
Status aoti_torch_get_storage_offset(const void* tensor, int64_t* offset);
Status aoti_torch_get_dtype(const void* tensor, int32_t* dtype);
Status aoti_torch_get_layout(const void* tensor, int32_t* layout);
Status aoti_torch_get_device_type(const void* tensor, int32_t* type);
Status aoti_torch_get_device_index(const void* tensor, int32_t* index);
Status aoti_torch_is_contiguous(const void* tensor, bool* is_contiguous);
Status torch_get_const_data_ptr(const void* tensor, const void** data);
Status torch_get_mutable_data_ptr(const void* tensor, void** data);
size_t aoti_torch_dtype_element_size(int32_t dtype);
}

}  // namespace op_builder::light
