// The host plan: all that one call of a program does, as a flat list of steps. It is plain data,
// and the only thing that passes from the compiler to the runtime. Sizes are expressions in the
// plan's symbols, so one plan serves many calls. This one sums the rows of its input, and has the
// host sort the sums:
//
//   t0: f32[s0, 512] strides [512, 1] input
//   t1: f32[s0] strides [1]
//   t2: f32[s0] strides [1]
//   allocate t1
//   launch sum reads t0 writes t1
//   call sort t1 -> t2
//   free t1
//   return t2
#pragma once

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

struct Layout {
  DType dtype = DType::kF32;
  std::vector<Expr> sizes, strides;
  Expr offset;  // In elements, from the start of the memory that it is a view of.
};

// A tensor that exists during a run.
struct Slot {
  Layout layout;
  // Whether the caller or a call gets to see it. The others are touched only by kernels.
  bool visible = false;
};

// Elements that must lie within a buffer. That depends on the symbols, so it is checked for each
// set of their values.
struct Region {
  Layout elements, buffer;
  bool written = false;  // Then no two of them may share an address.
};

// One of a kernel's run-time checks, and the error that its failure stands for.
struct Check {
  // Of several that fail, the one with the lowest number is reported, since later ones may have
  // failed only on what it gave them. It is -1 if the check cannot fail.
  int order = -1;
  bool is_index = false;      // Otherwise it is an integer division.
  Expr size;                  // An index's limit, in the kernel's symbols.
  std::string message;        // With the ABI's places for the value and the size.
  std::string vague_message;  // For when the value is not known.
};

struct GeneratedKernel {
  Kernel description;
  std::string bytes;          // The description, serialized.
  std::vector<Expr> symbols;  // What each of the kernel's is, in the plan's.
  std::vector<int> scalars;   // Positions among the caller's.
  std::vector<Check> checks;  // In the order of the ABI. Empty if none can fail.
};

// c = a b in the device's library. The three are its buffers, and each is a batch of matrices.
struct LibraryMatmul {
  std::array<Layout, 3> matrices;
  bool fast = false;
};

struct Launch {
  std::string name;
  std::variant<GeneratedKernel, LibraryMatmul> work;
  std::vector<int> buffers;        // Slots.
  Expr bytes_read, bytes_written;  // For reports. Each element counts once.

  const GeneratedKernel* kernel() const { return std::get_if<GeneratedKernel>(&work); }
  bool Writes(int buffer) const;
};

// Work that the host does: see Host::Call.
struct Call {
  int position = 0;  // Among the graph's calls.
  std::string name;
  std::vector<int> operands;  // Slots.
  std::vector<int> results;   // A slot for each position, or -1.
  bool pure = false;
};

namespace step {

// clang-format off
struct Allocate { int slot; };
// Gives the slot the contents of a donated input, in that input's memory if the host allows.
struct Reuse { int slot, input; };
struct View { int slot, base; };
// Makes the slot a copy on the device of one in host memory, with the same alignment.
struct Upload { int slot, source; };
// Brings a slot in host memory up to date with its copy on the device.
struct Download { int slot, source; };
struct Launch { int index; };
struct Call { int index; };
struct Free { int slot; };
// clang-format on

}  // namespace step

using Step = std::variant<step::Allocate, step::Reuse, step::View, step::Upload, step::Download,
                          step::Launch, step::Call, step::Free>;

struct Plan {
  int symbols = 0;
  int inputs = 0;  // They are the first slots.
  std::vector<DType> scalars;
  // The visible slots are in host memory, which the device's kernels cannot reach.
  bool offloaded = false;
  std::vector<bool> updated;       // For each input, whether the run may write to it.
  std::vector<int> donated;        // The inputs whose memory is expected back when they are freed.
  std::vector<Expr> call_symbols;  // What calls are told that the graph's symbols are.
  std::vector<Slot> slots;
  std::vector<Region> regions;
  std::vector<Launch> launches;
  std::vector<Call> calls;
  std::vector<Step> steps;
  std::vector<int> outputs;  // Slots.
};

// Visits each slot whose memory a step needs, with whether it is the step that provides it.
void ForEachSlot(const Plan& plan, const Step& step,
                 absl::FunctionRef<void(int slot, bool defines)> visit);

// Checks references, types and lifetimes.
absl::Status Verify(const Plan& plan);

// The slots and the steps. Kernels are only named.
std::string ToString(const Plan& plan);
std::string ToString(const std::vector<Expr>& list);

}  // namespace crossfuse
