// A kernel in the form that the executor runs.

#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "ptx/syntax.h"

namespace crossfuse::cudasim {

inline constexpr int kLanes = 32;
using Mask = uint32_t;  // One bit a lane.
inline constexpr Mask kAllLanes = ~Mask{0};

// A register is a byte offset in a warp's register file. A predicate is one Mask. A 64-bit register
// is 32 lanes of 64 bits, and every narrower one is 32 lanes of 32 bits. Literals and special
// registers are in the file too, so handlers know only one kind of operand.
using Register = uint32_t;
inline constexpr Register kTrue = 0, kFalse = 4, kCarry = 8, kUnreadPredicate = 12,
                          kFirstFreeRegister = 64;

// Shared addresses start here, as on recent GPUs, which keeps a null pointer out of bounds. An
// address in another block of the cluster has that block's rank plus one in its top byte.
inline constexpr uint32_t kSharedBase = 1024;
inline constexpr int kClusterRankShift = 24;

// Where a space's addresses appear among the generic ones.
constexpr uint64_t GenericWindow(Space space) {
  const bool has_window =
      space == Space::kShared || space == Space::kLocal || space == Space::kParam;
  return has_window ? (uint64_t{0x70} + static_cast<int>(space)) << 56 : 0;
}

struct Warp;
struct Instruction;
using Handler = void (*)(Warp& warp, const Instruction& instruction, Mask lanes);

// What the scheduler does with an instruction.
enum class Flow : uint8_t {
  kNext,        // Calls the handler.
  kBranch,      // Goes to instruction `immediate`.
  kExit,        // Ends the threads.
  kCollective,  // Waits for the lanes in register kMemberOperand, then calls the handler, if any.
  kBarrier,     // Operands: result, barrier, thread count or zero, predicate to count.
  kClusterArrive,
  kClusterWait,
};
inline constexpr int kMemberOperand = 5;

// Bits of a barrier's `immediate`.
enum BarrierFlag { kBarrierAligned = 1, kBarrierArriveOnly = 2, kBarrierCounts = 4 };

inline constexpr int kBarriersPerBlock = 16;

// Bits of an instruction's `ordering`, from the modifiers of an access, a fence or an arrival.
enum Ordering : uint8_t {
  kStrong = 1,  // Atomic, volatile or relaxed, so that it cannot race with another such access.
  kAcquire = 2,
  kRelease = 4,
  kNarrowScope = 8,  // The block or the cluster.
  kNonCoherent = 16,
  kAsynchronous = 32,
};

// What an instruction of Flow::kNext does with its operands.
enum class Role : uint8_t { kCompute, kMove, kLoad, kStore, kOtherAccess };

// Arithmetic has its destination in operands[0] and its sources after it. A memory access has its
// address there, with `immediate` as the offset, and its data after it.
struct Instruction {
  Handler handler = nullptr;
  Register guard = kTrue;
  Mask guard_flip = 0;
  Flow flow = Flow::kNext;
  Space space = Space::kGeneric;
  Role role = Role::kCompute;
  uint8_t ordering = 0;
  uint8_t element_bytes = 0;      // Of a store's operands.
  bool starts_statement = false;  // One PTX instruction may become several of these.
  std::array<Register, 9> operands = {};
  int line = 0;
  int64_t immediate = 0;
  Handler inner = nullptr;  // For a handler that wraps another.
};

// A register that holds one value in all lanes throughout a launch.
struct Uniform {
  Register reg;
  Type type;
  uint64_t value;  // The bits, or the offset of a kernel parameter.
  bool is_parameter;
};

// A register that is filled as each warp starts.
struct SpecialRegister {
  using Fill = void (*)(const Warp& warp, int axis, uint32_t* lanes);
  Register reg;
  Fill fill;
  int axis;
};

struct Kernel {
  struct Parameter {
    uint32_t offset, size;
  };

  std::string name;
  std::string_view ptx;
  std::vector<Instruction> code;
  std::vector<Uniform> uniforms;
  std::vector<SpecialRegister> special_registers;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0;
  uint32_t register_file_bytes = kFirstFreeRegister;
  uint32_t local_bytes = 0;
  uint32_t static_shared_bytes = 0;  // Dynamic shared memory starts here.
  uint32_t smallest_shared_store = 16, smallest_global_store = 32;  // In bytes.
};

// Names a line of a module's PTX and quotes it.
std::string QuoteLine(std::string_view ptx, int line);

}  // namespace crossfuse::cudasim
