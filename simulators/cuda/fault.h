#pragma once

#include <string>

// cuda.h declares the functions that this library exports.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

namespace crossfuse::cudasim {

// A broken rule. It unwinds to the driver entry point, which prints it and returns the code.
struct Fault {
  CUresult code;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string Format(const char* format, ...);

// Throws a Fault.
[[noreturn, gnu::format(printf, 2, 3)]] void Fail(CUresult code, const char* format, ...);

}  // namespace crossfuse::cudasim
