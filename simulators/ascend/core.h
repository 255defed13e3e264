// One core of a 910B, with its buffers and its pipes. A vector core has the unified buffer, and a
// cube core has L1, L0A, L0B and L0C.
//
// Instructions take effect at once, in program order. Each 32-byte block remembers who last wrote
// and read it, and each pipe how far it knows the others to have come, so an access that hardware
// could reorder is a fault whether or not it would have gone wrong.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ascend/acl.h"
#include "crossfuse/simulator/fault.h"
#include "crossfuse/simulator/memory.h"

#define XF_SHARE(...) __VA_ARGS__
#include "interface.inc"
#undef XF_SHARE

namespace crossfuse::ascendsim {

inline constexpr int kBlock = 32;
inline constexpr int kReservedBytes = 8 * 1024;

// Bytes of global memory.
struct Traffic {
  uint64_t loaded = 0, stored = 0;  // By DMA.
  uint64_t scalar = 0;
};

struct ElementType {
  const char* name;
  int size;
  bool is_integer;
};
// In the order of sim_type.
inline constexpr ElementType kTypes[] = {
    {"int8_t", 1, true},  {"uint8_t", 1, true},     {"int16_t", 2, true}, {"uint16_t", 2, true},
    {"int32_t", 4, true}, {"uint32_t", 4, true},    {"int64_t", 8, true}, {"uint64_t", 8, true},
    {"half", 2, false},   {"bfloat16_t", 2, false}, {"float", 4, false}};

template <typename... Arguments>
[[noreturn]] void Violation(const absl::FormatSpec<Arguments...>& format, Arguments... arguments) {
  simulator::Fail(ascend::acl::kVectorCoreException, format, arguments...);
}

class Core {
 public:
  enum class Kind : uint8_t { kVector, kCube };
  Core(Kind kind, const simulator::Memory& memory);

  // A launch runs its blocks one after another. Between the two calls, kernels reach this core.
  void Start(int device, int block, int blocks);
  void Finish();
  static Core& Running();

  long Block(bool count) const { return count ? blocks_ : block_; }
  void Flag(bool set, int from, int to, int id);
  void Barrier(int pipe);
  void* Local(const sim_operand& tensor, unsigned index, bool write);
  void* Global(void* address, int type, bool write);
  void Transfer(bool store, sim_operand local, char* global, const sim_transfer& transfer);

  // Begins an instruction of that pipe, whose accesses follow.
  void Issue(sim_pipe pipe, const char* name);
  // Checks that an operand is in that buffer, is aligned and has `bytes`, and gives its data.
  char* Operand(const sim_operand& tensor, size_t bytes, int alignment = kBlock,
                sim_space space = sim_unified);
  // These addresses count through all of the core's buffers.
  size_t AddressOf(const char* data) const { return data - buffer_.data(); }
  void Read(size_t address, size_t bytes);
  void Write(size_t address, size_t bytes);
  void CheckGlobal(const char* address, size_t bytes);
  // Overwrites the end of the buffer, as some instructions do.
  void ClobberReserved();

  Traffic traffic;

 private:
  static constexpr int kPipes = sim_all;
  using Clock = std::array<uint32_t, kPipes>;  // For each pipe, a count of its instructions.
  struct History {
    Clock read = {};
    uint32_t written = 0, writer = 0;
  };

  void CheckPipe(int pipe, const char* user) const;
  void CheckRange(int space, size_t address, size_t bytes) const;
  std::string Describe(size_t block) const;
  [[noreturn]] void Hazard(const char* verb, size_t block, int other, const char* other_verb) const;

  const Kind kind_;
  const simulator::Memory& memory_;
  simulator::Range last_allocation_;
  int device_ = 0, block_ = 0, blocks_ = 0;
  std::vector<char> buffer_;
  std::vector<History> history_;
  Clock issued_ = {};
  std::array<Clock, kPipes> finished_ = {};  // What each pipe's next instruction may rely on.
  std::optional<Clock> flags_[kPipes][kPipes][8];
  sim_pipe pipe_ = sim_scalar;
  const char* name_ = "";
};

}  // namespace crossfuse::ascendsim
