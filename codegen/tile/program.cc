#include "crossfuse/codegen/tile/program.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "c/printer.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/xf_plugin.h"
#include "tile/builder.h"
#include "tile/loops.h"
#include "tile/matrix_loops.h"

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

class KernelEmitter {
 public:
  KernelEmitter(const Kernel& kernel, const Schedule& schedule, Program& program)
      : kernel_(kernel),
        schedule_(schedule),
        context_(schedule.context),
        program_(program),
        parameters_(DeclareParameters(kernel, workspace_, program)) {}

  absl::StatusOr<std::vector<c::EntryPoint>> Run() {
    program_.workspace_bytes = schedule_.workspace_offsets.back();
    for (const Section& section : kernel_.sections) program_.can_fault |= CanFault(section);
    XF_RETURN_IF_ERROR(AddVectorKernels(schedule_.packings));
    std::vector<LoopCode> products;
    for (const MatrixNest& nest : schedule_.products) {
      products.push_back(EmitMatrixLoops(nest, context_));
    }
    program_.matrix_products = static_cast<int>(products.size());
    AddKernel("XF_MATRIX_KERNEL void", context_.machine.matrix.count, std::move(products));
    XF_RETURN_IF_ERROR(AddVectorKernels(schedule_.sections));
    return std::move(entry_points_);
  }

 private:
  // The nth of them runs loop nest n of every list that has one.
  absl::Status AddVectorKernels(const std::vector<std::vector<LoopNest>>& lists) {
    const MachineModel& machine = context_.machine;
    for (size_t n = 0;; ++n) {
      std::vector<LoopCode> all;
      for (const std::vector<LoopNest>& nests : lists) {
        if (n >= nests.size()) continue;
        const LoopCode& loops = all.emplace_back(EmitLoops(nests[n], context_));
        if (loops.scratch_bytes > machine.scratch_bytes) {
          return absl::UnimplementedError(absl::StrCat("the kernel needs ", loops.scratch_bytes,
                                                       " bytes of scratchpad, and there are ",
                                                       machine.scratch_bytes));
        }
        program_.scratch_bytes = std::max<int>(program_.scratch_bytes, loops.scratch_bytes);
        program_.scalar_loops += loops.scalar_loops;
      }
      if (all.empty()) return absl::OkStatus();
      AddKernel("XF_KERNEL void", machine.cores, std::move(all));
    }
  }

  // The units of work are dealt to the cores in one sequence, so that many small sections still
  // spread over all of them.
  void AddKernel(const char* prefix, int cores, std::vector<LoopCode> all) {
    if (all.empty()) return;
    c::Code code;
    code.Do(Call(Primitive::kStart));
    code.Variable(Call(Primitive::kCore), Turn()->name);
    for (size_t i = 0; i + 1 < schedule_.workspace_offsets.size(); ++i) {
      code.Let(workspace_ + SizeValue(schedule_.workspace_offsets[i]),
               BufferPointer(kernel_.buffers.size() + i)->name);
    }
    Expr units = 0;
    for (LoopCode& loops : all) {
      const Value count = SizeValue(loops.units);
      code.Append({c::Statement::Kind::kIf, {Turn() < count}, std::move(loops.block)});
      code.Assign(Turn(),
                  c::CallText(c::kI64, "xf_floor_mod", {Turn() - count, Call(Primitive::kCores)}));
      units = units + loops.units;
    }
    const std::string name = absl::StrCat("crossfuse_", entry_points_.size());
    program_.kernels.push_back({name, Min(units, cores)});
    entry_points_.push_back({prefix, name, parameters_, {}, code.Finish()});
  }

  const Kernel& kernel_;
  const Schedule& schedule_;
  const Context& context_;
  Program& program_;
  const Value workspace_ = c::Name(c::Global(c::kU8), "workspace");
  const std::vector<Value> parameters_;
  std::vector<c::EntryPoint> entry_points_;
};

absl::StatusOr<std::string> Choose(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                   bool general, const DeviceProperties& device,
                                   const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(const Schedule schedule,
                      ChooseSchedule(kernel, symbols, general, device, dialect));
  Program unused;
  XF_RETURN_IF_ERROR(KernelEmitter(kernel, schedule, unused).Run().status());
  return schedule.key;
}

bool UsesDoubles(const Section& section) {
  return std::ranges::count(section.body, DType::kF64, &Instr::dtype) > 0;
}

}  // namespace

absl::StatusOr<std::string> ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                          const DeviceProperties& device, const Dialect& dialect) {
  return Choose(kernel, symbols, /*general=*/false, device, dialect);
}

absl::StatusOr<std::string> GeneralVariant(const Kernel& kernel, absl::Span<const int64_t> typical,
                                           const DeviceProperties& device, const Dialect& dialect) {
  for (const Section& section : kernel.sections) {
    if (Evaluate(Product(section.extents), typical) == 0 && Product(section.extents) != 0) {
      return Invalid("an axis is empty at the sizes that should be typical");
    }
  }
  return Choose(kernel, typical, /*general=*/true, device, dialect);
}

absl::StatusOr<std::string> QueryContractions(absl::string_view key) {
  // Packing pads an operand, and keeps its type.
  if (key == XF_QUERY_CONTRACTION_PADS) return "1";
  // No product has been timed against a vendor's library, so a framework keeps them all.
  if (absl::StartsWith(key, XF_QUERY_CONTRACTION_ROWS)) return "0";
  return absl::NotFoundError(key);
}

absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view key,
                                 const DeviceProperties& device, const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(const Schedule schedule, ReadSchedule(kernel, key, device, dialect));
  Program program;
  XF_ASSIGN_OR_RETURN(const auto entry_points, KernelEmitter(kernel, schedule, program).Run());
  c::Printer printer(dialect.library().functions);
  // The type f64 is a struct of the library.
  if (std::ranges::any_of(kernel.sections, UsesDoubles)) printer.Require("xf_double");
  for (const c::EntryPoint& entry_point : entry_points) printer.Add(entry_point);
  XF_ASSIGN_OR_RETURN(const std::string text, printer.Finish());
  program.source = absl::StrCat(dialect.library().preamble, "\n", text);
  return program;
}

}  // namespace crossfuse::tile
