// All that a kernel op includes: TensorView, Span, OP_BUILDER_CHECK, dispatch, parallel_for and stream.
#pragma once

#include <op_builder/dtype.h>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

struct CUstream_st;
struct ihipStream_t;

namespace op_builder {

// A list argument, or a tensor's sizes or strides. It is valid until the op returns.
template <class T>
class Span {
 public:
  using is_span = bool;

  Span() = default;
  Span(const T* data, int64_t size) : data_(data), size_(size) {}

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const T* data() const { return data_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  const T& operator[](int64_t index) const { return data_[index]; }

  bool operator==(Span other) const {
    bool equal = size_ == other.size_;
    for (int64_t i = 0; equal && i < size_; ++i) equal = data_[i] == other.data_[i];
    return equal;
  }
  bool operator!=(Span other) const { return !(*this == other); }

 private:
  const T* data_ = nullptr;
  int64_t size_ = 0;
};

namespace detail {

class Call;

// What the tensors of one call share.
struct Launch {
  void* stream = nullptr;
  // Set by a backend whose work must be waited for before the op returns.
  void (*finish)() = nullptr;
};

void run_in_parallel(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                     const void* context);

}  // namespace detail

// A tensor, without owning it. It is valid on the host until the op returns; kernels take its data<T>().
class TensorView {
 public:
  // The first element, after checking the dtype. Strides are the author's to check.
  template <class T>
  T* data() const {
    OP_BUILDER_CHECK(dtype_ == DTypeOf<T>::value, name_, " is ", dtype_, "; expected ", DTypeOf<T>::value);
    return static_cast<T*>(data_);
  }
  void* raw_data() const { return data_; }

  DType dtype() const { return dtype_; }
  int64_t element_size() const { return element_size_; }
  int64_t numel() const { return numel_; }
  int64_t dim() const { return dim_; }
  Span<int64_t> sizes() const { return {sizes_, dim_}; }
  Span<int64_t> strides() const { return {strides_, dim_}; }
  // A negative dimension counts from the end. Strides are in elements.
  int64_t size(int64_t dimension) const { return sizes_[wrap(dimension)]; }
  int64_t stride(int64_t dimension) const { return strides_[wrap(dimension)]; }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int64_t d = dim_ - 1; d >= 0 && numel_ > 0; expected *= sizes_[d--]) {
      if (sizes_[d] != 1 && strides_[d] != expected) return false;
    }
    return true;
  }

  bool is_cpu() const { return device_index_ < 0; }
  // -1 on the CPU.
  int device_index() const { return device_index_; }

 private:
  friend class detail::Call;
  friend detail::Launch& launch_of(const TensorView& tensor) { return *tensor.launch_; }

  int64_t wrap(int64_t dimension) const {
    OP_BUILDER_CHECK(-dim_ <= dimension && dimension < dim_, name_, " has ", dim_, " dimensions, so none is ",
                     dimension);
    return dimension < 0 ? dimension + dim_ : dimension;
  }

  void* data_;
  int64_t *sizes_, *strides_;
  int64_t dim_, numel_;
  const char* name_;
  detail::Launch* launch_;
  DType dtype_;
  int32_t element_size_, device_index_;
};

// Calls body(begin, end) on parts of the range, on torch's threads. A part has at least `grain` items.
template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  if (end - begin > grain) {
    const auto part = [](int64_t from, int64_t to, const void* it) {
      (*static_cast<const Body*>(it))(from, to);
    };
    detail::run_in_parallel(begin, end, grain, part, &body);
  } else if (begin < end) {
    body(begin, end);
  }
}

// torch's current stream on the tensor's device. For SYCL, include <op_builder/sycl.h>.
#if defined(OP_BUILDER_CUDA)
inline CUstream_st* stream(const TensorView& tensor) {
  return static_cast<CUstream_st*>(launch_of(tensor).stream);
}
#elif defined(OP_BUILDER_ROCM)
inline ihipStream_t* stream(const TensorView& tensor) {
  return static_cast<ihipStream_t*>(launch_of(tensor).stream);
}
#endif

}  // namespace op_builder

// The op's own functions, declared from its schemas.
#if __has_include(<op_builder_signatures.h>)
#include <op_builder_signatures.h>
#endif
