#include "schedule/variant.h"

#include <algorithm>
#include <bit>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/section_rewriter.h"
#include "schedule/choose.h"

namespace crossfuse::cpu {
namespace {

constexpr absl::string_view kKindNames[] = {"map", "along", "across"};

struct FixedSymbols {
  static constexpr absl::string_view kName = "fixed";
  std::vector<int> symbols, values;

  void VisitFields(FieldVisitor visit) {
    visit("symbols", &symbols);
    visit("values", &values);
  }
};

// Loops over a short line cost more than the line does, unless its length is a constant. Few
// lengths qualify, and only in large sections, so that a few variants still serve all sizes.
//
//   parallel i0 < s0, inner i1 < s1     becomes, where s1 is 10,     parallel i0 < s0, inner i1 <
//   10
FixedSymbols ChooseFixed(const Kernel& kernel, absl::Span<const int64_t> symbols) {
  FixedSymbols fixed;
  for (const Section& section : kernel.sections) {
    if (section.rank() < 2 || HasDot(section) || HasSort(section) ||
        Evaluate(Product(section.extents), symbols) < kLargeSectionElements) {
      continue;
    }
    const uint64_t length = Evaluate(section.extents.back(), symbols);
    if (length > (std::has_single_bit(length) ? kLongestFixedPowerOfTwo : kLongestFixedAxis)) {
      continue;
    }
    Walk(section.extents.back(), [&](const Expr& e) {
      if (e.kind() != Expr::Kind::kVar || std::ranges::count(fixed.symbols, e.var().index) > 0 ||
          !std::in_range<int>(symbols[e.var().index])) {
        return;
      }
      fixed.symbols.push_back(e.var().index);
      fixed.values.push_back(static_cast<int>(symbols[e.var().index]));
    });
  }
  return fixed;
}

Expr Fix(const Expr& e, const FixedSymbols& fixed) {
  return Substitute(e, [&](const Expr& variable) {
    const auto [kind, index] = variable.var();
    if (kind != VarKind::kSymbol) {
      return (kind == VarKind::kAxis ? Expr::Axis : Expr::Value)(index,
                                                                 Fix(variable.limit(), fixed));
    }
    const size_t at = std::ranges::find(fixed.symbols, index) - fixed.symbols.begin();
    return at < fixed.values.size() ? Expr(fixed.values[at]) : variable;
  });
}

// The kernel that a key's schedules are for.
Kernel Specialize(Kernel kernel, const FixedSymbols& fixed) {
  for (Section& section : kernel.sections) {
    NumberChecks(section, 0);
    if (fixed.symbols.empty()) continue;
    for (Expr& extent : section.extents) extent = Fix(extent, fixed);
    RewriteExprs(section, [&](const Expr& e) { return Fix(e, fixed); });
  }
  return kernel;
}

ScheduledKernel ShareRoutines(Decomposition whole, absl::Span<const Schedule> schedules) {
  ScheduledKernel scheduled{.microkernels = std::move(whole.microkernels),
                            .table = std::move(whole.table)};
  std::vector<std::pair<std::string, Schedule>> keys;
  for (size_t i = 0; i < schedules.size(); ++i) {
    Kernel& own = whole.parts[i].kernel;
    const std::vector<Buffer> buffers = std::exchange(own.buffers, {});
    RoutineCall& call = scheduled.calls.emplace_back();
    const auto renumber = [&](int32_t& buffer) {
      const int32_t number = std::ranges::find(call.buffers, buffer) - call.buffers.begin();
      if (number == std::ssize(call.buffers)) {
        call.buffers.push_back(buffer);
        own.buffers.push_back(buffers[buffer]);
      }
      buffer = number;
    };
    for (Instr& instr : own.sections[0].body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref);
    }
    for (Store& store : own.sections[0].stores) renumber(store.buffer);
    // The numbers of the checks are not serialized, and dead ones have left gaps among them.
    std::pair key(Serialize(own), schedules[i]);
    for (const Instr& instr : own.sections[0].body) absl::StrAppend(&key.first, " ", instr.tag);
    call.routine = std::ranges::find(keys, key) - keys.begin();
    if (call.routine < keys.size()) continue;
    keys.push_back(std::move(key));
    scheduled.routines.push_back({std::move(own), schedules[i]});
  }
  return scheduled;
}

absl::Status CheckSupported(const Kernel& kernel) {
  for (const Section& section : kernel.sections) {
    if (HasSort(section)) continue;
    XF_RETURN_IF_ERROR(IsChain(section) ? CheckChain(kernel, section) : CheckIsProduct(section));
  }
  return absl::OkStatus();
}

// Two things in a key hold for only some sizes: fixed symbols, and that scatters are disjoint. A
// `general` one has neither.
absl::StatusOr<std::vector<std::string>> Rank(const MachineModel& machine, const Kernel& kernel,
                                              absl::Span<const int64_t> symbols, bool alternatives,
                                              bool general) {
  XF_RETURN_IF_ERROR(CheckSupported(kernel));
  const FixedSymbols fixed = general ? FixedSymbols() : ChooseFixed(kernel, symbols);
  const Kernel special = Specialize(kernel, fixed);
  // Key i has the i-th schedule of each section that has so many, and the best one of the others.
  std::vector<std::string> keys;
  for (size_t i = 0, count = 1; i < count; ++i) {
    const auto pick = [&](const auto& ranking) {
      count = std::max(count, ranking.size());
      return ranking[i < ranking.size() ? i : 0];
    };
    KeyWriter writer;
    if (!fixed.symbols.empty()) writer.Write(fixed);
    std::vector<DotSchedule> products;
    const auto add = [&](auto schedule) {
      writer.Write(schedule);
      products.push_back(schedule);
    };
    for (const Section& section : special.sections) {
      if (IsChain(section)) {
        XF_ASSIGN_OR_RETURN(const Chain chain, ReadChain(special, section));
        add(pick(RankAttention(machine, section, chain, symbols, alternatives)));
      } else if (IsProduct(section)) {
        ContractionSchedule s =
            pick(RankContractions(machine, special, section, symbols, alternatives));
        s.disjoint &= !general;
        add(s);
      }
    }
    for (const Part& part : Decompose(machine, special, products).parts) {
      if (part.schedule) continue;
      Schedule schedule =
          pick(RankSchedules(machine, part, symbols, alternatives && products.empty()));
      if (general) schedule.disjoint.clear();
      writer.Write(schedule, kKindNames[static_cast<int>(schedule.kind)]);
    }
    keys.push_back(writer.key());
  }
  return keys;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> RankVariants(const MachineModel& machine,
                                                      const Kernel& kernel,
                                                      absl::Span<const int64_t> symbols,
                                                      bool alternatives) {
  return Rank(machine, kernel, symbols, alternatives, /*general=*/false);
}

absl::StatusOr<std::string> GeneralVariant(const MachineModel& machine, const Kernel& kernel,
                                           absl::Span<const int64_t> typical) {
  XF_ASSIGN_OR_RETURN(const auto keys,
                      Rank(machine, kernel, typical, /*alternatives=*/false, !typical.empty()));
  return keys.front();
}

absl::StatusOr<ScheduledKernel> ApplyVariant(const Target& target, const Kernel& kernel,
                                             absl::string_view variant) {
  XF_RETURN_IF_ERROR(CheckSupported(kernel));
  KeyReader reader(variant);
  FixedSymbols fixed;
  reader.Read(fixed);
  if (!std::ranges::equal(fixed.symbols, fixed.values, [&](size_t symbol, int value) {
        return symbol < kernel.symbols.size() && value >= kernel.symbols[symbol].min() &&
               value <= kernel.symbols[symbol].max();
      })) {
    return reader.Finish(false);
  }
  const Kernel special = Specialize(kernel, fixed);
  std::vector<DotSchedule> products;
  for (const Section& section : special.sections) {
    if (IsChain(section)) {
      AttentionSchedule s;
      if (!reader.Read(s) || !IsLegal(target, s)) return reader.Finish(false);
      products.emplace_back(s);
    } else if (IsProduct(section)) {
      ContractionSchedule s;
      if (!reader.Read(s) || !Contraction(target, special, section, s).IsLegal(s)) {
        return reader.Finish(false);
      }
      products.emplace_back(s);
    }
  }
  Decomposition whole = Decompose({target}, special, products);
  std::vector<Schedule> schedules;
  for (const Part& part : whole.parts) {
    Schedule& schedule = schedules.emplace_back(part.schedule.value_or(Schedule()));
    if (part.schedule) continue;
    size_t kind = 0;
    while (kind < std::size(kKindNames) && !reader.Read(schedule, kKindNames[kind])) ++kind;
    schedule.kind = static_cast<Schedule::Kind>(kind);
    schedule.piece = part.piece_lanes > 0;
    schedule.ranged = part.ranged;
    if (!IsLegal(part.kernel, part.kernel.sections[0], schedule)) return reader.Finish(false);
  }
  XF_RETURN_IF_ERROR(reader.Finish(true));
  return ShareRoutines(std::move(whole), schedules);
}

}  // namespace crossfuse::cpu
