#include "crossfuse/codegen/tile/program.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "simt/helpers.h"
#include "tile/frame.h"
#include "tile/plan.h"

namespace crossfuse::tile {
namespace {

using absl::StrAppend;
using absl::StrCat;

std::string SizeText(const Expr& e) {
  return IndexText(e, [](Var) { return std::string(); });
}

std::string Parameters(const Kernel& kernel) {
  std::string text;
  for (size_t i = 0; i < kernel.buffers.size(); ++i) StrAppend(&text, "XF_GLOBAL u8* b", i, ", ");
  for (size_t i = 0; i < kernel.scalars.size(); ++i) StrAppend(&text, "u64 k", i, ", ");
  for (size_t i = 0; i < kernel.symbols.size(); ++i) StrAppend(&text, "i64 s", i, ", ");
  return text + "XF_GLOBAL u8* workspace, XF_GLOBAL u8* faults, u64 ticket";
}

// Device kernel n runs phase n of every section that has one.
absl::StatusOr<Program> Write(const Kernel& kernel, const Plan& plan) {
  const DeviceProperties& device = plan.context.device;
  Program program{.workspace_bytes = plan.workspace_bytes};
  for (const Section& section : kernel.sections) program.can_fault |= CanFault(section);
  for (size_t n = 0;; ++n) {
    std::string body;
    Expr units = 0;
    for (const std::vector<Phase>& phases : plan.sections) {
      if (n >= phases.size()) continue;
      const PhaseCode code = Emit(phases[n], plan.context);
      if (code.scratch_bytes > device.scratch_bytes) {
        return absl::UnimplementedError(StrCat("the kernel needs ", code.scratch_bytes,
                                               " bytes of scratchpad, and there are ",
                                               device.scratch_bytes));
      }
      program.scratch_bytes = std::max(program.scratch_bytes, static_cast<int>(code.scratch_bytes));
      program.scalar_loops += code.scalar_loops;
      const std::string count = SizeText(code.units);
      StrAppend(&body, "  if (turn < ", count, ") {\n", code.text, "  }\n",
                "  turn = xf_floor_mod(turn - ", count, ", xf_cores());\n");
      units = units + code.units;
    }
    if (body.empty()) return program;
    program.kernels.push_back({StrCat("crossfuse_", n), Min(units, device.cores)});
    StrAppend(&program.source, "\nXF_KERNEL void ", program.kernels.back().name, "(",
              Parameters(kernel), ") {\n  xf_start();\n  i64 turn = xf_core();\n");
    for (size_t i = 0; i < plan.workspace_offsets.size(); ++i) {
      StrAppend(&program.source, "  XF_GLOBAL u8* b", kernel.buffers.size() + i, " = workspace + ",
                SizeText(plan.workspace_offsets[i]), ";\n");
    }
    StrAppend(&program.source, body, "}\n");
  }
}

}  // namespace

absl::StatusOr<std::string> ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                          const DeviceProperties& device, const Dialect& dialect) {
  const Plan plan = ChoosePlan(kernel, symbols, device, dialect);
  XF_RETURN_IF_ERROR(Write(kernel, plan).status());
  return plan.key;
}

absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view key,
                                 const DeviceProperties& device, const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(const Plan plan, ReadPlan(kernel, key, device, dialect));
  XF_ASSIGN_OR_RETURN(Program program, Write(kernel, plan));
  // Functions are found by their names in the text, and the type f64 needs one that it lacks.
  const bool doubles = absl::StrContains(program.source, "f64");
  XF_ASSIGN_OR_RETURN(
      const std::string functions,
      simt::DefineHelpers((doubles ? "xf_double " : "") + program.source, ScalarDialect(dialect)));
  program.source = StrCat(dialect.preamble(), "\n", functions, program.source);
  return program;
}

}  // namespace crossfuse::tile
