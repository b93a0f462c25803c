// The generated binding's working parts. Only that one file includes this.
#pragma once

#include <op_builder/detail/device.h>
#include <op_builder/tensor.h>

namespace op_builder::detail {

// One call of an op: it checks the tensors, guards their device, and reports errors under the op's name.
class Call {
 public:
  Call(const char* op, bool refuses_gradients)
      : op_(op),
        refuses_gradients_(refuses_gradients && shim.requires_grad &&
                           shim.aoti_torch_grad_mode_is_enabled()) {}
  ~Call() {
    if (guard_) shim.aoti_torch_delete_device_guard(guard_);
  }

  void read(Handle tensor, const char* name, bool written, TensorView& view) {
    int32_t dtype = 0, device_type = 0;
    const Status failed =
        shim.aoti_torch_get_data_ptr(tensor, &view.data_) | shim.aoti_torch_get_dim(tensor, &view.dim_) |
        shim.aoti_torch_get_sizes(tensor, &view.sizes_) |
        shim.aoti_torch_get_strides(tensor, &view.strides_) | shim.aoti_torch_get_dtype(tensor, &dtype) |
        shim.aoti_torch_get_device_type(tensor, &device_type) |
        shim.aoti_torch_get_device_index(tensor, &view.device_index_);
    if (failed) fail(name, " is not a dense tensor");
    view.numel_ = 1;
    for (int64_t d = 0; d < view.dim_; ++d) view.numel_ *= view.sizes_[d];
    view.dtype_ = dtype < shim.kDTypes ? shim.dtypes[dtype] : DType::Other;
    view.element_size_ = static_cast<int32_t>(shim.aoti_torch_dtype_element_size(dtype));
    view.name_ = name;
    view.launch_ = &launch_;
    if (device_type == shim.cpu) view.device_index_ = -1;

    if (!first_) first_ = name, device_type_ = device_type, device_ = view.device_index_;
    if (device_type != device_type_ || view.device_index_ != device_) {
      fail("all tensors must be on one device, but ", first_, " is on ", place(device_).what(), " and ", name,
           " on ", place(view.device_index_).what());
    }
    if (refuses_gradients_ && shim.requires_grad(*static_cast<void**>(tensor))) {
      fail("it writes to its arguments and has no backward, but ", name,
           " requires a gradient. Call it under torch.no_grad(), or detach the arguments.");
    }
    if (written && shim.bump_version) shim.bump_version(tensor);
  }

  template <class Body>
  void run(const Body& body) {
    run([](const void* it) { (*static_cast<const Body*>(it))(); }, &body);
  }

 private:
  __attribute__((noinline)) void run(void (*body)(const void*), const void* context) {
    if (device_ >= 0) {
      if (shim.aoti_torch_create_device_guard(device_, &guard_) ||
          !current_stream(device_, &launch_.stream)) {
        fail("torch gave no stream for ", place(device_).what());
      }
    }
    try {
      body(context);
      if (launch_.finish) launch_.finish();
    } catch (const std::exception& error) {
      if (launch_.finish) launch_.finish();
      take_launch_error();  // or the next call would be blamed
      fail(error.what());
    } catch (...) {
      fail("the kernel threw something that is not a std::exception");
    }
    if (const char* error = take_launch_error()) fail("the launch failed: ", error);
  }

  static Error place(int32_t device) { return device < 0 ? Error("the CPU") : Error("GPU ", device); }

  template <class... Parts>
  [[noreturn]] __attribute__((cold, noinline)) void fail(Parts... parts) const {
    throw Error(op_, ": ", parts...);
  }

  const char* op_;
  bool refuses_gradients_;
  const char* first_ = nullptr;
  int32_t device_type_ = 0, device_ = -1;
  Handle guard_ = nullptr;
  Launch launch_;
};

// A value from the dispatcher's stack, which the kernel owns. Constructors take ownership and never throw.
template <class Scalar>
class Argument {
 public:
  Argument() = default;
  explicit Argument(uint64_t bits) { take(bits); }
  void take(uint64_t bits) { __builtin_memcpy(&value_, &bits, sizeof value_); }
  void read(Call&, const char*, bool) {}
  Scalar get() const { return value_; }

 private:
  Scalar value_;
};

template <>
class Argument<TensorView> {
 public:
  Argument() = default;
  explicit Argument(uint64_t bits) { take(bits); }
  Argument(const Argument&) = delete;
  ~Argument() {
    if (handle_) shim.aoti_torch_delete_tensor_object(handle_);
  }
  void take(uint64_t bits) { handle_ = reinterpret_cast<Handle>(bits); }
  void read(Call& call, const char* name, bool written) { call.read(handle_, name, written, view_); }
  const TensorView& get() const { return view_; }

 private:
  Handle handle_ = nullptr;
  TensorView view_;
};

template <class T>
class Argument<Span<T>> {
 public:
  explicit Argument(uint64_t bits) {
    const Handle list = reinterpret_cast<Handle>(bits);
    shim.torch_list_size(list, &size_);
    items_ = new Argument<T>[size_];
    values_ = new T[size_];
    for (size_t i = 0; i < size_; ++i) {
      shim.torch_list_get_item(list, i, &bits);
      items_[i].take(bits);
    }
    shim.torch_delete_list(list);
  }
  Argument(const Argument&) = delete;
  ~Argument() {
    delete[] items_;
    delete[] values_;
  }
  void read(Call& call, const char* name, bool written) {
    for (size_t i = 0; i < size_; ++i) {
      items_[i].read(call, name, written);
      values_[i] = items_[i].get();
    }
  }
  Span<T> get() const { return {values_, static_cast<int64_t>(size_)}; }

 private:
  size_t size_ = 0;
  Argument<T>* items_;
  T* values_;
};

#if defined(OP_BUILDER_HAS_OPTIONAL)
template <class T>
class Argument<std::optional<T>> {
 public:
  explicit Argument(uint64_t bits) : present_(bits != 0) {
    const uint64_t* boxed = reinterpret_cast<uint64_t*>(bits);
    if (present_) value_.take(*boxed);
    delete boxed;
  }
  void read(Call& call, const char* name, bool written) {
    if (present_) value_.read(call, name, written);
  }
  std::optional<T> get() const { return present_ ? std::optional<T>(value_.get()) : std::nullopt; }

 private:
  bool present_;
  Argument<T> value_;
};
#endif

void run_in_parallel(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                     const void* context) {
  // torch's C function would drop an exception's message, so the first one is carried out by hand.
  struct Work {
    decltype(body) run;
    const void* context;
    bool failed;
    std::exception_ptr error;
  } work{body, context, false, nullptr};
  const auto part = [](int64_t from, int64_t to, void* pointer) {
    Work& shared = *static_cast<Work*>(pointer);
    try {
      shared.run(from, to, shared.context);
    } catch (...) {
      if (!__atomic_exchange_n(&shared.failed, true, __ATOMIC_ACQ_REL))
        shared.error = std::current_exception();
    }
  };
  const Status failed = shim.torch_parallel_for(begin, end, grain, part, &work);
  if (work.error) std::rethrow_exception(work.error);
  OP_BUILDER_CHECK(!failed, "torch refused a parallel_for with the grain ", grain);
}

}  // namespace op_builder::detail
