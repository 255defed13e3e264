#include "crossfuse/codegen/simt/plugin.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace crossfuse::simt {
namespace {

template <typename T>
void Append(std::string& record, const T& value) {
  record.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

uint64_t Address(xf_pointer pointer) {
  return reinterpret_cast<uint64_t>(pointer.base) + pointer.offset;
}

}  // namespace

std::vector<uint8_t> ParameterSizes(const Kernel& kernel, const Program& program) {
  std::vector<uint8_t> sizes(kernel.buffers.size(), 8);
  for (DType dtype : kernel.scalars) sizes.push_back(ByteSize(dtype));
  sizes.insert(sizes.end(), 2 + program.takes_checks, 8);
  for (const Uniform& uniform : program.uniforms) sizes.push_back(uniform.wide ? 8 : 4);
  return sizes;
}

absl::Status CheckParameters(const Kernel& kernel, const Program& program, int64_t limit) {
  int64_t bytes = 0;
  for (int size : ParameterSizes(kernel, program)) bytes = (bytes + size - 1) / size * size + size;
  if (bytes <= limit) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      "the kernel needs ", bytes, " bytes of parameters, and the device allows ", limit));
}

bool ReadTargetFields(absl::string_view target, DeviceProperties& properties,
                      absl::Span<const std::pair<absl::string_view, int*>> more) {
  const std::vector<absl::string_view> parts = absl::StrSplit(target, ',');
  return std::all_of(parts.begin() + 1, parts.end(), [&](absl::string_view part) {
    const std::pair<absl::string_view, absl::string_view> field =
        absl::StrSplit(part, absl::MaxSplits('=', 1));
    const auto read = [&](absl::string_view name, auto* value) {
      return field.first == name && absl::SimpleAtoi(field.second, value) && *value > 0;
    };
    return read("units", &properties.compute_units) || read("shared", &properties.shared_bytes) ||
           std::ranges::any_of(more, [&](const auto& f) { return read(f.first, f.second); });
  });
}

absl::Status TakeFault(uint32_t* words) {
  const auto take = [&](int word) {
    const std::atomic_ref<uint32_t> flag(words[word]);
    return flag.load(std::memory_order_relaxed) != 0 && flag.exchange(0) != 0;
  };
  const uint32_t flag = (take(kIndexFaultWord) ? plugin::kFaultIndex : 0) |
                        (take(kDivisionFaultWord) ? plugin::kFaultDivision : 0);
  return flag == 0 ? absl::OkStatus() : plugin::FaultStatus(flag);
}

Executable::Executable(const Kernel& kernel, absl::string_view variant, Program program,
                       int64_t max_grid_threads)
    : buffers_(kernel.buffers.size()),
      scalars_(kernel.scalars.size()),
      parameter_sizes_(ParameterSizes(kernel, program)),
      variant_(variant),
      program_(std::move(program)),
      max_grid_threads_(max_grid_threads) {
  std::string().swap(program_.source);
}

// A launch record is a Grid for each device kernel, and then a u64 for each uniform.
absl::StatusOr<plugin::Prepared> Executable::Prepare(absl::Span<const int64_t> symbols) const {
  plugin::Prepared prepared = {.workspace_size = Evaluate(program_.workspace_bytes, symbols),
                               .device_kernels = 0};
  for (const DeviceKernel& kernel : kernels()) {
    const int64_t blocks = Evaluate(kernel.blocks, symbols);
    if (blocks < 0 || blocks > std::min<int64_t>(INT32_MAX, max_grid_threads_ / kernel.threads)) {
      return Invalid("the kernel needs ", blocks, " blocks of ", kernel.threads,
                     " threads, which is more than a grid holds");
    }
    prepared.device_kernels += blocks > 0;
    Append(prepared.record,
           Grid{static_cast<uint32_t>(blocks),
                static_cast<uint32_t>(Evaluate(kernel.dynamic_shared_bytes, symbols))});
  }
  for (const Uniform& uniform : program_.uniforms) {
    Append(prepared.record, Evaluate(uniform, symbols));
  }
  return prepared;
}

Executable::Slots Executable::Arguments(const xf_launch_args& args, uint64_t faults) const {
  Slots slots(parameter_sizes_.size());
  uint64_t* next = std::transform(args.buffers, args.buffers + buffers_, slots.data(), Address);
  next = std::copy_n(args.scalars, scalars_, next);
  *next++ = Address(args.workspace);
  *next++ = faults;
  if (program_.takes_checks) *next++ = Address(args.checks);
  std::copy_n(reinterpret_cast<const uint64_t*>(Grids(args).end()), program_.uniforms.size(), next);
  return slots;
}

std::string Executable::Launching(size_t kernel) const {
  return absl::StrCat("launching ", kernels()[kernel].name, " of \"", variant_, "\"");
}

}  // namespace crossfuse::simt
