// The ELF relocations of the small, position-independent code model on x86-64 and AArch64.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace crossfuse::cpu {

// Each symbol has a stub within the image, since a library may lie too far away for a call. The
// stub jumps through its last eight bytes, which also serve as the symbol's entry in the GOT.
inline constexpr uint64_t kStubBytes = 16, kStubSlot = 8;
void WriteStub(uint16_t machine, uint64_t symbol, char* stub);

struct Relocation {
  uint32_t type = 0;
  uint64_t place = 0;  // The address of what is patched.
  uint64_t symbol = 0;
  int64_t addend = 0;
  uint64_t stub = 0;
  bool is_external = false;
};

// `bytes` begin at the place, and end with its section.
absl::Status Relocate(uint16_t machine, const Relocation& relocation, absl::Span<char> bytes);

}  // namespace crossfuse::cpu
