#include "crossfuse/simulator/fault.h"

#include <charconv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace crossfuse::simulator {
namespace {

std::string FormatList(const char* format, va_list arguments) {
  va_list copy;
  va_copy(copy, arguments);
  std::string text(std::vsnprintf(nullptr, 0, format, copy), '\0');
  va_end(copy);
  std::vsnprintf(text.data(), text.size() + 1, format, arguments);
  return text;
}

}  // namespace

std::string Format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return text;
}

void Fail(int code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  throw Fault{code, std::move(text)};
}

void Print(const char* simulator, const char* function, const Fault& fault) {
  if (fault.message.empty()) return;
  std::fprintf(stderr, "%s simulator: %s: %s\n", simulator, function, fault.message.c_str());
}

int Setting(int code, const char* variable, int fallback, int low, int high,
            std::string_view prefix) {
  const char* const text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return fallback;
  std::string_view digits = text;
  if (digits.starts_with(prefix)) digits.remove_prefix(prefix.size());
  int value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value < low || value > high) {
    Fail(code, "%s is '%s', but must be a number from %d to %d", variable, text, low, high);
  }
  return value;
}

int Choice(int code, const char* variable, std::initializer_list<std::string_view> choices) {
  const char* const text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return 0;
  std::string known;
  for (const std::string_view& choice : choices) {
    if (choice == text) return static_cast<int>(&choice - choices.begin());
    known.append(" ").append(choice);
  }
  Fail(code, "%s is '%s', but must be one of%s", variable, text, known.c_str());
}

}  // namespace crossfuse::simulator
