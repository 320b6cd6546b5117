// The library's C interface, which mmext/ops/runtime/library.py calls. It knows nothing of torch or
// Python, so one binary serves every release of both.
//
// MMEXT_ENTRY(name, function) exports `function` as two symbols:
//   int64_t mmext_<name>(const Call* call)  The call is followed by a word for each parameter.
//   const char* mmext_<name>_format()       A letter for each word, as in Python's struct module.
// The format comes from the function's parameters, so the two sides cannot disagree on a layout.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <tuple>
#include <type_traits>

#include "common/cpu.h"
#include "common/cuda.h"

#define MMEXT_EXPORT extern "C" __attribute__((visibility("default")))

#define MMEXT_ENTRY(name, function)                                                                \
  MMEXT_EXPORT int64_t mmext_##name(const char* words) { return ::mmext::enter(function, words); } \
  MMEXT_EXPORT const char* mmext_##name##_format() {                                               \
    static const std::string format = ::mmext::format_of(function);                                \
    return format.c_str();                                                                         \
  }

namespace mmext {

enum class Type : int64_t { kFloat, kDouble, kHalf, kBFloat16 };

// Where a call runs, and in which type.
struct Call {
  Type type;
  int64_t isa;      // An Isa, or -1 on a GPU.
  int64_t threads;  // torch's number of them
  gpu::Stream stream;
};

// A tensor's memory, or null for None. It converts to whichever pointer a kernel takes.
struct Data {
  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }

  void* address;
};

template <size_t N>
using Sizes = std::array<int64_t, N>;

// An entry's result is 0 or more, or one of these with a message in mmext_last_error().
constexpr int64_t kBadArgument = -1, kFailed = -2;

// For invalid arguments that show only in a tensor's values. Python raises ValueError.
[[noreturn]] __attribute__((format(printf, 1, 2))) void refuse(const char* format, ...);

void begin_call(const Call& call);
int64_t note_current_exception();

// A parameter is one of these, or a struct of them that spells its fields in kLetters.
inline std::string letters(Data) { return "Q"; }
inline std::string letters(double) { return "d"; }
inline std::string letters(int64_t) { return "q"; }
inline std::string letters(bool) { return "?7x"; }
template <size_t N>
std::string letters(Sizes<N>) {
  return std::string(N, 'q');
}
template <typename T, typename = decltype(T::kLetters)>
std::string letters(T) {
  return T::kLetters;
}

template <typename Result, typename... Parameters>
std::string format_of(Result (*)(const Call&, Parameters...)) {
  return (std::string() + ... + letters(Parameters{}));
}

template <typename T>
T take(const char*& words) {
  static_assert(std::is_same_v<T, bool> || sizeof(T) % 8 == 0);
  T value;
  std::memcpy(&value, words, sizeof(T));
  words += (sizeof(T) + 7) / 8 * 8;
  return value;
}

template <typename Result, typename... Parameters>
int64_t enter(Result (*function)(const Call&, Parameters...), const char* words) {
  // Brace initialisation guarantees that the words are read from left to right.
  const std::tuple<Call, Parameters...> arguments{take<Call>(words), take<Parameters>(words)...};
  try {
    begin_call(std::get<0>(arguments));
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, arguments);
      return 0;
    } else {
      return std::apply(function, arguments);
    }
  } catch (...) {
    return note_current_exception();
  }
}

}  // namespace mmext
