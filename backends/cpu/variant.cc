#include "variant.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "normalize.h"

namespace crossfuse::cpu {
namespace {

using FixedSymbols = std::map<int, int64_t>;

// Loops over a short line cost more than the line does, unless its length is a constant. Few
// lengths qualify, and only in large sections, so that a few variants still serve all sizes.
FixedSymbols ChooseFixed(const Kernel& kernel, absl::Span<const int64_t> symbols) {
  constexpr int64_t kLargeSection = 1 << 18, kAnyLength = 16, kPowersOfTwo = 128;
  FixedSymbols fixed;
  for (const Section& section : kernel.sections) {
    if (section.rank() < 2 || Evaluate(Product(section.extents), symbols) < kLargeSection) continue;
    const int64_t length = Evaluate(section.extents.back(), symbols);
    if (length > (std::has_single_bit<uint64_t>(length) ? kPowersOfTwo : kAnyLength)) continue;
    Walk(section.extents.back(), [&](const Expr& e) {
      if (e.kind() == Expr::Kind::kVar) fixed[e.var().index] = symbols[e.var().index];
    });
  }
  return fixed;
}

Expr Fix(const Expr& e, const FixedSymbols& fixed) {
  return Substitute(e, [&](const Expr& variable) {
    const auto [kind, index] = variable.var();
    if (kind == VarKind::kSymbol) return fixed.contains(index) ? Expr(fixed.at(index)) : variable;
    return (kind == VarKind::kAxis ? Expr::Axis : Expr::Value)(index, Fix(variable.limit(), fixed));
  });
}

Kernel Fix(Kernel kernel, const FixedSymbols& fixed) {
  if (fixed.empty()) return kernel;
  const auto fix_access = [&](auto& access) {
    access.index = Fix(access.index, fixed);
    for (Expr& term : access.guard) term = Fix(term, fixed);
  };
  for (Section& section : kernel.sections) {
    for (Expr& extent : section.extents) extent = Fix(extent, fixed);
    std::ranges::for_each(section.body, fix_access);
    std::ranges::for_each(section.stores, fix_access);
  }
  return kernel;
}

constexpr absl::string_view kKindNames[] = {"map", "along", "across"};
constexpr std::pair<absl::string_view, bool Schedule::*> kFlags[] = {{"paired", &Schedule::paired},
                                                                     {"split", &Schedule::split},
                                                                     {"keep", &Schedule::keep},
                                                                     {"stream", &Schedule::stream},
                                                                     {"peel", &Schedule::peel}};

std::string Encode(const Schedule& schedule) {
  std::string text = absl::StrCat(kKindNames[static_cast<int>(schedule.kind)],
                                  " order=", absl::StrJoin(schedule.order, ","),
                                  " lanes=", schedule.lanes, ",", schedule.tail_lanes);
  for (const auto& [name, flag] : kFlags) {
    if (schedule.*flag) absl::StrAppend(&text, " ", name);
  }
  if (!schedule.source_order.empty()) {
    absl::StrAppend(&text, " source=", absl::StrJoin(schedule.source_order, ","));
  }
  return text;
}

std::optional<Schedule> Decode(const Kernel& kernel, const Section& section,
                               absl::string_view text) {
  Schedule schedule;
  std::vector<int> lanes;
  for (absl::string_view word : absl::StrSplit(text, ' ')) {
    const std::pair<absl::string_view, absl::string_view> field = absl::StrSplit(word, '=');
    std::vector<int> numbers;
    for (absl::string_view digits : absl::StrSplit(field.second, ',', absl::SkipEmpty())) {
      if (!absl::SimpleAtoi(digits, &numbers.emplace_back())) return std::nullopt;
    }
    if (field.first == "order") schedule.order = numbers;
    if (field.first == "source") schedule.source_order = numbers;
    if (field.first == "lanes") lanes = numbers;
    for (const auto& [name, flag] : kFlags) schedule.*flag |= word == name;
  }
  std::vector<int> axes(section.rank());
  std::iota(axes.begin(), axes.end(), 0);
  const auto is_order = [&](const std::vector<int>& order) {
    return std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end());
  };
  if (!is_order(schedule.order) || lanes.size() != 2 || lanes[1] < 2 || lanes[0] < lanes[1] ||
      lanes[0] > kMostLanes || !std::has_single_bit<unsigned>(lanes[1]) ||
      lanes[0] % lanes[1] != 0 ||
      !(schedule.source_order.empty() || is_order(schedule.source_order))) {
    return std::nullopt;
  }
  schedule.lanes = lanes[0];
  schedule.tail_lanes = lanes[1];
  if (section.parallel < section.rank()) {
    schedule.kind =
        schedule.axis() < section.parallel ? Schedule::Kind::kAcross : Schedule::Kind::kAlong;
  }
  if (Encode(schedule) != text ||
      (schedule.peel && !LeadingStore(kernel, section, schedule.axis())))
    return std::nullopt;
  return schedule;
}

}  // namespace

std::string ChooseVariant(const Target& target, const Kernel& kernel,
                          absl::Span<const int64_t> symbols) {
  const FixedSymbols fixed = ChooseFixed(kernel, symbols);
  const Kernel normal = Normalize(Fix(kernel, fixed));
  std::string text;
  for (const auto& [index, value] : fixed) absl::StrAppend(&text, "s", index, "=", value, ": ");
  return text + absl::StrJoin(normal.sections, "; ", [&](std::string* out, const Section& section) {
           *out += Encode(ChooseSchedule(target, normal, section, symbols));
         });
}

absl::StatusOr<Routines> ApplyVariant(const Kernel& kernel, absl::string_view variant) {
  const auto refusal = [&] { return Invalid("'", variant, "' is not a variant of this kernel"); };
  const std::vector<absl::string_view> fields = absl::StrSplit(variant, ": ");
  FixedSymbols fixed;
  for (size_t i = 0; i + 1 < fields.size(); ++i) {
    std::pair<absl::string_view, absl::string_view> sides = absl::StrSplit(fields[i], '=');
    int index = 0;
    if (!absl::ConsumePrefix(&sides.first, "s") || !absl::SimpleAtoi(sides.first, &index) ||
        index < 0 || index >= std::ssize(kernel.symbols) ||
        !absl::SimpleAtoi(sides.second, &fixed[index]) ||
        fixed[index] < kernel.symbols[index].min() || fixed[index] > kernel.symbols[index].max()) {
      return refusal();
    }
  }
  Kernel numbered = Fix(kernel, fixed);
  for (Section& section : numbered.sections) NumberChecks(section, 0);
  const Kernel normal = Normalize(std::move(numbered));
  const std::vector<absl::string_view> parts =
      absl::StrSplit(fields.back(), "; ", absl::SkipEmpty());
  if (parts.size() != normal.sections.size()) return refusal();
  std::vector<Schedule> schedules;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::optional<Schedule> schedule = Decode(normal, normal.sections[i], parts[i]);
    if (!schedule) return refusal();
    schedules.push_back(*schedule);
  }
  return FindRoutines(normal, schedules);
}

}  // namespace crossfuse::cpu
