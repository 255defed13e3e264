#include "runtime/relocations.h"

#include <elf.h>

#include <cstring>

#include "crossfuse/device_api/status.h"

namespace crossfuse::cpu {
namespace {

// A value, less its `dropped` low bits, fills `width` bits from the bit `first` of a word.
struct Field {
  uint64_t value = 0;
  int width = 0, first = 0, dropped = 0;
  bool wraps = false;
};

absl::Status Patch(const Field& field, absl::Span<char> bytes) {
  const size_t size = field.width == 64 ? 8 : 4;
  if (bytes.size() < size) return Invalid("a relocation lies outside its section");
  const int64_t value = static_cast<int64_t>(field.value) >> field.dropped;
  const int64_t excess = value >> (field.width - 1);
  if (field.value % (uint64_t{1} << field.dropped) != 0 ||
      (!field.wraps && excess != 0 && excess != -1)) {
    return Invalid("a relocation's value does not fit");
  }
  const uint64_t mask = ~uint64_t{0} >> (64 - field.width) << field.first;
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), size);
  word = (word & ~mask) | (static_cast<uint64_t>(value) << field.first & mask);
  std::memcpy(bytes.data(), &word, size);
  return absl::OkStatus();
}

absl::Status Unknown(const Relocation& r) {
  return Invalid("it has a relocation of type ", r.type);
}

absl::Status RelocateX86(const Relocation& r, absl::Span<char> bytes) {
  const auto relative = [&](uint64_t to) { return Patch({to + r.addend - r.place, 32}, bytes); };
  switch (r.type) {
    case R_X86_64_64: return Patch({r.symbol + r.addend, 64}, bytes);
    case R_X86_64_PC32: return relative(r.symbol);
    case R_X86_64_PLT32: return relative(r.is_external ? r.stub : r.symbol);
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX: return relative(r.stub + kStubSlot);
    default: return Unknown(r);
  }
}

absl::Status RelocateArm(const Relocation& r, absl::Span<char> bytes) {
  const uint64_t target = r.symbol + r.addend, slot = r.stub + kStubSlot;
  // `adrp` takes a distance in pages, whose two low bits lie apart from the others.
  const auto page = [&](uint64_t to) -> absl::Status {
    const uint64_t pages = (to >> 12) - (r.place >> 12);
    XF_RETURN_IF_ERROR(Patch({.value = pages, .width = 2, .first = 29, .wraps = true}, bytes));
    return Patch({.value = pages & ~uint64_t{3}, .width = 19, .first = 5, .dropped = 2}, bytes);
  };
  const auto within_page = [&](uint64_t to, int scale) {
    return Patch({.value = to % 4096, .width = 12, .first = 10, .dropped = scale, .wraps = true},
                 bytes);
  };
  switch (r.type) {
    case R_AARCH64_ABS64: return Patch({target, 64}, bytes);
    case R_AARCH64_PREL32: return Patch({target - r.place, 32}, bytes);
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
      return Patch(
          {.value = (r.is_external ? r.stub : target) - r.place, .width = 26, .dropped = 2}, bytes);
    case R_AARCH64_ADR_PREL_PG_HI21: return page(target);
    case R_AARCH64_ADR_GOT_PAGE: return page(slot);
    case R_AARCH64_LD64_GOT_LO12_NC: return within_page(slot, 3);
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC: return within_page(target, 0);
    case R_AARCH64_LDST16_ABS_LO12_NC: return within_page(target, 1);
    case R_AARCH64_LDST32_ABS_LO12_NC: return within_page(target, 2);
    case R_AARCH64_LDST64_ABS_LO12_NC: return within_page(target, 3);
    case R_AARCH64_LDST128_ABS_LO12_NC: return within_page(target, 4);
    default: return Unknown(r);
  }
}

}  // namespace

void WriteStub(uint16_t machine, uint64_t symbol, char* stub) {
  constexpr uint64_t kX86 = 0xcccc'0000'0002'25ff;  // jmp [rip + 2]
  constexpr uint64_t kArm = 0xd61f'0200'5800'0050;  // ldr x16, .+8; br x16
  const uint64_t words[] = {machine == EM_X86_64 ? kX86 : kArm, symbol};
  std::memcpy(stub, words, kStubBytes);
}

absl::Status Relocate(uint16_t machine, const Relocation& relocation, absl::Span<char> bytes) {
  return machine == EM_X86_64 ? RelocateX86(relocation, bytes) : RelocateArm(relocation, bytes);
}

}  // namespace crossfuse::cpu
