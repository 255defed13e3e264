// The processor that code is generated for.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace crossfuse::cpu {

struct Target {
  enum class Isa { kSse, kAvx2, kAvx512, kNeon };

  std::string architecture;  // "x86_64" or "aarch64".
  std::string cpu;           // LLVM's name for it, which only tunes the code.
  std::string features;      // Such as "+avx2,+fma". They alone decide the instructions.
  Isa isa = Isa::kSse;

  // How many f32 values a register holds.
  int width() const { return isa == Isa::kAvx512 ? 16 : isa == Isa::kAvx2 ? 8 : 4; }
  bool has_fma() const { return isa != Isa::kSse; }
  // Whether one instruction loads or stores some lanes of a vector of such elements.
  bool has_masked_access(int element_bytes) const {
    return isa == Isa::kAvx512 || (isa == Isa::kAvx2 && element_bytes >= 4);
  }
};

// A target reads "ARCHITECTURE:CPU:FEATURES", for example "x86_64:znver3:+avx2,+f16c,+fma".
absl::StatusOr<Target> ParseTarget(absl::string_view text);

// This machine's target, and its processor's name for people.
std::string HostTarget();
std::string HostName();

// Fails if the target has instructions that this machine lacks.
absl::Status CheckRunsHere(absl::string_view text);

}  // namespace crossfuse::cpu
