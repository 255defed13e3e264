// The part of a plugin that is the same for every GPU. What is left for a vendor is a dialect, a
// compiler, and the driver's calls.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/plugin.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::simt {

// "Unsupported" if the parameters, each aligned to its size, take more bytes than `limit`.
absl::Status CheckParameters(const Program& program, int64_t limit);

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

// A device's fault words, in mapped memory so that looking at them costs no copy and no wait.
class FaultWords {
 public:
  // The first call takes them from the device's AllocMapped. Call it before any launch.
  absl::Status Map(plugin::Device& device);
  uint64_t address() const { return address_; }
  absl::Status Take() const { return host_ == nullptr ? absl::OkStatus() : TakeFault(host_); }

 private:
  std::mutex mutex_;
  std::atomic<uint32_t*> host_ = nullptr;
  uint64_t address_ = 0;
};

// The scheduler's answers to the XF_QUERY_CONTRACTION keys. A device that has matrix units should
// give them from its own Query, with its properties.
absl::StatusOr<std::string> QueryContractions(absl::string_view key,
                                              const DeviceProperties& device = {});

// Only the vendor's compiler knows how many registers a schedule takes. While its report has
// `spill_bytes` for a kernel with a contraction, this tries leaner variants, a bounded number of
// times. It gives the first that does not spill, or else the variant that was asked for.
absl::StatusOr<plugin::Compiled> CompileWithoutSpills(
    const Kernel& kernel, absl::string_view variant,
    absl::FunctionRef<absl::StatusOr<plugin::Compiled>(absl::string_view variant)> compile);

// `Target` has a member `properties`, the DeviceProperties.
template <typename Target>
class Plugin : public plugin::Plugin {
 public:
  uint32_t kernel_version() const override { return 3; }
  absl::StatusOr<std::string> Query(absl::string_view key) const override {
    return QueryContractions(key);
  }

  absl::StatusOr<std::string> Select(absl::string_view target, const Kernel& kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t> alignments) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    std::string variant = ChooseVariant(kernel, symbols, alignments, parsed.properties);
    XF_RETURN_IF_ERROR(CheckSupported(variant));
    return variant;
  }

  bool has_general_variants() const final { return true; }
  absl::StatusOr<std::string> SelectGeneral(absl::string_view target, const Kernel& kernel,
                                            absl::Span<const int64_t> typical,
                                            absl::Span<const int32_t> alignments) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    std::string variant = GeneralVariant(kernel, typical, alignments, parsed.properties);
    XF_RETURN_IF_ERROR(CheckSupported(variant));
    return variant;
  }

  absl::StatusOr<std::vector<std::string>> Candidates(absl::string_view target,
                                                      const Kernel& kernel,
                                                      absl::Span<const int64_t> symbols,
                                                      absl::Span<const int32_t> alignments) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    return CandidateVariants(kernel, symbols, alignments, parsed.properties);
  }

  absl::StatusOr<std::vector<std::string>> Neighbours(absl::string_view, const Kernel& kernel,
                                                      absl::Span<const int64_t>,
                                                      absl::Span<const int32_t>,
                                                      absl::string_view variant) final {
    return NeighbourVariants(kernel, variant);
  }

  absl::StatusOr<plugin::Compiled> Compile(absl::string_view target, const Kernel& kernel,
                                           absl::string_view variant, bool) final {
    XF_ASSIGN_OR_RETURN(const Target parsed, Parse(target));
    return CompileWithoutSpills(
        kernel, variant, [&](absl::string_view key) -> absl::StatusOr<plugin::Compiled> {
          XF_ASSIGN_OR_RETURN(Program program,
                              Generate(kernel, key, parsed.properties, MakeDialect(parsed)));
          XF_ASSIGN_OR_RETURN(plugin::Compiled compiled, Build(parsed, kernel, program));
          compiled.artifact =
              plugin::WriteArtifact({program.geometry, std::move(compiled.artifact)});
          compiled.source = std::move(program.source);
          return compiled;
        });
  }

 private:
  virtual absl::StatusOr<Target> Parse(absl::string_view target) const = 0;
  virtual Dialect MakeDialect(const Target& target) const = 0;
  // Runs the vendor's compiler, and gives its binary as the artifact.
  virtual absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel& kernel,
                                                 const Program& program) const = 0;
};

// A vendor's Load calls plugin::ReadArtifact, for the geometry and the binary. Its Launch starts
// each of kernels() that has blocks in Grids(), with Arguments().
class Executable : public plugin::Executable {
 public:
  struct Grid {
    uint32_t blocks;
    uint32_t dynamic_shared_bytes;
  };
  // Each parameter's value, in the low bytes of a u64.
  using Values = absl::FixedArray<uint64_t, 64>;

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const final;

 protected:
  // The device allows a grid `max_grid_threads` threads, and fewer than 2^31 blocks.
  Executable(plugin::LaunchGeometry geometry, absl::string_view variant,
             int64_t max_grid_threads = INT64_MAX)
      : geometry_(std::move(geometry)), variant_(variant), max_grid_threads_(max_grid_threads) {}

  const std::vector<plugin::DeviceKernel>& kernels() const { return geometry_.kernels; }
  const std::vector<plugin::Parameter>& parameters() const { return geometry_.parameters; }
  absl::Span<const Grid> Grids(const xf_launch_args& args) const {
    return {static_cast<const Grid*>(args.record.data), kernels().size()};
  }
  // A pointer is an address, or a base and an offset if the dialect has `handles`. `faults` is the
  // address or the handle of the fault words.
  Values Arguments(const xf_launch_args& args, uint64_t faults) const;
  // "launching NAME of VARIANT", for an error.
  std::string Launching(size_t kernel) const;

 private:
  plugin::LaunchGeometry geometry_;
  std::string variant_;
  int64_t max_grid_threads_;
};

}  // namespace crossfuse::simt
