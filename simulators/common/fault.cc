#include "crossfuse/simulator/fault.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace crossfuse::simulator {

void Print(const char* simulator, const char* function, const Fault& fault) {
  if (fault.message.empty()) return;
  std::fprintf(stderr, "%s simulator: %s: %s\n", simulator, function, fault.message.c_str());
}

const char* TextSetting(const char* variable, const char* fallback) {
  const char* const text = std::getenv(variable);
  return text == nullptr || *text == '\0' ? fallback : text;
}

int Setting(int code, const char* variable, int fallback, int low, int high,
            std::string_view prefix) {
  const char* const text = TextSetting(variable);
  if (*text == '\0') return fallback;
  std::string_view digits = text;
  if (digits.starts_with(prefix)) digits.remove_prefix(prefix.size());
  int value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value < low || value > high) {
    Fail(code, "%s is '%s', but must be a number from %d to %d", variable, text, low, high);
  }
  return value;
}

}  // namespace crossfuse::simulator
