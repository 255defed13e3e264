#include "tile/plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "tile/rewriter.h"
#include "tile/tiling.h"

namespace crossfuse::tile {
namespace {

using Scope = Store::Scope;

// The index into a dense array over a range of axes.
Expr Dense(const Section& section, int begin, int end) {
  Expr index = 0;
  for (int axis = begin; axis < end; ++axis)
    index = index * section.extents[axis] + section.axis(axis);
  return index;
}

std::vector<Expr> ParallelExtents(const Section& section) {
  return {section.extents.begin(), section.extents.begin() + section.parallel};
}

// Keeps the parallel axes, and moves the inner ones by `shift` or with no shift drops them.
std::vector<int> AxisMap(const Section& section, std::optional<int> shift) {
  std::vector<int> axes(section.rank());
  for (int axis = 0; axis < section.rank(); ++axis) {
    axes[axis] = axis < section.parallel ? axis : shift ? axis + *shift : -1;
  }
  return axes;
}

void CopyStores(Rewriter& rewriter, Scope from, Scope to) {
  for (const Store& store : rewriter.from.stores) {
    if (store.scope == from) rewriter.Copy(store, to);
  }
}

class Planner {
 public:
  Planner(const Kernel& kernel, const DeviceProperties& device, const Dialect& dialect,
          std::optional<absl::Span<const int64_t>> symbols, absl::string_view key)
      : plan{.context = {device, dialect, kernel.buffers, kernel.numerics.deterministic}},
        symbols_(symbols),
        unread_(key) {
    for (const Section& section : kernel.sections) {
      plan.sections.emplace_back();
      const bool positions = std::ranges::any_of(section.body, [](const Instr& instr) {
        return instr.kind == Instr::Kind::kIndex || instr.kind == Instr::Kind::kTest;
      });
      const bool wide = positions && Take("wide", 0, 1, [&] {
                          return MagnitudeBound(section, *symbols_) >= INT32_MAX;
                        });
      AddSection(Lower(section, wide, kernel.numerics.fast));
    }
    valid &= unread_.empty();
  }

  Plan plan;
  bool valid = true;

 private:
  // The next choice of the key.
  int64_t Take(absl::string_view name, int64_t min, int64_t max,
               absl::FunctionRef<int64_t()> choose) {
    int64_t value = min;
    if (symbols_) {
      value = choose();
    } else {
      absl::string_view word = unread_.substr(0, unread_.find(' '));
      unread_.remove_prefix(std::min(word.size() + 1, unread_.size()));
      valid &= absl::ConsumePrefix(&word, name) && absl::ConsumePrefix(&word, "=") &&
               absl::SimpleAtoi(word, &value) && value >= min && value <= max;
      if (!valid) value = min;
    }
    absl::StrAppend(&plan.key, plan.key.empty() ? "" : " ", name, "=", value);
    return value;
  }

  bool IsZero(absl::string_view name, const Expr& size) {
    if (size.is_constant() || size.min() > 0) return size == 0;
    return Take(name, 0, 1, [&] { return Evaluate(size, *symbols_) == 0; });
  }

  int NewBuffer(DType dtype, const Expr& elements) {
    plan.workspace_offsets.push_back(plan.workspace_bytes);
    plan.workspace_bytes =
        plan.workspace_bytes + FloorDiv(elements * ByteSize(dtype) + 63, 64) * 64;
    plan.context.buffers.push_back({dtype, Access::kReadWrite});
    return static_cast<int>(plan.context.buffers.size()) - 1;
  }

  // Stores a value of each row to the workspace.
  int Keep(Rewriter& rewriter, int32_t value) {
    const int buffer = NewBuffer(rewriter.TypeOf(value), rewriter.to.rows());
    rewriter.to.stores.push_back(
        {Scope::kRow, buffer, Dense(rewriter.to, 0, rewriter.to.parallel), value});
    return buffer;
  }

  // Where the rows stay in the scratchpad, each core combines the columns of its own rows as it
  // goes, and a second phase combines the cores' results.
  bool FuseColumns(const Section& section) {
    Rewriter rows(section);
    CopyStores(rows, Scope::kElement, Scope::kElement);
    CopyStores(rows, Scope::kRow, Scope::kRow);
    const int inner = section.rank() - section.parallel;
    std::vector<Expr> extents(section.extents.begin() + section.parallel, section.extents.end());
    const Expr column = Dense(section, section.parallel, section.rank());
    const int first_buffer = static_cast<int>(plan.context.buffers.size());
    std::map<int32_t, int> partials;
    for (int32_t id = 0; id < std::ssize(section.body); ++id) {
      const Instr& instr = section.body[id];
      if (instr.kind != Instr::Kind::kResult) continue;
      if (section.stages[instr.ref].kind != Stage::Kind::kColumn) continue;
      partials[id] = NewBuffer(instr.dtype, section.columns() * plan.context.device.cores);
      const int32_t value = rows.Copy(id);
      rows.to.stores.push_back({Scope::kColumn, partials[id], column, value});
    }
    if (partials.empty()) return false;
    if (!Take("fused", 0, 1, [&] { return CanFuseColumns(rows.to, plan.context, *symbols_); })) {
      plan.workspace_bytes = *(plan.workspace_offsets.end() - std::ssize(partials));
      plan.workspace_offsets.resize(plan.workspace_offsets.size() - partials.size());
      plan.context.buffers.resize(first_buffer);
      return false;
    }
    AddPhase({rows.to});
    const Tiling& tiling = plan.sections.back().back().tiling;
    valid &= (section.inner_axes() & ~tiling.covered) == 0;

    extents.push_back(
        Min(CountTiles(section, tiling, section.parallel_axes()), plan.context.device.cores));
    std::vector<int> axes(section.rank());
    for (int axis = 0; axis < section.rank(); ++axis)
      axes[axis] = std::max(axis - section.parallel, -1);
    Rewriter cores(section, extents, inner, axes);
    cores.replace = [&](int32_t id) -> std::optional<int32_t> {
      if (!partials.contains(id)) return std::nullopt;
      const Instr& instr = section.body[id];
      const Expr index = cores.Map(column) + cores.to.axis(inner) * section.columns();
      return cores.Reduce(section.stages[instr.ref].combiner,
                          cores.Load(partials[id], instr.dtype, index));
    };
    CopyStores(cores, Scope::kColumn, Scope::kRow);
    AddRows(cores.to);
    return true;
  }

  // Otherwise column stages are the row stages of the transposed section, which reads the row
  // stages' results from the workspace.
  void AddSection(const Section& section) {
    if (section.parallel > 0 && FuseColumns(section)) return;
    const int inner = section.rank() - section.parallel;
    std::vector<Expr> extents = section.extents;
    std::rotate(extents.begin(), extents.begin() + section.parallel, extents.end());
    std::vector<int> axes(section.rank());
    for (int axis = 0; axis < section.rank(); ++axis) axes[axis] = (axis + inner) % section.rank();

    // Updates in place must wait until both directions have read what they replace.
    const auto updates = [&](const Store& store) {
      return plan.context.buffers[store.buffer].access == Access::kReadWrite;
    };
    const bool in_place = std::ranges::any_of(section.stores, updates);
    Rewriter before(section), after(section), columns(section, extents, inner, axes);
    Rewriter last(section, extents, inner, axes);
    for (const Store& store : section.stores) {
      if (store.scope != Scope::kColumn) (in_place ? after : before).Copy(store, store.scope);
    }
    columns.replace = [&](int32_t id) -> std::optional<int32_t> {
      const Instr& instr = section.body[id];
      if (instr.kind != Instr::Kind::kResult) return std::nullopt;
      const Stage& stage = section.stages[instr.ref];
      if (stage.kind == Stage::Kind::kColumn) {
        return columns.Reduce(stage.combiner, columns.Copy(stage.operands[0]));
      }
      return columns.Load(Keep(before, before.Copy(id)), instr.dtype,
                          columns.Map(Dense(section, 0, section.parallel)));
    };
    last.replace = [&](int32_t id) -> std::optional<int32_t> {
      if (section.body[id].kind != Instr::Kind::kResult) return std::nullopt;
      return last.Load(Keep(columns, columns.Copy(id)), section.body[id].dtype,
                       Dense(last.to, 0, inner));
    };
    for (const Store& store : section.stores) {
      if (store.scope == Scope::kColumn) (updates(store) ? last : columns).Copy(store, Scope::kRow);
    }
    for (const Rewriter* part : {&before, &columns, &after, &last}) AddRows(part->to);
  }

  void AddRows(const Section& section) {
    if (section.stores.empty() || IsZero("no_rows", section.rows())) return;
    const bool only_rows = section.stages.empty() &&
                           std::ranges::count(section.stores, Scope::kElement, &Store::scope) == 0;
    if (only_rows || IsZero("no_columns", section.columns())) {
      Rewriter rows(section, ParallelExtents(section), section.parallel,
                    AxisMap(section, std::nullopt));
      rows.replace = [&](int32_t id) -> std::optional<int32_t> {
        const Instr& instr = section.body[id];
        if (instr.kind != Instr::Kind::kResult) return std::nullopt;
        return rows.Constant(Identity(section.stages[instr.ref].combiner, instr.dtype));
      };
      CopyStores(rows, Scope::kRow, Scope::kElement);
      return AddPhase({std::move(rows.to)});
    }
    const int64_t parts =
        section.inner_axes() == 0 ? 1 : Take("parts", 1, plan.context.device.cores, [&] {
          return ChooseParts(section, plan.context, *symbols_);
        });
    if (parts == 1) return AddPhase({section});
    AddSplit(section, parts);
  }

  // Each pass becomes two phases: the parts of each row leave partial results, and those are
  // combined.
  void AddSplit(const Section& section, int64_t parts) {
    const std::vector<Dependence> dependence = AnalyzeDependence(section);
    int last_pass = 0;
    for (const Stage& stage : section.stages) {
      last_pass = std::max(last_pass, dependence[stage.operands[0]].pass);
    }
    for (const Store& store : section.stores) {
      if (store.scope != Scope::kElement) continue;
      ForEachInput(store,
                   [&](int32_t id) { last_pass = std::max(last_pass, dependence[id].pass); });
    }
    std::vector<Expr> sweep_extents = section.extents, combine_extents = ParallelExtents(section);
    sweep_extents.insert(sweep_extents.begin() + section.parallel, parts);
    combine_extents.emplace_back(parts);
    const Expr row = Dense(section, 0, section.parallel);
    const Expr partial = row + Expr::Axis(section.parallel, parts) * section.rows();

    std::map<int32_t, int> finished;  // From a result to its buffer.
    for (int pass = 0; pass <= last_pass; ++pass) {
      Rewriter sweep(section, sweep_extents, section.parallel + 1, AxisMap(section, 1));
      Rewriter combine(section, combine_extents, section.parallel, AxisMap(section, std::nullopt));
      const auto earlier = [&](Rewriter& rewriter, int32_t id) -> std::optional<int32_t> {
        if (section.body[id].kind != Instr::Kind::kResult || dependence[id].pass > pass) {
          return std::nullopt;
        }
        return rewriter.Load(finished[id], section.body[id].dtype, row);
      };
      sweep.replace = [&](int32_t id) { return earlier(sweep, id); };
      combine.replace = [&](int32_t id) -> std::optional<int32_t> {
        const Instr& instr = section.body[id];
        if (instr.kind != Instr::Kind::kResult || dependence[id].pass <= pass) {
          return earlier(combine, id);
        }
        const int buffer = NewBuffer(instr.dtype, section.rows() * parts);
        const int32_t value = sweep.Copy(id);
        sweep.to.stores.push_back({Scope::kRow, buffer, partial, value});
        return combine.Reduce(section.stages[instr.ref].combiner,
                              combine.Load(buffer, instr.dtype, partial));
      };
      if (pass == last_pass) {
        CopyStores(sweep, Scope::kElement, Scope::kElement);
        CopyStores(combine, Scope::kRow, Scope::kRow);
      }
      for (int32_t id = 0; pass < last_pass && id < std::ssize(section.body); ++id) {
        if (section.body[id].kind == Instr::Kind::kResult && dependence[id].pass == pass + 1) {
          finished[id] = Keep(combine, combine.Copy(id));
        }
      }
      AddPhase({std::move(sweep.to), /*split=*/true});
      AddPhase({std::move(combine.to)});
    }
  }

  void AddPhase(Phase phase) {
    if (phase.section.stores.empty()) return;
    Tiling& tiling = phase.tiling;
    if (symbols_) tiling = ChooseTiling(phase, plan.context, *symbols_);
    const auto field = [&]<typename T>(absl::string_view name, T& value, int64_t min, int64_t max) {
      value = static_cast<T>(Take(name, min, max, [&] { return static_cast<int64_t>(value); }));
    };
    const int last_axis = phase.section.rank() - 1, most = plan.context.device.max_tile;
    field("lane", tiling.lane_axis, -1, last_axis);
    field("line", tiling.line_axis, -1, last_axis);
    field("lanes", tiling.lanes, 1, most);
    field("lines", tiling.lines, 1, most / tiling.lanes);
    field("covered", tiling.covered, 0, INT64_MAX);
    field("long", tiling.long_rows, 0, 1);
    valid &= tiling.lanes % LaneMultiple(phase.section, plan.context) == 0 &&
             (tiling.covered & ~Bit(tiling.lane_axis) & ~Bit(tiling.line_axis)) == 0 &&
             (tiling.line_axis < 0 ? tiling.lines == 1
                                   : tiling.lane_axis >= 0 && tiling.lane_axis != tiling.line_axis);
    plan.sections.back().push_back(std::move(phase));
  }

  std::optional<absl::Span<const int64_t>> symbols_;
  absl::string_view unread_;
};

}  // namespace

Plan ChoosePlan(const Kernel& kernel, absl::Span<const int64_t> symbols,
                const DeviceProperties& device, const Dialect& dialect) {
  return Planner(kernel, device, dialect, symbols, "").plan;
}

absl::StatusOr<Plan> ReadPlan(const Kernel& kernel, absl::string_view key,
                              const DeviceProperties& device, const Dialect& dialect) {
  Planner planner(kernel, device, dialect, std::nullopt, key);
  if (!planner.valid) return Invalid("\"", key, "\" is not a tile schedule of this kernel");
  return std::move(planner.plan);
}

}  // namespace crossfuse::tile
