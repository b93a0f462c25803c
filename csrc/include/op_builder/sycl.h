// For kernel ops in SYCL: <op_builder/tensor.h>, and the queue to submit to.
#pragma once

#include <op_builder/tensor.h>

#include <sycl/sycl.hpp>

namespace op_builder {
namespace detail {

inline sycl::queue& cpu_queue() {
  // Never destroyed: at exit, the SYCL runtime may be gone first.
  static sycl::queue* queue = [] {
    try {
      const auto rethrow = [](sycl::exception_list errors) {
        for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
      };
      return new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order());
    } catch (const sycl::exception& error) {
      throw Error("SYCL has no CPU device (", error.what(), "). Install Intel's OpenCL CPU runtime.");
    }
  }();
  return *queue;
}

}  // namespace detail

// torch's current queue for an XPU tensor. For a CPU tensor, a queue on the CPU device that the op waits for.
inline sycl::queue& stream(const TensorView& tensor) {
  if (!tensor.is_cpu()) return *static_cast<sycl::queue*>(detail::stream_of(tensor));
  sycl::queue& queue = detail::cpu_queue();
  // An argument may be another library's, whose binding must wait too.
  if (detail::Launch* launch = launch_of(tensor))
    launch->finish = [] { detail::cpu_queue().wait_and_throw(); };
  detail::shim.wait_for_host_queue = [](bool reports) {
    reports ? detail::cpu_queue().wait_and_throw() : detail::cpu_queue().wait();
  };
  return queue;
}

template <>
struct DTypeOf<sycl::half> : DTypeOf<half> {};

}  // namespace op_builder
