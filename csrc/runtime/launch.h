// Device ops: the call of their `launch` hook, and the launch of one kernel.
#pragma once

#include <cmath>

#include "torch.h"

namespace op_builder::runtime {

// As `_Launching` in op_builder/live/device/binary.py, where the call's GPU is the current one and has the
// kernels.
struct Launching : Native {
  PyObject *hook, *name, *kernels_by_device, *current_device;
  Py_ssize_t tensor;  // the argument whose device the op runs on
  std::vector<uint64_t> written;
  int has_results;
  unsigned long long autocast_keys;

  bool read(PyObject* parts) {
    PyObject* places;
    return PyArg_ParseTuple(parts, "OOOOOnOpK", &plain, &hook, &name, &kernels_by_device, &current_device,
                            &tensor, &places, &has_results, &autocast_keys) &&
           read_numbers(places, written);
  }

  PyObject* run(Values values, PyObject* keywords) override {
    if (keywords || tensor >= values.count || !is_plain_tensor(values[tensor]))
      return call(plain, values, keywords);
    const Ref index(call(current_device));
    if (!index) return nullptr;
    PyObject* const first[] = {name, PyDict_GetItem(kernels_by_device, index)};
    const auto mark = [&](Py_ssize_t at) {
      return at < values.count && is_plain_tensor(values[at]) && TensorAt(values[at]).mark_written();
    };
    if (!first[1] || PyLong_AsLong(index) != TensorAt(values[tensor]).device_index() ||
        !std::all_of(written.begin(), written.end(), mark)) {
      return call(plain, values);
    }
    // These keys are excluded by default, so autocast is on where they differ from that.
    const uint64_t autocasting = local_keys().excluded & autocast_keys;
    local_keys().excluded &= ~autocasting;
    Ref returned(call_with(hook, {first, 2}, values));
    local_keys().excluded |= autocasting;
    return has_results || !returned ? returned.release() : shared(Py_None);
  }
};

// As `Launcher` in op_builder/live/device/launch.py. That one is also given a launch that the driver refuses,
// and says why.
struct Launch : Native {
  // CUlaunchAttribute and CUlaunchConfig.
  enum Id : unsigned { kCooperative = 2, kCluster = 4, kDependent = 6 };
  struct Attribute {
    Id id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared;
    void* stream;
    Attribute* attributes;
    unsigned attribute_count;
  };
  struct Parameter {
    int letter;  // of Python's `struct`; 'P' for a pointer, and 0 for what only `pack` can read
    Py_ssize_t size, alignment;
    PyObject *dtype, *described;
  };
  static constexpr Py_ssize_t kMostBytes = 4096;

  int (*launch_kernel)(const Config*, void* function, void** parameters, void** extra);
  int (*resident_blocks)(int* each, void* function, int threads, size_t shared);
  void* function;
  int cooperating_processors, is_from_hopper;
  PyObject *index, *current_stream, *pack;
  std::vector<Parameter> parameters;

  bool read(PyObject* parts) {
    unsigned long long launch_at, resident_at, function_at;
    PyObject* listed;
    const auto read_parameter = [&](PyObject* item) {
      Parameter& each = parameters.emplace_back();
      return PyArg_ParseTuple(item, "CnnOO", &each.letter, &each.size, &each.alignment, &each.dtype,
                              &each.described);
    };
    if (!PyArg_ParseTuple(parts, "OKKKipOOOO", &plain, &launch_at, &resident_at, &function_at,
                          &cooperating_processors, &is_from_hopper, &index, &current_stream, &pack,
                          &listed)) {
      return false;
    }
    launch_kernel = pointer_from<decltype(launch_kernel)>(launch_at);
    resident_blocks = pointer_from<decltype(resident_blocks)>(resident_at);
    function = pointer_from<void*>(function_at);
    return read_each(listed, read_parameter);
  }

  PyObject* run(Values values, PyObject* keywords) override {
    Attribute attributes[3];
    Config config = {{}, {}, 0, nullptr, attributes, 0};
    alignas(8) char bytes[kMostBytes];
    void* addresses[kMostArguments];
    bool is_usual = keywords && static_cast<size_t>(values.count) == parameters.size() &&
                    values.count <= kMostArguments && configure(keywords, config);
    for (Py_ssize_t at = 0, used = 0; is_usual && at < values.count; ++at) {
      char* const place = bytes + used;
      addresses[at] = place;
      used += (parameters[at].size + 7) / 8 * 8;
      is_usual = used <= kMostBytes && put(parameters[at], values[at], place);
    }
    if (is_usual) {
      const Ref stream(call(current_stream, {&index, 1}));
      if (!stream) return nullptr;
      config.stream = PyLong_AsVoidPtr(stream);
      without_pythons_lock([&] { is_usual = !launch_kernel(&config, function, addresses, nullptr); });
    }
    if (is_usual) return shared(Py_None);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
    return call(plain, values, keywords);
  }

 private:
  static bool read_size(PyObject* given, unsigned least, unsigned& size) {
    long long number;
    if (!PyLong_CheckExact(given) || !read_integer(given, number)) return false;
    size = static_cast<unsigned>(number);
    return size == number && size >= least;
  }

  static bool read_shape(PyObject* given, unsigned (&shape)[3]) {
    shape[1] = shape[2] = 1;
    if (!given || !PyTuple_CheckExact(given)) return given && read_size(given, 1, shape[0]);
    const Py_ssize_t count = PyTuple_Size(given);
    bool is_read = 1 <= count && count <= 3;
    for (Py_ssize_t at = 0; is_read && at < count; ++at)
      is_read = read_size(PyTuple_GetItem(given, at), 1, shape[at]);
    return is_read;
  }

  bool add_shared(PyObject* given, Config& config) const {
    static PyObject* const name = PyUnicode_InternFromString("shared_allowed");
    const Ref allowed(PyObject_GetAttr(plain, name));
    return allowed && read_size(given, 0, config.shared) && config.shared <= PyLong_AsLong(allowed);
  }

  bool add_cluster(PyObject* given, Config& config) const {
    unsigned shape[3];
    if (!is_from_hopper || !read_shape(given, shape)) return false;
    config.attributes[config.attribute_count++] = {kCluster, {shape[0], shape[1], shape[2]}};
    return !(config.grid[0] % shape[0] || config.grid[1] % shape[1] || config.grid[2] % shape[2]);
  }

  bool add_cooperative(PyObject* given, Config& config) const {
    if (given != Py_True) return given == Py_False;
    config.attributes[config.attribute_count++] = {kCooperative, {1}};
    const auto count = [](const unsigned (&shape)[3]) { return double(shape[0]) * shape[1] * shape[2]; };
    int each = 0;
    return count(config.block) <= 1024 &&
           !resident_blocks(&each, function, count(config.block), config.shared) &&
           count(config.grid) <= each * cooperating_processors;
  }

  bool add_dependent(PyObject* given, Config& config) const {
    if (given == Py_True && is_from_hopper) config.attributes[config.attribute_count++] = {kDependent, {1}};
    return PyBool_Check(given);
  }

  bool configure(PyObject* keywords, Config& config) const {
    static PyObject *const grid = PyUnicode_InternFromString("grid"), *const block =
                                                                          PyUnicode_InternFromString("block");
    static const std::pair<PyObject*, decltype(&Launch::add_shared)> options[] = {
        {PyUnicode_InternFromString("shared"), &Launch::add_shared},
        {PyUnicode_InternFromString("cluster"), &Launch::add_cluster},
        {PyUnicode_InternFromString("cooperative"), &Launch::add_cooperative},
        {PyUnicode_InternFromString("dependent"), &Launch::add_dependent}};
    if (!read_shape(PyDict_GetItem(keywords, grid), config.grid) ||
        !read_shape(PyDict_GetItem(keywords, block), config.block)) {
      return false;
    }
    Py_ssize_t unread = PyDict_Size(keywords) - 2;
    for (const auto& [name, add] : options) {
      PyObject* const given = unread ? PyDict_GetItem(keywords, name) : nullptr;
      if (!given) continue;
      if (!(this->*add)(given, config)) return false;
      --unread;
    }
    return !unread;
  }

  bool put_pointer(const Parameter& parameter, PyObject* value, char* place) const {
    void* address = nullptr;
    if (value != Py_None) {
      if (!is_plain_tensor(value)) return false;
      const TensorAt tensor(value);
      const uint8_t code = tensor.dtype_code();
      const DType dtype = code < detail::Shim::kDTypes ? shim.dtypes[code] : DType::Other;
      if (tensor.keys() & ~torch.any_plain_keys || tensor.device_index() != PyLong_AsLong(index) ||
          (parameter.dtype != Py_None &&
           (dtype == DType::Other ||
            parameter.dtype != PyTuple_GetItem(torch.dtypes, static_cast<int32_t>(dtype)))) ||
          shim.aoti_torch_get_data_ptr(tensor.handle, &address) || (!address && tensor.numel())) {
        return false;
      }
    }
    std::memcpy(place, &address, sizeof address);
    return reinterpret_cast<uintptr_t>(address) % parameter.alignment == 0;
  }

  template <class Real>
  static bool put_real(PyObject* value, char* place) {
    long long integer;
    if (!PyFloat_CheckExact(value) && !(PyLong_CheckExact(value) && read_integer(value, integer)))
      return false;
    const double wide = PyFloat_AsDouble(value);
    const Real narrow = static_cast<Real>(wide);
    std::memcpy(place, &narrow, sizeof narrow);
    return std::isinf(narrow) == std::isinf(wide);
  }

  static bool put_integer(PyObject* value, Py_ssize_t size, bool is_signed, char* place) {
    long long number;
    if (!PyLong_CheckExact(value) || !read_integer(value, number)) return false;
    std::memcpy(place, &number, sizeof number);  // the low bytes come first
    const long long rest = number >> std::min<Py_ssize_t>(8 * size - is_signed, 63);
    return rest == 0 || (is_signed && rest == -1);
  }

  bool put(const Parameter& parameter, PyObject* value, char* place) const {
    switch (parameter.letter) {
      case 'P':
        return put_pointer(parameter, value, place);
      case 'f':
        return put_real<float>(value, place);
      case 'd':
        return put_real<double>(value, place);
      case '?':
        *place = value == Py_True;
        return PyBool_Check(value);
    }
    if (parameter.letter && std::strchr("bhiqBHIQ", parameter.letter)) {
      return put_integer(value, parameter.size, parameter.letter >= 'a', place);
    }
    PyObject* const given[] = {parameter.described, value, index};
    const Ref packed(call(pack, {given, 3}));
    if (!packed || PyBytes_Size(packed) != parameter.size) return false;
    std::memcpy(place, PyBytes_AsString(packed), parameter.size);
    return true;
  }
};

}  // namespace op_builder::runtime
