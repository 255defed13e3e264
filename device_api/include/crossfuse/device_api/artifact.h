// An artifact that describes itself: a vendor's binary, and how to launch it at any sizes. Loading
// one needs no scheduler and no emitter, so it stays valid when those change.
//
// To the host an artifact is only bytes, and a plugin may use a form of its own.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// Expressions in the kernel format's own encoding, for an artifact of any form.
std::string Serialize(absl::Span<const Expr> exprs);
absl::StatusOr<std::vector<Expr>> DeserializeExprs(absl::string_view bytes);

namespace plugin {

// Every expression below is made of the kernel's symbols.
struct Parameter {
  enum class Kind {
    kBuffer = 1,     // The address of buffer `index`.
    kScalar = 2,     // The launch's scalar `index`.
    kWorkspace = 3,  // Its address.
    kFaults = 4,     // The address of the device's fault words.
    kChecks = 5,     // The address of the launch's xf_check records, or null.
    kTicket = 6,     // A number that tells this launch's faults from those of others.
    kValue = 7,      // `value`.
    // With these two, n / value is (mulhi(n, multiplier) + n) >> shift, if n's top bit is clear.
    kMultiplier = 8,
    kShift = 9,
    // The offset in bytes of the buffer or workspace before it, which is then only the base.
    kOffset = 10,
  };

  Kind kind = Kind::kValue;
  int bytes = 8;  // 1, 2, 4 or 8.
  int index = 0;
  Expr value;
  friend bool operator==(const Parameter&, const Parameter&) = default;
};

// What a kValue, a kMultiplier or a kShift is at these sizes, and 0 for the others.
uint64_t Evaluate(const Parameter& parameter, absl::Span<const int64_t> symbols);

struct DeviceKernel {
  std::string name;
  Expr blocks;
  int threads = 1;           // In a block.
  int cluster = 1;           // The consecutive blocks that can read each other's shared memory.
  int64_t shared_bytes = 0;  // What the binary declares. The launch adds the next.
  Expr dynamic_shared_bytes;
  friend bool operator==(const DeviceKernel&, const DeviceKernel&) = default;
};

// The device kernels run in order, and all take the same parameters.
struct LaunchGeometry {
  std::vector<DeviceKernel> kernels;
  std::vector<Parameter> parameters;
  Expr workspace_bytes;
  friend bool operator==(const LaunchGeometry&, const LaunchGeometry&) = default;
};

struct Artifact {
  LaunchGeometry geometry;
  std::string binary;
};

// The form is that of artifact.fbs. Equal artifacts give equal bytes.
std::string WriteArtifact(const Artifact& artifact);
// Refuses bytes that are malformed, or that name a buffer, scalar or symbol which the kernel lacks.
// A newer version is "unsupported". The binary is for the vendor's driver to check.
absl::StatusOr<Artifact> ReadArtifact(absl::string_view bytes, const Kernel& kernel);

}  // namespace plugin
}  // namespace crossfuse
