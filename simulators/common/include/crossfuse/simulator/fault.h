// How a simulator reports a broken rule, and reads its settings.
#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace crossfuse::simulator {

// It unwinds to the entry point, which prints it and returns the code, one of the vendor's.
struct Fault {
  int code;
  std::string message;
};

// Throws a Fault. It stays out of line, since many checks are in loops over a kernel's elements.
template <typename... Arguments>
[[noreturn, gnu::noinline]] void Fail(int code, const absl::FormatSpec<Arguments...>& format,
                                      Arguments... arguments) {
  throw Fault{code, absl::StrFormat(format, arguments...)};
}

// One line on stderr, unless the message is empty.
void Print(const char* simulator, const char* function, const Fault& fault);

// Runs the body of an entry point. The result is 0, or the code of a fault, which is printed.
template <typename Result, typename Body>
Result Guarded(const char* simulator, const char* function, Body body) {
  try {
    body();
    return Result{};
  } catch (const Fault& fault) {
    Print(simulator, function, fault);
    return static_cast<Result>(fault.code);
  }
}

// A variable of the environment, or `fallback` if it is empty or not set.
const char* TextSetting(const char* variable, const char* fallback = "");

// The number in a variable of the environment, after an optional prefix. One that is out of range
// fails with `code`.
int Setting(int code, const char* variable, int fallback, int low, int high,
            std::string_view prefix = "");

// The model whose `architecture` a variable of the environment names. If it is not set, the first.
template <typename Model, size_t N>
const Model& ChooseModel(int code, const char* variable, const Model (&models)[N]) {
  const std::string_view text = TextSetting(variable);
  std::string known;
  for (const Model& model : models) {
    if (text.empty() || text == model.architecture) return model;
    known.append(" ").append(model.architecture);
  }
  Fail(code, "%s is '%s', but must be one of%s", variable, text, known);
}

}  // namespace crossfuse::simulator
