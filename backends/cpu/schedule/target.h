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
  // The data caches of one core. A target that names none has these.
  int64_t l1_bytes = 32 << 10, l2_bytes = 1 << 20, last_level_bytes = 32 << 20;

  // How many f32 values a register holds.
  int width() const { return isa == Isa::kAvx512 ? 16 : isa == Isa::kAvx2 ? 8 : 4; }
  int registers() const { return isa == Isa::kAvx512 || isa == Isa::kNeon ? 32 : 16; }
  bool has_fma() const { return isa != Isa::kSse; }
  bool has_streaming_stores() const { return isa != Isa::kNeon; }
  // Whether a non-temporal prefetch keeps a line out of the last-level cache at no cost in speed.
  // On other processors it also stops the prefetchers of the second level.
  bool has_streaming_prefetch() const { return cpu.starts_with("znver"); }
  // Whether one instruction loads or stores some lanes of a vector of such elements.
  bool has_masked_access(int element_bytes) const {
    return isa == Isa::kAvx512 || (isa == Isa::kAvx2 && element_bytes >= 4);
  }
};

// A target reads "ARCHITECTURE:CPU:FEATURES" or "ARCHITECTURE:CPU:FEATURES:CACHES", for example
// "x86_64:znver3:+avx2,+f16c,+fma:32K,512K,32768K". "sse2", "avx2" and "avx512" each stand for
// one that runs on all x86-64 processors with those instructions.
absl::StatusOr<Target> ParseTarget(absl::string_view text);

}  // namespace crossfuse::cpu
