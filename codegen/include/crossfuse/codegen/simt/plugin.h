// The part of a plugin that is the same for every GPU. What is left for a vendor is a dialect, a
// compiler, and the driver's calls.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/plugin.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::simt {

// The size of each parameter of the program's device kernels.
std::vector<uint8_t> ParameterSizes(const Kernel& kernel, const Program& program);

// "Unsupported" if the parameters, each aligned to its size, take more bytes than `limit`.
absl::Status CheckParameters(const Kernel& kernel, const Program& program, int64_t limit);

// A target is "ARCHITECTURE,NAME=NUMBER,...". This reads `units`, `shared` and each name of `more`
// that the target has. It fails on any other name, and on a number that is not positive.
bool ReadTargetFields(absl::string_view target, DeviceProperties& properties,
                      absl::Span<const std::pair<absl::string_view, int*>> more = {});
inline absl::string_view TargetArchitecture(absl::string_view target) {
  return target.substr(0, target.find(','));
}

// What to ask of the driver: whole words, since an atomic update of a narrow element swaps the word
// around it.
inline size_t AllocationBytes(int64_t size) {
  return (static_cast<size_t>(size < 1 ? 1 : size) + 3) / 4 * 4;
}

// Reports and clears what kernels have flagged so far in kFaultWords words of host memory.
absl::Status TakeFault(uint32_t* words);

// `Target` has a member `properties`, the DeviceProperties.
template <typename Target>
class Plugin : public plugin::Plugin {
 public:
  absl::StatusOr<std::string> Select(absl::string_view target, const Kernel& kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t> alignments) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    return ChooseVariant(kernel, symbols, alignments, parsed.properties);
  }

  absl::StatusOr<std::vector<std::string>> Candidates(absl::string_view target,
                                                      const Kernel& kernel,
                                                      absl::Span<const int64_t> symbols,
                                                      absl::Span<const int32_t> alignments) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    return CandidateVariants(kernel, symbols, alignments, parsed.properties);
  }

  absl::StatusOr<plugin::Compiled> Compile(absl::string_view target, const Kernel& kernel,
                                           absl::string_view variant, bool) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    XF_RETURN_IF_ERROR(CheckVariant(kernel, variant, parsed.properties));
    XF_ASSIGN_OR_RETURN(Program program, Generate(kernel, variant, *MakeDialect(parsed)));
    XF_RETURN_IF_ERROR(CheckLimits(program, parsed.properties));
    XF_ASSIGN_OR_RETURN(plugin::Compiled compiled, Build(parsed, kernel, program));
    compiled.source = std::move(program.source);
    return compiled;
  }

 private:
  virtual absl::StatusOr<Target> Parse(absl::string_view target) const = 0;
  virtual std::unique_ptr<Dialect> MakeDialect(const Target& target) const = 0;
  // Runs the vendor's compiler, for the artifact and the report.
  virtual absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel& kernel,
                                                 const Program& program) const = 0;
};

// A vendor's Launch starts each of kernels() that has blocks in Grids(), with Arguments().
class Executable : public plugin::Executable {
 public:
  struct Grid {
    uint32_t blocks;
    uint32_t dynamic_shared_bytes;
  };
  // Each parameter's value, in the low bytes of its slot.
  using Slots = absl::InlinedVector<uint64_t, 64>;

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const final;

 protected:
  // The device allows a grid `max_grid_threads` threads, and fewer than 2^31 blocks.
  Executable(const Kernel& kernel, absl::string_view variant, Program program,
             int64_t max_grid_threads = INT64_MAX);

  const std::vector<DeviceKernel>& kernels() const { return program_.kernels; }
  const std::vector<uint8_t>& parameter_sizes() const { return parameter_sizes_; }
  absl::Span<const Grid> Grids(const xf_launch_args& args) const {
    return {static_cast<const Grid*>(args.record.data), kernels().size()};
  }
  // Pointers are plain addresses, and `faults` is that of the fault words.
  Slots Arguments(const xf_launch_args& args, uint64_t faults) const;
  // "launching NAME of VARIANT", for an error.
  std::string Launching(size_t kernel) const;

 private:
  size_t buffers_, scalars_;
  std::vector<uint8_t> parameter_sizes_;
  std::string variant_;
  Program program_;
  int64_t max_grid_threads_;
};

}  // namespace crossfuse::simt
