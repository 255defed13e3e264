#include "crossfuse/codegen/tile/program.h"

#include <algorithm>

#include "c/printer.h"
#include "crossfuse/device_api/status.h"
#include "tile/builder.h"
#include "tile/loops.h"

namespace crossfuse::tile {
namespace {

using Kind = plugin::Parameter::Kind;

// Gives the program's parameters, and their names in the code.
std::vector<Value> DeclareParameters(const Kernel& kernel, const Value& workspace,
                                     Program& program) {
  std::vector<Value> names;
  const auto add = [&](const Value& name, Kind kind, int index = 0, const Expr& value = 0) {
    names.push_back(name);
    program.parameters.push_back({.kind = kind, .index = index, .value = value});
  };
  for (int i = 0; i < std::ssize(kernel.buffers); ++i) add(BufferPointer(i), Kind::kBuffer, i);
  for (int i = 0; i < std::ssize(kernel.scalars); ++i) add(ScalarBits(i), Kind::kScalar, i);
  for (const Expr& symbol : kernel.symbols) add(SizeValue(symbol), Kind::kValue, 0, symbol);
  add(workspace, Kind::kWorkspace);
  add(FaultWords(), Kind::kFaults);
  add(Ticket(), Kind::kTicket);
  return names;
}

// Device kernel n runs loop nest n of every section that has one. The sections' units of work are
// dealt to the cores in one sequence, so that many small sections still spread over all of them.
absl::StatusOr<std::vector<c::EntryPoint>> Emit(const Kernel& kernel, const Schedule& schedule,
                                                Program& program) {
  const MachineModel& machine = schedule.context.machine;
  const Value workspace = c::Name(c::Global(c::kU8), "workspace");
  const std::vector<Value> parameters = DeclareParameters(kernel, workspace, program);
  program.workspace_bytes = schedule.workspace_offsets.back();
  for (const Section& section : kernel.sections) program.can_fault |= CanFault(section);
  size_t steps = 0;
  for (const std::vector<LoopNest>& nests : schedule.sections)
    steps = std::max(steps, nests.size());

  std::vector<c::EntryPoint> entry_points;
  for (size_t n = 0; n < steps; ++n) {
    c::Code code;
    code.Do(Call(Primitive::kStart));
    code.Variable(Call(Primitive::kCore), Turn()->name);
    for (size_t i = 0; i + 1 < schedule.workspace_offsets.size(); ++i) {
      code.Let(workspace + SizeValue(schedule.workspace_offsets[i]),
               BufferPointer(kernel.buffers.size() + i)->name);
    }
    Expr units = 0;
    for (const std::vector<LoopNest>& nests : schedule.sections) {
      if (n >= nests.size()) continue;
      LoopCode loops = EmitLoops(nests[n], schedule.context);
      if (loops.scratch_bytes > machine.scratch_bytes) {
        return absl::UnimplementedError(absl::StrCat("the kernel needs ", loops.scratch_bytes,
                                                     " bytes of scratchpad, and there are ",
                                                     machine.scratch_bytes));
      }
      program.scratch_bytes = std::max<int>(program.scratch_bytes, loops.scratch_bytes);
      program.scalar_loops += loops.scalar_loops;
      const Value count = SizeValue(loops.units);
      code.Append({c::Statement::Kind::kIf, {Turn() < count}, std::move(loops.block)});
      code.Assign(Turn(),
                  c::CallText(c::kI64, "xf_floor_mod", {Turn() - count, Call(Primitive::kCores)}));
      units = units + loops.units;
    }
    const std::string name = absl::StrCat("crossfuse_", n);
    program.kernels.push_back({name, Min(units, machine.cores)});
    entry_points.push_back({"XF_KERNEL void", name, parameters, {}, code.Finish()});
  }
  return entry_points;
}

bool UsesDoubles(const Section& section) {
  return std::ranges::count(section.body, DType::kF64, &Instr::dtype) > 0;
}

}  // namespace

absl::StatusOr<std::string> ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                          const DeviceProperties& device, const Dialect& dialect) {
  XF_RETURN_IF_ERROR(dialect.status());
  const Schedule schedule = ChooseSchedule(kernel, symbols, device, dialect);
  Program unused;
  XF_RETURN_IF_ERROR(Emit(kernel, schedule, unused).status());
  return schedule.key;
}

absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view key,
                                 const DeviceProperties& device, const Dialect& dialect) {
  XF_RETURN_IF_ERROR(dialect.status());
  XF_ASSIGN_OR_RETURN(const Schedule schedule, ReadSchedule(kernel, key, device, dialect));
  Program program;
  XF_ASSIGN_OR_RETURN(const auto entry_points, Emit(kernel, schedule, program));
  c::Printer printer(dialect.library().functions);
  // The type f64 is a struct of the library.
  if (std::ranges::any_of(kernel.sections, UsesDoubles)) printer.Require("xf_double");
  for (const c::EntryPoint& entry_point : entry_points) printer.Add(entry_point);
  XF_ASSIGN_OR_RETURN(const std::string text, printer.Finish());
  program.source = absl::StrCat(dialect.library().preamble, "\n", text);
  return program;
}

}  // namespace crossfuse::tile
