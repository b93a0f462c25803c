// at::Tensor. Its operators, and those of namespace at, are the ones that the sources name.
#pragma torch uses("add_", "sub_", "mul_", "div_", "bitwise_and_", "bitwise_or_", "bitwise_xor_",           \
                   "bitwise_not", "neg", "fill_", "copy_", "select", "add", "sub", "mul", "div",            \
                   "remainder", "remainder_", "bitwise_and", "bitwise_or", "bitwise_xor", "lt", "le", "gt", \
                   "ge", "eq", "ne", "item", "to", "var", "std", "var_mean", "std_mean", "empty_like")
#pragma once

#include "handle.h"
#include "scalar.h"

#pragma torch copy("torch/headeronly/core/TensorAccessor.h")
#pragma torch copy("ATen/core/TensorAccessor.h")
#pragma torch copy("ATen/core/Reduction.h")
#pragma torch copy("c10/core/Stream.h")

namespace c10 {

// Operators name these. None can be made, so they keep an overload in its place, and can be left out of a
// call.
#define OP_BUILDER_ABSENT(name) \
  struct name {                 \
    name() = delete;            \
    name(const name&) {}        \
    ~name() {}                  \
                                \
   private:                     \
    void* pointer;              \
  }
OP_BUILDER_ABSENT(Storage);
OP_BUILDER_ABSENT(SymBool);
enum class QScheme : uint8_t;

}  // namespace c10

namespace at {

OP_BUILDER_ABSENT(Generator);
OP_BUILDER_ABSENT(Dimname);
#undef OP_BUILDER_ABSENT
using DimnameList = c10::ArrayRef<Dimname>;
#pragma torch take("ATen/core/ATen_fwd.h", "using TensorList", "using ITensorListRef", \
                   "using OptionalIntArrayRef", "using OptionalSymIntArrayRef")

namespace indexing {
struct TensorIndex;
}

class TensorBase {
 public:
  TensorBase() = default;
  TensorBase(const TensorBase&) = default;
  TensorBase(TensorBase&&) noexcept = default;
  TensorBase& operator=(const TensorBase&) & = default;
  TensorBase& operator=(TensorBase&&) & noexcept = default;

  TensorBase contiguous(MemoryFormat format = MemoryFormat::Contiguous) const {
    return is_contiguous(format) ? *this : __dispatch_contiguous(format);
  }
  const void* const_data_ptr() const { return impl_->data(); }
  void* mutable_data_ptr() const { return impl_->mutable_data(); }

#pragma torch take("ATen/core/TensorBase.h", "bool defined(", "void reset(", "bool is_same(",                \
                   "string toString(", "int64_t dim(", "int64_t ndimension(", "int64_t numel()",             \
                   "int64_t size(int64_t", "int64_t stride(int64_t", "IntArrayRef sizes()",                  \
                   "IntArrayRef strides()", "int64_t storage_offset(", "bool is_contiguous(",                \
                   "size_t nbytes(", "size_t itemsize(", "int64_t element_size(", "ScalarType scalar_type(", \
                   "TypeMeta dtype(", "bool is_complex(", "bool is_floating_point(", "Layout layout()",      \
                   "bool is_sparse(", "Device device(", "DeviceIndex get_device()", "bool is_cpu(",          \
                   "bool is_cuda(", "bool is_meta(", "TensorOptions options()", "void* data_ptr()",          \
                   "_data_ptr() const;", "T* data_ptr() const;", "accessor() const&", "accessor() &&",       \
                   "> packed_accessor32()", "> packed_accessor64()", "bool requires_grad(", "bool is_leaf(", \
                   "& set_requires_grad(", "& requires_grad_(", "int64_t _version(", "bool is_view(",        \
                   "bool is_non_overlapping_and_dense(", "TensorBase data()")

 protected:
  op_builder::light::Handle impl_;

 private:
#pragma torch take("ATen/core/TensorBase.h", "TensorBase __dispatch_contiguous(")
};

// What the deprecated Tensor::type() is still asked.
class DeprecatedTypeProperties {
 public:
  explicit DeprecatedTypeProperties(const TensorBase& tensor)
      : is_cuda_(tensor.device().is_cuda()), dtype_(tensor.scalar_type()) {}
  bool is_cuda() const { return is_cuda_; }
  ScalarType scalarType() const { return dtype_; }

 private:
  bool is_cuda_;
  ScalarType dtype_;
};

class Tensor : public TensorBase {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  explicit Tensor(const TensorBase& base) : TensorBase(base) {}
  Tensor(TensorBase&& base) : TensorBase(std::move(base)) {}
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;

  DeprecatedTypeProperties type() const { return DeprecatedTypeProperties(*this); }
  using TensorBase::size;
  using TensorBase::stride;

#pragma torch take("ATen/core/TensorBody.h", "Tensor contiguous(", "Tensor toType(", "Tensor cpu(",         \
                   "Tensor cuda(", "T * data(", "T item(", "Tensor data(", "> packed_accessor()", ") && {", \
                   "Tensor operator~(", "Tensor operator-(", "Tensor operator[](", "& operator+=(",         \
                   "& operator-=(", "& operator*=(", "& operator/=(", "& operator&=(", "& operator|=(",     \
                   "& operator^=(", "at::indexing::TensorIndex> indices", "Tensor var(int",                 \
                   "Tensor std(int", "TypeMeta type_meta,", "& set_requires_grad(", "& requires_grad_(")

#include "members.h"
};

#pragma torch take("ATen/core/Formatting.h", "std::ostream& print(", "void print(", "const Tensor & t) {")
#pragma torch take("ATen/DeviceGuard.h", "device_of(const")

}  // namespace at

#include "functions.h"

namespace at {
#pragma torch take("ATen/Functions.h", "int dim) {", "int64_t numel(", "int64_t size(", "int64_t stride(", \
                   "bool is_complex(", "bool is_floating_point(")
}  // namespace at

#pragma torch copy("ATen/TensorOperators.h")
