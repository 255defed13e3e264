// One launch of a plan at one set of sizes, and the executable that runs it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/host.h"
#include "crossfuse/internal/tracer.h"
#include "plan/plan.h"
#include "runtime/executables.h"

namespace crossfuse {

struct BoundLaunch;
struct PreparedLaunch;
class Replay;
class RunMemory;
class RunStream;

using Alignments = absl::InlinedVector<int32_t, 16>;

inline constexpr int32_t kFullAlignment = 64;
// How many bytes a place lies past a multiple of that, on `device` or else on the host.
int32_t SkewOf(xf_pointer address, const Device* device);
// What a plugin is told of a tensor's address. Few classes keep the variants few.
int32_t AlignmentOf(xf_pointer address, DType dtype, const Device* device);
int32_t AlignmentOf(const Tensor& tensor);

// The same error, naming the kernel that it came from.
absl::Status InKernel(const absl::Status& status, absl::string_view name);

// What a run gives to a launch.
struct LaunchOperands {
  absl::InlinedVector<xf_pointer, 16> buffers;
  absl::InlinedVector<uint64_t, 8> scalars;
  xf_pointer workspace = {};
  xf_stream stream = nullptr;
  xf_pointer checks = {};
  int64_t run_input_bytes = 0;
};

// A choice among variants that needs a run's own memory and stream, as autotuning does.
class DeferredChoice {
 public:
  virtual ~DeferredChoice() = default;
  // The variant to launch now. Several runs may ask at once.
  virtual absl::StatusOr<const PreparedLaunch*> Choose(const BoundLaunch& launch,
                                                       const LaunchOperands& operands,
                                                       RunMemory& memory, RunStream& stream) = 0;
  // Whether it has an answer that will never change.
  virtual bool is_made() const = 0;
};

struct PreparedLaunch {
  struct alignas(16) Block {
    char bytes[16];
  };

  xf_launch_args Args(const LaunchOperands& operands) const;  // They point into both.
  absl::Status Run(const LaunchOperands& operands) const;
  // Waits for the launch too: see FaultMonitor.
  absl::Status RunAlone(const LaunchOperands& operands) const;

  Alignments alignments;  // Of the buffers that it may run on.
  std::string variant;
  Executable executable;
  std::vector<Block> record;
  size_t record_size = 0;
  int64_t workspace_size = 0;
  LaunchInfo info;
  // If this is not null, it says what runs, which may need a larger workspace than this.
  std::shared_ptr<DeferredChoice> choice;
};

// Where a buffer lies: in one of a run's places, which are its inputs and then the tensors it owns.
struct Operand {
  int place = -1;
  int32_t alignment = kFullAlignment;  // The one that the usual variant was selected for.
  int64_t offset = 0;
};

struct BoundLaunch {
  // On the host's processor, letting other threads in would cost more than a shorter one takes.
  bool is_long() const { return info.bytes_read + info.bytes_written > 1 << 18; }

  const Launch* launch = nullptr;
  std::vector<int64_t> symbols;  // A generated kernel's.
  std::vector<Tensor> matrices;  // The layouts of a library's operands.
  LaunchInfo info;
  LaunchOrigin origin;
  bool empty = false;    // It has no element to store, so it is left out.
  bool updates = false;  // It writes to an input.
  absl::Span<const Check> checks;
  int first_check = 0;            // Where its records begin among those of a run.
  xf_pointer fatal_records = {};  // See FaultMonitor. Null if the device has none.
  PreparedLaunch usual;           // For the alignments of the first call.
  // These are known once memory is planned.
  std::vector<Operand> buffers;
  Operand workspace;
  absl::Span<const int> scalars;
  bool has_empty_buffer = false;
  bool in_graph_form = false;      // Its variants are compiled as the replay extension asks.
  std::shared_ptr<Replay> replay;  // Of the stretch that begins with it, if there is one.
};

struct LaunchRequest {
  const BoundLaunch* launch;
  Alignments alignments;
  std::optional<std::string> variant;  // With none, the plugin selects it.
};

// Selects, compiles, loads and prepares each. Unimplemented means that the device refuses that one.
std::vector<absl::StatusOr<PreparedLaunch>> PrepareLaunches(
    Device& device, absl::Span<const LaunchRequest> requests);
using Preparer = std::function<decltype(PrepareLaunches)>;

}  // namespace crossfuse
