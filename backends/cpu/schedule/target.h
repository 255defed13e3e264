// The processor that code is generated for.
#pragma once

#include <cstdint>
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
  // Instructions that multiply and add groups of 8-bit and 16-bit integers, pairs of bf16, and
  // whole tiles. No generated code uses the last.
  bool has_vnni = false, has_bf16_dot = false, has_amx = false;
  // NEON's products of groups of bytes: of two with the same sign, and of an unsigned and a signed.
  bool has_dotprod = false, has_i8mm = false;
  // The data caches of one core. A target that names none has these.
  int64_t l1_bytes = 32 << 10, l2_bytes = 1 << 20, last_level_bytes = 32 << 20;

  // How many f32 values a register holds.
  int width() const { return isa == Isa::kAvx512 ? 16 : isa == Isa::kAvx2 ? 8 : 4; }
  int registers() const { return isa == Isa::kAvx512 || isa == Isa::kNeon ? 32 : 16; }
  bool has_fma() const { return isa != Isa::kSse; }
  int dot_extensions() const { return has_vnni + has_bf16_dot + has_dotprod + has_i8mm; }
  // Whether one instruction rounds to bf16. That of AVX-512 would flush subnormal numbers.
  bool has_bf16_rounding() const { return isa == Isa::kNeon && has_bf16_dot; }
  bool has_streaming_stores() const { return isa != Isa::kNeon; }
  // Whether a non-temporal prefetch keeps a line out of the last-level cache at no cost in speed.
  // On other processors it also stops the prefetchers of the second level.
  bool has_streaming_prefetch() const { return cpu.starts_with("znver"); }
  // Whether a core reads memory at full speed only with some hundred cache lines on their way.
  // Non-temporal prefetches from so far ahead would push each other out before their use.
  bool needs_deep_prefetch() const { return cpu == "znver5"; }
  // Whether one instruction loads or stores some lanes of a vector of such elements.
  bool has_masked_access(int element_bytes) const {
    return isa == Isa::kAvx512 || (isa == Isa::kAvx2 && element_bytes >= 4);
  }
};

// A target reads "ARCHITECTURE:CPU:FEATURES" or "ARCHITECTURE:CPU:FEATURES:CACHES", for example
// "x86_64:znver3:+avx2,+f16c,+fma:32K,512K,32768K". A short name, such as "avx2" or "neon",
// stands for one that runs on all processors with those instructions.
absl::StatusOr<Target> ParseTarget(absl::string_view text);

}  // namespace crossfuse::cpu
