// How a simulator reports a broken rule, and reads its settings.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace crossfuse::simulator {

// It unwinds to the entry point, which prints it and returns the code, one of the vendor's.
struct Fault {
  int code;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string Format(const char* format, ...);

// Throws a Fault.
[[noreturn, gnu::format(printf, 2, 3)]] void Fail(int code, const char* format, ...);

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

// The number in a variable of the environment, after an optional prefix. One that is out of range
// fails with `code`.
int Setting(int code, const char* variable, int fallback, int low, int high,
            std::string_view prefix = "");
// Which of `choices` a variable of the environment names. If it is not set, the first.
int Choice(int code, const char* variable, std::initializer_list<std::string_view> choices);

}  // namespace crossfuse::simulator
