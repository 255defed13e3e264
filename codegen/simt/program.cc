#include "crossfuse/codegen/simt/program.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "simt/checks.h"
#include "simt/helpers.h"
#include "simt/scalar_ops.h"
#include "simt/schedule.h"
#include "simt/section_emitter.h"

namespace crossfuse::simt {
namespace {

using absl::StrAppend;
using absl::StrCat;

// Lays the parts' blocks end to end, and writes the body that picks a block's part.
std::string JoinParts(const std::vector<Part>& parts, const Dialect& dialect, Resources& resources,
                      DeviceKernel& kernel) {
  std::string dispatch;
  for (const Part& part : parts) {
    const std::string first = resources.Value(kernel.blocks, /*wide=*/false);
    kernel.blocks = kernel.blocks + part.blocks;
    kernel.dynamic_shared_bytes = Max(kernel.dynamic_shared_bytes, part.dynamic_shared_bytes);
    kernel.shared_bytes = std::max(kernel.shared_bytes, part.shared_bytes);
    StrAppend(&dispatch, &part == &parts.front() ? "  " : " else ");
    if (&part != &parts.back()) {
      StrAppend(&dispatch, "if (xf_block() < ", resources.Value(kernel.blocks, false), ") ");
    }
    StrAppend(&dispatch, "{\n    const u32 block = xf_block() - ", first, ";\n", part.code, "  }");
  }
  std::string body = "  const u32 thread = xf_thread();\n";
  if (kernel.shared_bytes > 0) {
    StrAppend(&body, "  ", dialect.DeclareShared("scratch", kernel.shared_bytes), "\n");
  }
  if (kernel.dynamic_shared_bytes != 0) {
    StrAppend(&body, "  ", dialect.DeclareDynamicShared("rows"), "\n");
  }
  return WithReport(StrCat(body, dispatch, "\n"), resources);
}

std::string ParameterList(const Kernel& kernel, const Program& program) {
  const std::vector<Uniform>& uniforms = program.uniforms;
  std::vector<std::string> parameters;
  for (int i = 0; i < kernel.buffers.size(); ++i) {
    const Buffer& buffer = kernel.buffers[i];
    parameters.push_back(StrCat("XF_GLOBAL ", buffer.access == Access::kRead ? "const " : "",
                                MemoryTypeName(buffer.dtype), "* XF_RESTRICT b", i));
  }
  for (int i = 0; i < kernel.scalars.size(); ++i) {
    parameters.push_back(StrCat(MemoryTypeName(kernel.scalars[i]), " s", i));
  }
  parameters.push_back("XF_GLOBAL u8* XF_RESTRICT workspace");
  parameters.push_back("XF_GLOBAL u32* XF_RESTRICT faults");
  if (program.takes_checks) parameters.push_back("XF_GLOBAL i64* XF_RESTRICT checks");
  for (int i = 0; i < uniforms.size(); ++i) {
    parameters.push_back(StrCat(uniforms[i].wide ? "u64" : "u32", " p", i));
  }
  return absl::StrJoin(parameters, ",\n    ");
}

}  // namespace

absl::StatusOr<Program> Generate(const Kernel& kernel, const Schedule& schedule,
                                 const Dialect& dialect) {
  // Parts share a device kernel if they have the same step and shape. One that keeps rows in
  // shared memory stays apart, or it would lower the others' occupancy.
  Resources resources;
  std::map<std::tuple<int, int, int, bool>, std::vector<Part>> groups;
  for (int section = 0; section < kernel.sections.size(); ++section) {
    for (Part& part : EmitSection(kernel, schedule, section, dialect, resources)) {
      if (part.blocks == 0) continue;
      groups[{part.step, part.threads, part.cluster, part.dynamic_shared_bytes != 0}].push_back(
          std::move(part));
    }
  }

  Program program;
  std::vector<std::string> bodies;
  for (const auto& [key, parts] : groups) {
    DeviceKernel device_kernel = {.name = StrCat("crossfuse_", program.kernels.size()),
                                  .threads = parts.front().threads,
                                  .cluster = parts.front().cluster};
    bodies.push_back(JoinParts(parts, dialect, resources, device_kernel));
    program.kernels.push_back(std::move(device_kernel));
  }
  program.uniforms = resources.uniforms();
  program.workspace_bytes = resources.workspace_bytes();
  program.takes_checks = !resources.checks().empty();

  const std::string parameters = ParameterList(kernel, program);
  std::string kernels;
  for (int i = 0; i < bodies.size(); ++i) {
    const std::optional<std::string> rows = program.kernels[i].dynamic_shared_bytes != 0
                                                ? dialect.DynamicSharedParameter()
                                                : std::nullopt;
    StrAppend(&kernels, "\n",
              dialect.KernelPrefix(program.kernels[i].name, program.kernels[i].threads,
                                   program.kernels[i].cluster),
              "(\n    ", parameters, rows ? ",\n    " + *rows : "", ") {\n", bodies[i], "}\n");
  }
  XF_ASSIGN_OR_RETURN(const std::string helpers, DefineHelpers(kernels, dialect));
  program.source = StrCat("// ", ToString(schedule), "\n", dialect.Preamble(), helpers, kernels);
  return program;
}

std::string ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                          absl::Span<const int32_t> alignments, const DeviceProperties& device) {
  return ToString(ChooseSchedule(kernel, symbols, alignments, device));
}

std::vector<std::string> CandidateVariants(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                           absl::Span<const int32_t> alignments,
                                           const DeviceProperties& device) {
  std::vector<std::string> keys;
  for (const Schedule& schedule : CandidateSchedules(kernel, symbols, alignments, device)) {
    keys.push_back(ToString(schedule));
  }
  return keys;
}

absl::Status CheckVariant(const Kernel& kernel, absl::string_view variant,
                          const DeviceProperties& device) {
  XF_ASSIGN_OR_RETURN(const Schedule schedule, ParseSchedule(variant, kernel));
  if (schedule.subgroup_width == device.subgroup_width) return absl::OkStatus();
  return Invalid("\"", variant, "\" is for another width of subgroup than ", device.subgroup_width);
}

absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view variant,
                                 const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(const Schedule schedule, ParseSchedule(variant, kernel));
  return Generate(kernel, schedule, dialect);
}

absl::Status CheckLimits(const Program& program, const DeviceProperties& device) {
  const auto check = [](int64_t needed, absl::string_view what, int64_t limit) {
    if (needed <= limit) return absl::OkStatus();
    return absl::UnimplementedError(
        StrCat("the kernel needs ", needed, " ", what, ", and the device allows ", limit));
  };
  for (const DeviceKernel& kernel : program.kernels) {
    XF_RETURN_IF_ERROR(check(kernel.threads, "threads in a block", device.max_threads));
    XF_RETURN_IF_ERROR(check(kernel.cluster, "blocks in a cluster", device.max_cluster));
    XF_RETURN_IF_ERROR(check(kernel.shared_bytes + kernel.dynamic_shared_bytes.min(),
                             "bytes of shared memory", device.shared_bytes));
  }
  return absl::OkStatus();
}

uint64_t Evaluate(const Uniform& uniform, absl::Span<const int64_t> symbols) {
  const int64_t value = Evaluate(uniform.value, symbols);
  if (uniform.kind == Uniform::Kind::kValue) return value;
  // For n below 2^(bits - 1), n / d is (mulhi(n, multiplier) + n) >> shift.
  const uint64_t divisor = std::max<int64_t>(value, 1);
  const int shift = static_cast<int>(std::bit_width(divisor - 1));
  if (uniform.kind == Uniform::Kind::kShift) return shift;
  const unsigned __int128 excess = (uint64_t{1} << shift) - divisor;
  return static_cast<uint64_t>((excess << (uniform.wide ? 64 : 32)) / divisor) + 1;
}

}  // namespace crossfuse::simt
