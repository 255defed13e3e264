// A loop nest knows only rows that one core handles. Each harder case is rewritten here into
// several such sections, which pass their results on through the workspace.
#include "tile/schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/section_rewriter.h"
#include "crossfuse/internal/sweeps.h"
#include "tile/legalize.h"
#include "tile/library.h"
#include "tile/matrix_loops.h"
#include "tile/products.h"
#include "tile/tiling.h"

namespace crossfuse::tile {
namespace {

using Scope = Store::Scope;
using Replacement = std::optional<int32_t>;
// From an operand and the order of its axes to its packed copy, which several dots may share.
using Packings = std::map<std::pair<int32_t, std::vector<int>>, int>;

constexpr int kWorkspaceAlignment = 64;

// The choices other than a tiling, in the order in which they are made.
struct PositionChoice {
  static constexpr absl::string_view kName = "positions";
  bool wide = false;  // They do not fit in 32 bits.
  void VisitFields(FieldVisitor visit) { visit("wide", &wide); }
};
struct ColumnChoice {
  static constexpr absl::string_view kName = "columns";
  bool fused = false;
  void VisitFields(FieldVisitor visit) { visit("fused", &fused); }
};
struct RowChoice {
  static constexpr absl::string_view kName = "rows";
  bool none = false, empty = false;  // There are no rows, or they have no columns.
  int parts = 1;
  void VisitFields(FieldVisitor visit) {
    visit("none", &none);
    visit("empty", &empty);
    visit("parts", &parts, {.min = 1});
  }
};

// Gives `to` the old axes `rows` as its parallel axes, then `new_axis` if there is one, and then
// the old axes `columns`. The other old axes are taken at 0. The new axis is parallel if columns
// follow it, and inner if none do.
SectionRewriter Rearrange(const Section& from, Section& to, uint64_t rows, uint64_t columns,
                          const std::optional<Expr>& new_axis = std::nullopt) {
  std::vector<Expr> positions(from.rank(), 0);
  const auto take = [&](uint64_t axes) {
    for (int i = 0; i < from.rank(); ++i) {
      if (!(axes & AxisBit(i))) continue;
      to.extents.push_back(from.extents[i]);
      positions[i] = to.axis(to.rank() - 1);
    }
  };
  take(rows);
  to.parallel = to.rank() + (new_axis && columns != 0);
  if (new_axis) to.extents.push_back(*new_axis);
  take(columns);
  return SectionRewriter(from, to, std::move(positions));
}

void CopyStores(SectionRewriter& rewriter, Scope from, Scope to) {
  for (const Store& store : rewriter.from().stores) {
    if (store.scope == from) rewriter.Copy(store).scope = to;
  }
}

Expr RowNumber(const Section& section) { return LinearPosition(section, section.parallel_axes()); }

// The stage whose result an instruction is, or null.
const Stage* StageOf(const Section& section, int32_t id) {
  const Instr& instr = section.body[id];
  return instr.kind == Instr::Kind::kResult ? &section.stages[instr.ref] : nullptr;
}

class Scheduler {
 public:
  // With symbols it makes the choices, and otherwise reads them from the key.
  Scheduler(const Kernel& kernel, Context context, std::optional<absl::Span<const int64_t>> symbols,
            absl::string_view key)
      : schedule{std::move(context)}, kernel_(kernel), symbols_(symbols), reader_(key) {
    for (const Section& section : kernel.sections) {
      if (HasDot(section) || section.local > 0) {
        SplitProducts(section);
      } else {
        AddSection(section);
      }
      schedule.sections.push_back(std::exchange(nests_, {}));
    }
    schedule.key = writer_.key();
  }

  absl::Status CheckKey() const { return reader_.Finish(valid_); }

  Schedule schedule;

 private:
  // The next choice: what `choose` gives, or the key's next entry.
  template <typename Choose>
  std::invoke_result_t<Choose> Take(Choose choose) {
    std::invoke_result_t<Choose> choice;
    if (symbols_) {
      choice = choose();
    } else {
      valid_ &= reader_.Read(choice);
    }
    writer_.Write(choice);
    return choice;
  }

  // Takes a section that has no dots and no local axes.
  void AddSection(const Section& section) {
    if (section.stores.empty()) return;
    const bool positions = std::ranges::any_of(section.body, [](const Instr& instr) {
      return instr.kind == Instr::Kind::kIndex || instr.kind == Instr::Kind::kTest;
    });
    const auto choose = [&] {
      std::vector<int64_t> sizes(symbols_->begin(), symbols_->end());
      for (size_t i = 0; context_.general && i < sizes.size(); ++i) {
        sizes[i] =
            std::max(kernel_.symbols[i].max(), -std::max(kernel_.symbols[i].min(), -INT64_MAX));
      }
      return PositionChoice{MagnitudeBound(section, sizes) >= INT32_MAX};
    };
    const Section legal = Legalize(section, positions && Take(choose).wide, kernel_.numerics.fast);
    if (!FuseColumns(legal)) TransposeColumns(legal);
  }

  // Gives each dot to the matrix cores. What is left loads the sums, and a store along axes of its
  // own becomes a map. Those go first, since the rest may work in place.
  void SplitProducts(const Section& section) {
    std::map<int, std::optional<StridedMatrix>> sums;  // By stage. Nothing stands for zeros.
    Packings packings;
    for (int i = 0; i < std::ssize(section.stages); ++i) {
      if (!section.stages[i].is_dot()) continue;
      const MatrixProduct product(section, i, context_);
      MatrixNest nest = product.Nest();
      nest.tiling = Take([&] { return ChooseMatrixTiling(nest, context_, *symbols_); });
      sums[i] = std::nullopt;
      if (nest.tiling.empty) {
        valid_ &= (nest.CountSums() * CountPositions(section, section.stages[i].axes)).min() < 1;
        continue;
      }
      valid_ = valid_ && IsValidMatrixTiling(nest, context_);
      if (!valid_) return;
      for (const int side : {0, 1}) Pack(section, product, side, packings, nest);
      if (const Store* store = product.direct_store(); store && nest.tiling.parts == 1) {
        product.Place(nest, 2, store->buffer, context_.buffers[store->buffer].dtype, store->index);
        return schedule.products.push_back(std::move(nest));
      }
      const DType dtype = ResultType(section, section.stages[i], 0);
      product.Place(nest, 2, NewBuffer(dtype, nest.CountSums() * CountParts(nest)), dtype,
                    PositionAlong(section, product.SumAxes()));
      sums[i] = nest.matrices[2];
      if (nest.tiling.parts > 1) sums[i]->buffer = AddParts(nest);
      schedule.products.push_back(std::move(nest));
    }
    const auto load_sums = [&](SectionRewriter& rewriter) {
      rewriter.replace = [&](int32_t id) -> Replacement {
        const Instr& instr = section.body[id];
        if (instr.kind != Instr::Kind::kResult || !sums.contains(instr.ref)) return std::nullopt;
        const std::optional<StridedMatrix>& matrix = sums[instr.ref];
        return matrix ? rewriter.Load(matrix->buffer, instr.dtype, rewriter.Map(matrix->index))
                      : rewriter.Constant(Literal::FromInt(instr.dtype, 0));
      };
    };
    Section rest;
    SectionRewriter others =
        Rearrange(section, rest, section.parallel_axes(), section.inner_axes());
    load_sums(others);
    for (const Store& store : section.stores) {
      if (store.scope != Scope::kAxes) {
        others.Copy(store);
        continue;
      }
      Section map;
      SectionRewriter own = MapOver(section, map, ListAxes(store.axes));
      load_sums(own);
      own.Copy(store).scope = Scope::kElement;
      map.stores[0].axes = 0;
      AddSection(map);
    }
    AddSection(rest);
  }

  void Pack(const Section& section, const MatrixProduct& product, int side, Packings& packings,
            MatrixNest& nest) {
    const MatrixProduct::Operand& operand = product.operand(side);
    if (!operand.packed) return;
    const DType dtype = section.body[operand.value].dtype;
    const auto [packing, is_new] = packings.try_emplace({operand.value, *operand.packed});
    if (is_new) {
      Section map;
      SectionRewriter rewriter = MapOver(section, map, *operand.packed);
      packing->second = NewBuffer(dtype, map.rows());
      map.stores.push_back(
          {Scope::kElement, packing->second, RowNumber(map), rewriter.Copy(operand.value)});
      MergeAxes(map, [](int) { return true; });
      std::vector<LoopNest> later = std::exchange(nests_, {});
      AddSection(map);
      schedule.packings.push_back(std::exchange(nests_, std::move(later)));
    }
    product.Place(nest, side, packing->second, dtype, PositionAlong(section, *operand.packed));
  }

  // Adds up the partial sums of a split dot, and gives the buffer of the totals.
  int AddParts(const MatrixNest& nest) {
    const StridedMatrix& partial = nest.matrices[2];
    Section section{.extents = {nest.CountSums(), CountParts(nest)}, .parallel = 1};
    SectionBuilder b(section);
    const int32_t term =
        b.Load(partial.buffer, partial.dtype, section.axis(1) * section.rows() + section.axis(0));
    const int buffer = NewBuffer(partial.dtype, section.rows());
    section.stores.push_back(
        {Scope::kRow, buffer, section.axis(0), b.Reduce(Combiner::kSum, {term})});
    AddRows(section);
    return buffer;
  }

  int NewBuffer(DType dtype, const Expr& elements) {
    const Expr blocks =
        FloorDiv(elements * ByteSize(dtype) + (kWorkspaceAlignment - 1), kWorkspaceAlignment);
    std::vector<Expr>& offsets = schedule.workspace_offsets;
    offsets.push_back(offsets.back() + blocks * kWorkspaceAlignment);
    context_.buffers.push_back({dtype, Access::kReadWrite});
    return static_cast<int>(context_.buffers.size()) - 1;
  }

  // Stores an old instruction's value for each row in a new buffer.
  int Save(SectionRewriter& rewriter, int32_t id) {
    Section& section = rewriter.section();
    const int32_t value = rewriter.Copy(id);
    const int buffer = NewBuffer(rewriter.TypeOf(value), section.rows());
    section.stores.push_back({Scope::kRow, buffer, RowNumber(section), value});
    return buffer;
  }

  // Where rows stay in the scratchpad, column stages need no second read of memory:
  //
  //   y[r, c] = f(x)          becomes     1. y[r, c] = f(x), partial[core, c] = sum over own r of x
  //   s[c] = sum over r of x              2. s[c] = sum over cores of partial[core, c]
  bool FuseColumns(const Section& section) {
    if (section.parallel == 0 || !HasStage(section, Stage::Kind::kColumn)) return false;
    Section main, finish;
    SectionRewriter rows(section, main);
    CopyStores(rows, Scope::kElement, Scope::kElement);
    CopyStores(rows, Scope::kRow, Scope::kRow);
    const Expr column = LinearPosition(section, section.inner_axes());
    std::map<int32_t, int> partials;  // From a result to its buffer.
    for (int32_t id = 0; id < std::ssize(section.body); ++id) {
      const Stage* stage = StageOf(section, id);
      if (stage == nullptr || stage->kind != Stage::Kind::kColumn) continue;
      partials[id] = NewBuffer(section.body[id].dtype, section.columns() * context_.machine.cores);
      main.stores.push_back({Scope::kColumn, partials[id], column, rows.Copy(id)});
    }
    if (!Take([&] { return ColumnChoice{CanFuseColumns(main, context_, *symbols_)}; }).fused) {
      schedule.workspace_offsets.resize(schedule.workspace_offsets.size() - partials.size());
      context_.buffers.resize(context_.buffers.size() - partials.size());
      return false;
    }
    AddNest({main});
    if (!valid_) return true;
    const Tiling& tiling = nests_.back().tiling;
    valid_ = (section.inner_axes() & ~tiling.covered) == 0;

    const Expr busy_cores =
        Min(CountTiles(section, tiling, section.parallel_axes()), context_.machine.cores);
    SectionRewriter cores = Rearrange(section, finish, section.inner_axes(), 0, busy_cores);
    cores.replace = [&](int32_t id) -> Replacement {
      if (!partials.contains(id)) return std::nullopt;
      const Expr index = cores.Map(column) + finish.axis(finish.parallel) * section.columns();
      return cores.Reduce(StageOf(section, id)->combiner,
                          {cores.Load(partials[id], section.body[id].dtype, index)});
    };
    CopyStores(cores, Scope::kColumn, Scope::kRow);
    AddRows(finish);
    return true;
  }

  // Otherwise column stages become the row stages of the transposed section:
  //
  //   m[r] = max over c of x      becomes     1. m[r] = max over c of x, saved in the workspace
  //   s[c] = sum over r of x - m              2. with c parallel: s[c] = sum over r of x - m[r]
  //
  // In-place stores wait in two more sections, until both directions have read what they replace.
  void TransposeColumns(const Section& section) {
    const uint64_t parallel = section.parallel_axes(), inner = section.inner_axes();
    Section steps[4];
    SectionRewriter rows(section, steps[0]);
    SectionRewriter columns = Rearrange(section, steps[1], inner, parallel);
    SectionRewriter late_rows(section, steps[2]);
    SectionRewriter late_columns = Rearrange(section, steps[3], inner, parallel);
    const auto updates = [&](const Store& store) {
      return context_.buffers[store.buffer].access == Access::kReadWrite;
    };
    const bool in_place = std::ranges::any_of(section.stores, updates);
    for (const Store& store : section.stores) {
      if (store.scope != Scope::kColumn) (in_place ? late_rows : rows).Copy(store);
    }
    columns.replace = [&](int32_t id) -> Replacement {
      const Stage* stage = StageOf(section, id);
      if (stage == nullptr) return std::nullopt;
      switch (stage->kind) {
        case Stage::Kind::kColumn:
          return columns.Reduce(stage->combiner, {columns.Copy(stage->operands[0])});
        case Stage::Kind::kRow:
          return columns.Load(Save(rows, id), section.body[id].dtype,
                              columns.Map(RowNumber(section)));
        case Stage::Kind::kScan:  // It feeds no column store.
        case Stage::Kind::kDot:
        case Stage::Kind::kSoftmaxDot:
        case Stage::Kind::kSort: break;
      }
      return std::nullopt;
    };
    late_columns.replace = [&](int32_t id) -> Replacement {
      if (StageOf(section, id) == nullptr) return std::nullopt;
      return late_columns.Load(Save(columns, id), section.body[id].dtype, RowNumber(steps[3]));
    };
    for (const Store& store : section.stores) {
      if (store.scope != Scope::kColumn) continue;
      (updates(store) ? late_columns : columns).Copy(store).scope = Scope::kRow;
    }
    for (const Section& step : steps) AddRows(step);
  }

  // Takes a section that has no column stages or column stores.
  void AddRows(const Section& section) {
    if (section.stores.empty()) return;
    const bool only_rows = section.stages.empty() &&
                           std::ranges::count(section.stores, Scope::kElement, &Store::scope) == 0;
    const RowChoice choice = Take([&]() -> RowChoice {
      if (Evaluate(section.rows(), *symbols_) == 0) return {.none = true};
      if (only_rows) return {};
      if (Evaluate(section.columns(), *symbols_) == 0) return {.empty = true};
      return {.parts = ChooseParts(section, context_, *symbols_)};
    });
    valid_ &= choice.none ? section.rows().min() < 1 : section.rows() != 0;
    if (!valid_ || choice.none) return;
    if (only_rows || choice.empty) {
      valid_ = only_rows || section.columns().min() < 1;
      return AddRowStores(section);
    }
    valid_ = section.columns() != 0 &&
             choice.parts <= (CanSplitRows(section, context_) ? context_.machine.cores : 1);
    if (!valid_ || choice.parts == 1) return AddNest({section});
    SplitRows(section, choice.parts);
  }

  // With no columns to visit, row stores are a map over the rows, and stages give their identity.
  void AddRowStores(const Section& section) {
    Section map;
    SectionRewriter rows = Rearrange(section, map, section.parallel_axes(), 0);
    rows.replace = [&](int32_t id) -> Replacement {
      const Stage* stage = StageOf(section, id);
      if (stage == nullptr) return std::nullopt;
      return rows.Constant(Identity(stage->combiner, section.body[id].dtype));
    };
    CopyStores(rows, Scope::kRow, Scope::kElement);
    AddNest({std::move(map)});
  }

  // Where rows are too few for the cores, each sweep becomes two loop nests:
  //
  //   m[r] = max over c of x      becomes     1. partial[p, r] = max over part p's c of x
  //   y[r, c] = x - m[r]                      2. m[r] = max over p of partial[p, r]
  //                                           3. for each p, over its c: y[r, c] = x - m[r]
  void SplitRows(const Section& section, int parts) {
    const std::vector<Dependence> dependence = AnalyzeDependence(section);
    const int sweeps = std::ssize(AssignSweeps(section, context_.buffers, dependence));
    const uint64_t parallel = section.parallel_axes();
    const Expr row = RowNumber(section);
    const Expr partial = row + Expr::Axis(section.parallel, parts) * section.rows();
    std::map<int32_t, int> finished;  // From a result to its buffer.
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      LoopNest main{.split = true}, finish;
      SectionRewriter part =
          Rearrange(section, main.section, parallel, section.inner_axes(), parts);
      SectionRewriter combine = Rearrange(section, finish.section, parallel, 0, parts);
      const auto load_finished = [&](SectionRewriter& rewriter, int32_t id) -> Replacement {
        if (StageOf(section, id) == nullptr || dependence[id].sweep > sweep) return std::nullopt;
        return rewriter.Load(finished[id], section.body[id].dtype, row);
      };
      part.replace = [&](int32_t id) { return load_finished(part, id); };
      combine.replace = [&](int32_t id) -> Replacement {
        const Stage* stage = StageOf(section, id);
        if (stage == nullptr || dependence[id].sweep <= sweep) return load_finished(combine, id);
        const DType dtype = section.body[id].dtype;
        const int buffer = NewBuffer(dtype, section.rows() * parts);
        main.section.stores.push_back({Scope::kRow, buffer, partial, part.Copy(id)});
        return combine.Reduce(stage->combiner, {combine.Load(buffer, dtype, partial)});
      };
      if (sweep == sweeps - 1) {
        CopyStores(part, Scope::kElement, Scope::kElement);
        CopyStores(combine, Scope::kRow, Scope::kRow);
      }
      for (int32_t id = 0; sweep < sweeps - 1 && id < std::ssize(section.body); ++id) {
        if (StageOf(section, id) != nullptr && dependence[id].sweep == sweep + 1) {
          finished[id] = Save(combine, id);
        }
      }
      AddNest(std::move(main));
      AddNest(std::move(finish));
    }
  }

  void AddNest(LoopNest nest) {
    if (nest.section.stores.empty()) return;
    nest.tiling = Take([&] { return ChooseTiling(nest, context_, *symbols_); });
    valid_ = valid_ && IsValidTiling(nest, context_);
    nests_.push_back(std::move(nest));
  }

  Context& context_ = schedule.context;
  const Kernel& kernel_;
  std::vector<LoopNest> nests_;  // Of the present section.
  std::optional<absl::Span<const int64_t>> symbols_;
  KeyReader reader_;
  KeyWriter writer_;
  bool valid_ = true;
};

absl::StatusOr<Context> MakeContext(const Kernel& kernel, bool general,
                                    const DeviceProperties& device, const Dialect& dialect) {
  XF_RETURN_IF_ERROR(dialect.status());
  XF_RETURN_IF_ERROR(CheckMatrixUnits(device, dialect.library()));
  Context context{MachineModel(device), dialect, kernel.buffers, kernel.numerics.deterministic,
                  general};
  for (const Section& section : kernel.sections)
    XF_RETURN_IF_ERROR(CheckProducts(section, context));
  return context;
}

}  // namespace

absl::StatusOr<Schedule> ChooseSchedule(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                        bool general, const DeviceProperties& device,
                                        const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(Context context, MakeContext(kernel, general, device, dialect));
  return Scheduler(kernel, std::move(context), symbols, "").schedule;
}

absl::StatusOr<Schedule> ReadSchedule(const Kernel& kernel, absl::string_view key,
                                      const DeviceProperties& device, const Dialect& dialect) {
  XF_ASSIGN_OR_RETURN(Context context, MakeContext(kernel, /*general=*/false, device, dialect));
  Scheduler scheduler(kernel, std::move(context), std::nullopt, key);
  XF_RETURN_IF_ERROR(scheduler.CheckKey());
  return std::move(scheduler.schedule);
}

}  // namespace crossfuse::tile
