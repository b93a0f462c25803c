// What a tensor holds: one counted reference to a TensorImpl, as torch's does. TensorImpl's layout is never
// used.
#pragma once

#include "options.h"
#include "shim.h"

namespace at {
class Tensor;
}

namespace c10 {

// Never made here, so only the functions that libc10 exports are declared.
struct TensorImpl {
#pragma torch take("c10/core/TensorImpl.h", "set_requires_grad(bool requires_grad);",                  \
                   "bool requires_grad() const;", "bool compute_channels_last_contiguous_2d() const;", \
                   "bool compute_channels_last_contiguous_3d() const;",                                \
                   "bool compute_non_overlapping_and_dense() const;")
};

struct UndefinedTensorImpl : TensorImpl {
  static UndefinedTensorImpl _singleton;
};

}  // namespace c10

namespace op_builder::light {

// It answers `impl_->sizes()` and the like, so that at::TensorBase can be made of torch's own member
// functions. Nothing is remembered, since any operator may change a tensor's sizes or storage.
#pragma torch expect("ATen/core/TensorBase.h", "c10::intrusive_ptr<TensorImpl, UndefinedTensorImpl> impl_;")
class Handle {
 public:
  Handle() noexcept = default;
  Handle(const Handle& other) {
    if (!other) return;
    void* copy = other.read(aoti_torch_new_tensor_handle, "a copy");
    impl_ = *static_cast<c10::TensorImpl**>(copy);
    ::operator delete(copy);
  }
  Handle(Handle&& other) noexcept : impl_(other.impl_) { other.impl_ = undefined(); }
  Handle& operator=(Handle other) noexcept {
    std::swap(impl_, other.impl_);
    return *this;
  }
  ~Handle() {
    if (impl_ != undefined()) aoti_torch_delete_tensor_object(new c10::TensorImpl*(impl_));
  }

  operator bool() const { return impl_ != undefined(); }
  bool operator==(const Handle& other) const { return impl_ == other.impl_; }
  const Handle* operator->() const { return this; }
  void reset() { *this = Handle(); }

  int64_t dim() const { return read(aoti_torch_get_dim, "dimensions"); }
  int64_t numel() const { return read(aoti_torch_get_numel, "a number of elements"); }
  int64_t storage_offset() const { return read(aoti_torch_get_storage_offset, "a storage offset"); }
  c10::IntArrayRef sizes() const { return {read(aoti_torch_get_sizes, "sizes"), static_cast<size_t>(dim())}; }
  c10::IntArrayRef strides() const {
    return {read(aoti_torch_get_strides, "strides"), static_cast<size_t>(dim())};
  }
  int64_t size(int64_t dimension) const {
    int64_t size;
    if (aoti_torch_get_size(this, c10::maybe_wrap_dim(dimension, dim(), false), &size)) lacks("that size");
    return size;
  }
  const void* data() const { return read(torch_get_const_data_ptr, "a data pointer"); }
  void* mutable_data() const { return read(torch_get_mutable_data_ptr, "a data pointer"); }

  caffe2::TypeMeta dtype() const {
    return caffe2::TypeMeta::fromScalarType(
        static_cast<c10::ScalarType>(read(aoti_torch_get_dtype, "a dtype")));
  }
  size_t itemsize() const {
    if (!*this) lacks("a dtype");
    return dtype().itemsize();
  }
  c10::Layout layout() const { return static_cast<c10::Layout>(read(aoti_torch_get_layout, "a layout")); }
  bool is_sparse() const { return layout() == c10::kSparse; }

  c10::Device device() const { return {device_type(), get_device()}; }
  c10::DeviceIndex get_device() const {
    return static_cast<c10::DeviceIndex>(read(aoti_torch_get_device_index, "a device"));
  }
  bool is_cpu() const { return *this && device_type() == c10::kCPU; }
  bool is_cuda() const { return *this && device_type() == c10::kCUDA; }
  bool is_meta() const { return *this && device_type() == c10::kMeta; }

  bool is_contiguous(c10::MemoryFormat format) const {
    const bool is_row_major = read(aoti_torch_is_contiguous, "an order of elements");
    if (format != c10::MemoryFormat::ChannelsLast && format != c10::MemoryFormat::ChannelsLast3d)
      return is_row_major;
    // Like torch, these two know nothing of symbolic sizes, for which sizes() throws.
    if (sizes().size() != (format == c10::MemoryFormat::ChannelsLast ? 4 : 5)) return false;
    return dim() == 4 ? impl_->compute_channels_last_contiguous_2d()
                      : impl_->compute_channels_last_contiguous_3d();
  }

  bool is_non_overlapping_and_dense() const {
    return is_contiguous(c10::MemoryFormat::Contiguous) ||
           (!sizes().empty() && impl_->compute_non_overlapping_and_dense());
  }

  bool requires_grad() const { return impl_->requires_grad(); }
  void set_requires_grad(bool value) const { impl_->set_requires_grad(value); }

 private:
  static c10::TensorImpl* undefined() { return &c10::UndefinedTensorImpl::_singleton; }

  c10::DeviceType device_type() const {
    return static_cast<c10::DeviceType>(read(aoti_torch_get_device_type, "a device"));
  }

  // torch's C functions catch what was thrown, and return a status.
  [[noreturn]] static void lacks(const char* what) {
    c10::detail::torchCheckFail(__func__, __FILE__, __LINE__,
                                std::string("this tensor does not have ") + what);
  }
  template <class T>
  T read(Status (*getter)(const void*, T*), const char* what) const {
    T value;
    if (getter(this, &value)) lacks(what);
    return value;
  }

  c10::TensorImpl* impl_ = undefined();
};

}  // namespace op_builder::light
