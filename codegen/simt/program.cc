// Puts the parts of all sections together into device kernels, and prints them in a dialect.
#include "crossfuse/codegen/simt/program.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "c/printer.h"
#include "crossfuse/device_api/status.h"
#include "simt/emit/section.h"
#include "simt/emulate_subgroups.h"
#include "simt/matrix/block_product.h"
#include "simt/product/thin_dots.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;
using Kind = plugin::Parameter::Kind;

absl::Status CheckSyntax(const Dialect& d, const DeviceProperties& device) {
  const bool clusters = device.max_cluster > 1;
  for (const auto& [name, text, needs] :
       {std::tuple("i64", &d.i64, ""),
        {"u32x2", &d.u32x2, ""},
        {"u32x4", &d.u32x4, ""},
        {"function", &d.function, ""},
        {"no_alias", &d.no_alias, ""},
        {"kernel", &d.kernel, ""},
        {"shared_array", &d.shared_array, "$name[$bytes]"},
        {"cluster", clusters ? &d.cluster : nullptr, "$blocks"}}) {
    if (text == nullptr || (!text->empty() && text->find(needs) != text->npos)) continue;
    return Invalid("the dialect needs a `", name, "`", *needs ? " that has " : "", needs);
  }
  return absl::OkStatus();
}

absl::Status CheckSubgroups(const c::Library& library) {
  const c::Function all[] = {{Intrinsic::kShuffle}, {Intrinsic::kShuffleXor}, {Intrinsic::kBallot}};
  const auto has = [&](const c::Function& function) { return library.Has(function); };
  const auto* const missing = std::ranges::find_if_not(all, has);
  if (missing == std::end(all) || std::ranges::none_of(all, has)) return absl::OkStatus();
  return Invalid("the dialect has no ", missing->name());
}

bool UsesDoubles(const Kernel& kernel) {
  return std::ranges::any_of(kernel.sections, [](const Section& section) {
    return std::ranges::count(section.body, DType::kF64, &Instr::dtype) != 0;
  });
}

std::string Preamble(const Dialect& d, bool chained) {
  return StrCat(d.preamble, "typedef signed char i8; typedef short i16; typedef int i32; typedef ",
                d.i64, " i64;\ntypedef unsigned char u8; typedef unsigned short u16; ",
                "typedef unsigned u32; typedef unsigned ", d.i64, " u64;\n", "typedef float f32; ",
                d.f64.empty() ? "" : StrCat("typedef ", d.f64, " f64; "), "typedef ", d.u32x2,
                " u32x2; typedef ", d.u32x4, " u32x4;\n#define XF_FUNCTION ", d.function,
                "\n#define XF_GLOBAL ", d.global, "\n#define XF_SHARED ", d.shared,
                "\n#define XF_RESTRICT ", chained ? "" : d.no_alias,
                "\n#define XF_NO_UNROLL _Pragma(\"unroll 1\")\n");
}

std::deque<Part> EmitParts(const Schedule& schedule, Resources& resources) {
  std::deque<Part> parts;
  for (int i = 0, checks = 0; i < schedule.sections.size(); ++i) {
    Section section = resources.kernel.sections[i];
    NumberChecks(section, std::exchange(checks, checks + CountChecks(section)));
    const auto emit = [&](const auto& kind) {
      bool online_softmax = false;
      if constexpr (requires { kind.online_softmax; }) online_softmax = kind.online_softmax;
      const SectionFacts facts(resources.kernel, WithoutThinDots(std::move(section)),
                               online_softmax);
      SectionEmitter(resources, facts, kind, parts).Emit(schedule.sections[i]);
    };
    std::visit(emit, schedule.sections[i]);
  }
  return parts;
}

// Lays the parts' blocks end to end, and gives the statement in which a block picks its part.
c::Statement Dispatch(absl::Span<Part* const> parts, plugin::DeviceKernel& kernel) {
  Part& part = *parts.front();
  const Value block = c::Call({Intrinsic::kBlock});
  const Value first = part.resources.Uniform(kernel.blocks, c::kU32);
  kernel.blocks = kernel.blocks + part.blocks;
  kernel.dynamic_shared_bytes = Max(kernel.dynamic_shared_bytes, part.row_bytes);
  kernel.shared_bytes = std::max(kernel.shared_bytes, part.scratch_bytes);
  const bool is_last = parts.size() == 1;
  const Value taken = is_last ? true : block < part.resources.Uniform(kernel.blocks, c::kU32);
  c::Statement branch = {c::Statement::Kind::kIf, {taken}, part.Finish()};
  branch.body.insert(branch.body.begin(),
                     {c::Statement::Kind::kDeclare, {part.block, block - first}});
  if (!is_last) branch.otherwise.push_back(Dispatch(parts.subspan(1), kernel));
  return branch;
}

// It has only those parameters that the others lack.
c::EntryPoint JoinParts(absl::Span<Part* const> parts, const Dialect& dialect, Resources& resources,
                        plugin::DeviceKernel& kernel) {
  c::Code code;
  const bool reports = !resources.check_sizes.empty();
  const Value no_failure = c::Constant(c::kU32, ~0u);
  if (reports) {
    code.Variable(no_failure, resources.failed->name);
    code.Variable(c::Constant(c::kI64, 0), resources.bad_value->name);
  }
  code.Let(c::Call({Intrinsic::kThread}), parts.front()->thread->name);
  c::Statement dispatch = Dispatch(parts, kernel);

  const auto fill = [&](const std::string& text, absl::string_view array = "") {
    return absl::StrReplaceAll(text, {{"$threads", StrCat(kernel.threads)},
                                      {"$blocks", StrCat(kernel.cluster)},
                                      {"$bytes", StrCat(kernel.shared_bytes)},
                                      {"$name", array}});
  };
  c::EntryPoint entry = {fill(dialect.kernel + (kernel.cluster > 1 ? " " + dialect.cluster : "")),
                         kernel.name};
  if (kernel.shared_bytes > 0) entry.declarations = {fill(dialect.shared_array, kScratchArray)};
  if (kernel.dynamic_shared_bytes != 0 && !dialect.dynamic_shared_array.empty()) {
    entry.declarations.push_back(fill(dialect.dynamic_shared_array, kRowsArray));
  } else if (kernel.dynamic_shared_bytes != 0) {  // The driver aligns the array as its type needs.
    entry.parameters = {c::Name(c::Shared(c::kU32x4), "dynamic_shared")};
    code.Let(c::Reinterpret(c::kU8, entry.parameters[0]), kRowsArray);
  }
  if (!resources.library.Has({Intrinsic::kShuffle}) &&
      EmulateSubgroups(dispatch, parts.front()->thread, kernel.threads,
                       resources.device.subgroup_width)) {
    entry.declarations.push_back(absl::StrReplaceAll(
        dialect.shared_array, {{"$bytes", StrCat(kExchangeBytes)}, {"$name", kExchangeArray}}));
  }
  code.Append(std::move(dispatch));
  if (reports) {
    Value size;
    for (const auto& [number, own] : resources.check_sizes) {
      size = size.has_value() ? c::Select(resources.failed == static_cast<int>(number), own, size)
                              : own;
    }
    code.Do(c::Call({Intrinsic::kReport},
                    {resources.Parameter(Kind::kFaults), resources.Parameter(Kind::kChecks),
                     resources.failed, resources.bad_value, size}),
            resources.failed != no_failure);
  }
  entry.body = code.Finish();
  return entry;
}

absl::Status CheckLimits(const plugin::DeviceKernel& kernel, const DeviceProperties& device) {
  const int64_t shared_bytes = kernel.shared_bytes + kernel.dynamic_shared_bytes.min();
  for (const auto& [needed, what, limit] :
       {std::tuple(shared_bytes, "bytes of shared memory", device.shared_bytes),
        {kernel.threads, "threads in a block", device.max_threads},
        {kernel.cluster, "blocks in a cluster", device.max_cluster}}) {
    if (needed <= limit) continue;
    return absl::UnimplementedError(
        StrCat("the kernel needs ", needed, " ", what, ", and the device allows ", limit));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view variant,
                                 const DeviceProperties& device, const Dialect& dialect) {
  const bool chained = !dialect.chain.empty() && absl::ConsumePrefix(&variant, kChained);
  XF_ASSIGN_OR_RETURN(const Schedule schedule, ParseSchedule(variant, kernel));
  XF_RETURN_IF_ERROR(CheckSupported(variant));
  if (schedule.device.subgroup_width != device.subgroup_width) {
    return Invalid("\"", variant, "\" is for another width of subgroup than ",
                   device.subgroup_width);
  }
  c::Library library(dialect.f32_suffix);
  XF_RETURN_IF_ERROR(CheckSyntax(dialect, device));
  XF_RETURN_IF_ERROR(library.DefineAll(dialect.definitions));
  XF_RETURN_IF_ERROR(CheckSubgroups(library));
  if (dialect.f64.empty() && UsesDoubles(kernel)) {
    return absl::UnimplementedError("the device has no f64");
  }
  DefineUnits(device.matrix_units, library);

  // Parts share a device kernel if they have the same step and shape. One that keeps rows in
  // shared memory stays apart, or it would lower the others' occupancy.
  Resources resources = {kernel, library, schedule.device, device.matrix_units};
  std::deque<Part> parts = EmitParts(schedule, resources);
  XF_RETURN_IF_ERROR(resources.status);
  std::map<std::tuple<int, int, int, bool, int>, std::vector<Part*>> groups;
  for (int separated = 0; Part & part : parts) {
    if (part.blocks == 0) continue;
    const int alone =
        dialect.separate_barriers && Synchronizes(part.statements()) ? ++separated : 0;
    groups[{part.step, part.threads, part.cluster, part.row_bytes != 0, alone}].push_back(&part);
  }
  plugin::LaunchGeometry geometry = {.workspace_bytes = resources.workspace_bytes};
  std::vector<c::EntryPoint> entries;
  for (const auto& [key, group] : groups) {
    geometry.kernels.push_back({.name = StrCat("crossfuse_", entries.size()),
                                .threads = group.front()->threads,
                                .cluster = group.front()->cluster});
    entries.push_back(JoinParts(group, dialect, resources, geometry.kernels.back()));
    XF_RETURN_IF_ERROR(CheckLimits(geometry.kernels.back(), device));
  }

  std::vector<Value> names;
  c::Code prologue;
  const auto add = [&](Kind kind, size_t count) {
    for (int i = 0; i < count; ++i) {
      const Value name = resources.Parameter(kind, i);
      const c::Type type = name.type();
      geometry.parameters.push_back(
          kind == Kind::kValue ? resources.uniforms[i]
                               : plugin::Parameter{kind, type.is_pointer() ? 8 : type.bytes(), i});
      if (!dialect.handles || (kind != Kind::kBuffer && kind != Kind::kWorkspace)) {
        names.push_back(name);
        continue;
      }
      const Value base = c::Name(type, name->name + "_base");
      const Value offset = c::Name(c::kU64, name->name + "_offset");
      names.insert(names.end(), {base, offset});
      geometry.parameters.push_back({Kind::kOffset});
      prologue.Let(c::Reinterpret(type.pointee(), c::Reinterpret(c::kU8, base) + offset),
                   name->name);
    }
  };
  add(Kind::kBuffer, kernel.buffers.size());
  add(Kind::kScalar, kernel.scalars.size());
  add(Kind::kWorkspace, 1);
  add(Kind::kFaults, 1);
  add(Kind::kChecks, resources.check_sizes.empty() ? 0 : 1);
  add(Kind::kValue, resources.uniforms.size());

  c::Printer printer(library);
  for (c::EntryPoint& entry : entries) {
    entry.parameters.insert(entry.parameters.begin(), names.begin(), names.end());
    entry.body.insert(entry.body.begin(), prologue.statements().begin(),
                      prologue.statements().end());
    if (chained) entry.declarations.push_back(dialect.chain);
    printer.Add(entry);
  }
  XF_ASSIGN_OR_RETURN(const std::string text, printer.Finish());
  return Program{StrCat("// ", variant, "\n", Preamble(dialect, chained), text),
                 std::move(geometry)};
}

}  // namespace crossfuse::simt
