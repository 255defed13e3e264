#include "crossfuse/codegen/simt/plugin.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/analysis.h"
#include "simt/kinds/kinds.h"

namespace crossfuse::simt {
namespace {

template <typename T>
void Append(std::string& record, const T& value) {
  record.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

int64_t SpillBytes(const plugin::Compiled& compiled) {
  for (const auto& [name, value] : compiled.report) {
    if (name == "spill_bytes") return value;
  }
  return 0;
}

}  // namespace

absl::Status CheckParameters(const Program& program, int64_t limit) {
  int64_t bytes = 0;
  for (const plugin::Parameter& p : program.geometry.parameters) {
    bytes = (bytes + p.bytes - 1) / p.bytes * p.bytes + p.bytes;
  }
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

absl::StatusOr<std::string> QueryContractions(absl::string_view key,
                                              const DeviceProperties& device) {
  // Many blocks share a product, and they cannot wait for one another.
  if (key == XF_QUERY_CONTRACTION_STAGES) return "0";
  if (key == XF_QUERY_CONTRACTION_NORM_ROWS) return absl::StrCat(Gemv::kMaxTokens);
  if (key == XF_QUERY_CONTRACTION_PADS) return "1";
  if (!absl::ConsumePrefix(&key, XF_QUERY_CONTRACTION_ROWS)) return absl::NotFoundError(key);
  // These follow from the bytes that are moved, and none of them from a time.
  constexpr int kDequantizedRows = 32;
  const bool has_units = !device.matrix_units.empty();
  if (key == "scores") return absl::StrCat(has_units ? INT64_MAX : 0);
  if (key == "dequantized" && has_units) return absl::StrCat(kDequantizedRows);
  return absl::StrCat(key == "i8" ? 0 : Gemv::kMaxTokens);
}

absl::StatusOr<plugin::Compiled> CompileWithoutSpills(
    const Kernel& kernel, absl::string_view variant,
    absl::FunctionRef<absl::StatusOr<plugin::Compiled>(absl::string_view variant)> compile) {
  constexpr int kMostRetries = 12;
  XF_ASSIGN_OR_RETURN(plugin::Compiled asked, compile(variant));
  int64_t least = SpillBytes(asked);
  if (least == 0 || std::ranges::none_of(kernel.sections, HasDot)) return asked;
  XF_ASSIGN_OR_RETURN(std::vector<std::string> keys, LeanerVariants(kernel, variant));
  for (size_t next = 0, retries = 0; next < keys.size() && retries < kMostRetries;) {
    const std::string key = keys[next++];
    absl::StatusOr<plugin::Compiled> leaner = compile(key);
    if (!leaner.ok()) continue;
    ++retries;
    if (SpillBytes(*leaner) == 0) return leaner;
    if (SpillBytes(*leaner) >= least) continue;
    least = SpillBytes(*leaner);
    XF_ASSIGN_OR_RETURN(keys, LeanerVariants(kernel, key));
    next = 0;
  }
  return asked;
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

absl::Status FaultWords::Map(plugin::Device& device) {
  const std::lock_guard lock(mutex_);
  if (host_ != nullptr) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const plugin::MappedMemory words,
                      device.AllocMapped(kFaultWords * sizeof(uint32_t)));
  std::fill_n(static_cast<uint32_t*>(words.host), kFaultWords, 0);
  address_ = reinterpret_cast<uint64_t>(words.base);
  host_ = static_cast<uint32_t*>(words.host);
  return absl::OkStatus();
}

// A launch record is a Grid for each device kernel, and then a u64 for each parameter.
absl::StatusOr<plugin::Prepared> Executable::Prepare(absl::Span<const int64_t> symbols) const {
  plugin::Prepared prepared = {.workspace_size = Evaluate(geometry_.workspace_bytes, symbols),
                               .device_kernels = 0};
  for (const plugin::DeviceKernel& kernel : kernels()) {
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
  for (const plugin::Parameter& p : parameters()) Append(prepared.record, Evaluate(p, symbols));
  return prepared;
}

Executable::Values Executable::Arguments(const xf_launch_args& args, uint64_t faults) const {
  using enum plugin::Parameter::Kind;
  const auto* prepared = reinterpret_cast<const uint64_t*>(Grids(args).end());
  Values values(parameters().size());
  xf_pointer latest = {};
  const auto address = [&](xf_pointer pointer) {
    latest = pointer;
    return reinterpret_cast<uint64_t>(pointer.base) + pointer.offset;
  };
  for (uint64_t* value = values.data(); const plugin::Parameter& p : parameters()) {
    switch (p.kind) {
      case kBuffer: *value = address(args.buffers[p.index]); break;
      case kScalar: *value = args.scalars[p.index]; break;
      case kWorkspace: *value = address(args.workspace); break;
      case kFaults: *value = faults; break;
      case kChecks: *value = address(args.checks); break;
      case kOffset:
        *value = latest.offset;
        if (value != values.data()) value[-1] = reinterpret_cast<uint64_t>(latest.base);
        break;
      default: *value = *prepared;
    }
    ++value, ++prepared;
  }
  return values;
}

std::string Executable::Launching(size_t kernel) const {
  return absl::StrCat("launching ", kernels()[kernel].name, " of \"", variant_, "\"");
}

}  // namespace crossfuse::simt
