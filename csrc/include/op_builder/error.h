// OP_BUILDER_CHECK and its exception. It does without <string> and <sstream>, which would triple a small
// build.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>

// Keeps a function visible, for ops that name this one in depends().
#define OP_BUILDER_EXPORT __attribute__((visibility("default")))

// Raises RuntimeError in Python unless `condition` holds. The message is its other arguments, joined.
#define OP_BUILDER_CHECK(condition, ...)                                                    \
  do {                                                                                      \
    if (__builtin_expect(!(condition), 0)) {                                                \
      ::op_builder::detail::fail("expected " #condition, ::op_builder::Error(__VA_ARGS__)); \
    }                                                                                       \
  } while (false)

namespace op_builder {

// Its message is made of text, numbers, dtypes, shapes, string views, and anything with a c_str().
class Error : public std::exception {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) {
    (add(parts), ...);
  }
  Error(const Error& other) : std::exception() { add(other.what()); }
  Error& operator=(const Error&) = delete;
  ~Error() override { __builtin_free(text_); }

  const char* what() const noexcept override { return text_ ? text_ : ""; }

 private:
  void add(const char* part) { append(part, __builtin_strlen(part)); }
  void append(const char* part, size_t added) {
    if (void* grown = __builtin_realloc(text_, length_ + added + 1)) {
      text_ = static_cast<char*>(grown);
      __builtin_memcpy(text_ + length_, part, added);
      length_ += added;
      text_[length_] = 0;
    }
  }
  template <class Part>
  void print(const char* format, Part value) {
    char digits[32];
    __builtin_snprintf(digits, sizeof digits, format, value);
    add(digits);
  }
  void add(char value) { print("%c", value); }
  void add(bool value) { add(value ? "true" : "false"); }
  void add(int value) { print("%d", value); }
  void add(unsigned value) { print("%u", value); }
  void add(long value) { print("%ld", value); }
  void add(unsigned long value) { print("%lu", value); }
  void add(long long value) { print("%lld", value); }
  void add(unsigned long long value) { print("%llu", value); }
  void add(double value) { print("%g", value); }
  template <class Part>
  auto add(const Part& text) -> decltype(void(text.c_str())) {
    add(text.c_str());
  }
  template <class Part>
  auto add(const Part& view) -> decltype(void(Part(view).remove_prefix(0))) {
    append(view.data(), view.size());
  }
  template <class Part>
  auto add(const Part& named) -> decltype(void(name_of(named))) {
    add(name_of(named));
  }
  template <class Part>
  auto add(const Part& list) -> decltype(void(typename Part::is_span())) {
    add("[");
    for (int64_t at = 0; at < list.size(); ++at) add(at ? ", " : ""), add(list[at]);
    add("]");
  }

  char* text_ = nullptr;
  size_t length_ = 0;
};

namespace detail {

[[noreturn]] __attribute__((cold, noinline)) inline void fail(const char* condition, const Error& error) {
  throw Error(*error.what() ? error.what() : condition);
}

}  // namespace detail
}  // namespace op_builder
