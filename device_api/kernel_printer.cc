#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse {
namespace {

using absl::StrAppend;
using absl::StrCat;

std::string Values(const std::vector<int32_t>& ids) {
  return absl::StrJoin(ids, ", ", [](std::string* out, int32_t id) { StrAppend(out, "v", id); });
}

std::string Axes(uint64_t axes) {
  std::string out;
  for (int axis : ListAxes(axes)) StrAppend(&out, " i", axis);
  return out;
}

std::string Where(const Guard& guard) {
  if (guard.empty()) return "";
  return " if " + absl::StrJoin(guard, " and ", [](std::string* out, const Expr& condition) {
           StrAppend(out, ToString(condition), " >= 0");
         });
}

std::string Describe(const Section& section, const Instr& instr) {
  switch (instr.kind) {
    case Instr::Kind::kConstant: return instr.literal.ToString();
    case Instr::Kind::kScalar: return StrCat("scalar ", instr.ref);
    case Instr::Kind::kIndex: return StrCat("index ", ToString(instr.index));
    case Instr::Kind::kTest: return "true";
    case Instr::Kind::kLoad: return StrCat("load b", instr.ref, "[", ToString(instr.index), "]");
    case Instr::Kind::kOp: return StrCat(Info(instr.op).name, " ", Values(instr.operands));
    case Instr::Kind::kCheckIndex:
      return StrCat("check_index ", Values(instr.operands), " < ", ToString(instr.index));
    case Instr::Kind::kResult:
      return StrCat("result ", instr.result, " of stage ", instr.ref,
                    HasSort(section) ? " at rank " + ToString(instr.index) : "");
  }
  return "?";
}

}  // namespace

std::string ToString(const Section& section) {
  std::string out = "  section";
  for (int i = 0; i < section.rank(); ++i) {
    const bool local = i >= section.rank() - section.local;
    const char* group = i < section.parallel ? "parallel" : local ? "local" : "inner";
    StrAppend(&out, i ? ", " : " ", group, " i", i, " < ", ToString(section.extents[i]));
  }
  out += "\n";
  for (int id = 0; id < std::ssize(section.body); ++id) {
    const Instr& instr = section.body[id];
    StrAppend(&out, "    v", id, ": ", Name(instr.dtype), " = ", Describe(section, instr),
              Where(instr.guard), "\n");
  }
  for (int i = 0; i < std::ssize(section.stages); ++i) {
    const Stage& stage = section.stages[i];
    if (stage.is_dot()) {
      StrAppend(&out, "    stage ", i, stage.kind == Stage::Kind::kDot ? ": dot" : ": softmax_dot",
                " of ", Values(stage.operands), " over", Axes(stage.axes), Where(stage.guard),
                "\n");
      continue;
    }
    if (stage.kind == Stage::Kind::kSort) {
      StrAppend(&out, "    stage ", i, ": sort of ", Values(stage.operands), " along each row\n");
      continue;
    }
    constexpr const char* kOver[] = {"over each row", "over each column", "along each row"};
    StrAppend(&out, "    stage ", i, ": ", Name(stage.combiner), " of ", Values(stage.operands),
              " ", kOver[static_cast<int>(stage.kind) - 1], "\n");
  }
  for (const Store& store : section.stores) {
    const std::string scopes[] = {"", "for each row ", "for each column ",
                                  StrCat("for each", Axes(store.axes), " ")};
    const bool combines = store.mode == Store::Mode::kCombine;
    StrAppend(&out, "    store ", scopes[static_cast<int>(store.scope) - 1], "b", store.buffer, "[",
              ToString(store.index), "] ", combines ? Name(store.combiner) : "", "= v", store.value,
              Where(store.guard), "\n");
  }
  return out;
}

std::string ToString(const Kernel& kernel) {
  std::string out = StrCat("kernel", kernel.numerics.fast ? " fast" : "",
                           kernel.numerics.deterministic ? " deterministic" : "",
                           kernel.numerics.tf32 ? " tf32" : "", "\n");
  for (const Expr& symbol : kernel.symbols) {
    StrAppend(&out, "  symbol ", ToString(symbol));
    if (symbol.min() != kNoLowerBound) StrAppend(&out, " from ", symbol.min());
    if (symbol.max() != kNoUpperBound) StrAppend(&out, " to ", symbol.max());
    if (symbol.divisor() != 1) StrAppend(&out, " by ", symbol.divisor());
    out += "\n";
  }
  for (int i = 0; i < std::ssize(kernel.buffers); ++i) {
    constexpr const char* kAccess[] = {"read", "write", "read and write"};
    StrAppend(&out, "  buffer b", i, ": ", Name(kernel.buffers[i].dtype), ", ",
              kAccess[static_cast<int>(kernel.buffers[i].access) - 1], "\n");
  }
  for (int i = 0; i < std::ssize(kernel.scalars); ++i) {
    StrAppend(&out, "  scalar ", i, ": ", Name(kernel.scalars[i]), "\n");
  }
  for (const Section& section : kernel.sections) out += ToString(section);
  return out;
}

}  // namespace crossfuse
