#include "runtime/launch_table.h"

#include <algorithm>

#include "crossfuse/device_api/artifact.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/grid.h"
#include "runtime/task.h"

namespace crossfuse::cpu {
namespace {

constexpr uint32_t kVersion = 4;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
std::vector<uint8_t> Bytes(const std::string& text) { return {text.begin(), text.end()}; }

// Checks every number that indexes or divides something.
class Checker {
 public:
  Checker(const LaunchTable& table, const Kernel& kernel) : table_(table), kernel_(kernel) {}

  bool Run() {
    valid_ = table_.calls.size() >= kernel_.sections.size();
    for (const auto& routine : table_.routines) Check(*routine);
    for (const auto& call : table_.calls) valid_ &= call->routine < table_.routines.size();
    std::vector<size_t> temporaries(table_.calls.size());
    tiles_.resize(table_.contractions.size());
    for (const auto& attention : table_.attentions) {
      if (valid_) Check(*attention, temporaries);
    }
    for (size_t i = 0; i < tiles_.size() && valid_; ++i) {
      Check(*table_.contractions[i], tiles_[i], temporaries);
    }
    for (const auto& sort : table_.sorts) Check(*sort, temporaries);
    for (size_t i = 0; i < table_.calls.size(); ++i) {
      for (uint32_t buffer : table_.calls[i]->buffers) {
        valid_ &= buffer < kernel_.buffers.size() + temporaries[i];
      }
    }
    for (const auto& piece : table_.pieces) Check(*piece);
    return valid_;
  }

 private:
  void CheckExpr(uint32_t expr, size_t tile_variables = 0) {
    valid_ &= expr < table_.expr_list.size();
    Walk(valid_ ? table_.expr_list[expr] : 0, [&](const Expr& e) {
      if (e.kind() != Expr::Kind::kVar) return;
      valid_ &= e.var().kind == VarKind::kSymbol &&
                e.var().index < kernel_.symbols.size() + tile_variables;
    });
  }

  void Check(const table::RoutineT& routine) {
    const size_t rank = routine.axes.size(), variables = kFirstTileSize + rank;
    valid_ &= rank <= kMostAxes && routine.order.size() == rank && routine.parallel <= rank;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      valid_ &= routine.axes[axis].unit() > 0 && std::ranges::count(routine.order, axis) == 1;
      CheckExpr(routine.axes[axis].extent());
    }
    for (const auto& phase : routine.phases) {
      CheckExpr(phase->cost, variables);
      for (const table::TileStep& step : phase->steps) {
        valid_ &= step.axis() < rank;
        CheckExpr(step.limit(), variables);
      }
    }
    for (const auto& array : routine.arrays) {
      for (uint32_t factor : array->factors) CheckExpr(factor, variables);
    }
  }

  void Check(const table::PieceT& piece) {
    valid_ &= piece.call < table_.calls.size() && piece.roles.size() == kRoles && piece.k_unit > 0;
    if (!valid_) return;
    const table::RoutineT& routine = *table_.routines[table_.calls[piece.call]->routine];
    valid_ &= routine.phases.size() == 1;
    for (const auto& role : piece.roles) {
      valid_ &= role->tile != kWholeRange || role->axes.size() <= 1;
      for (uint32_t axis : role->axes) valid_ &= axis < routine.axes.size();
    }
  }

  // Notes how many temporaries the piece's call has.
  void CheckUse(int64_t piece, size_t count, std::vector<size_t>& temporaries) {
    if (piece < 0) return;
    valid_ &= piece < table_.pieces.size() && table_.pieces[piece]->call < temporaries.size();
    if (valid_) temporaries[table_.pieces[piece]->call] = count;
  }

  void Check(const table::SortT& t, std::vector<size_t>& temporaries) {
    valid_ &= t.section < kernel_.sections.size();
    for (uint32_t expr : {t.rows, t.columns, t.first, t.count}) CheckExpr(expr);
    for (uint32_t piece : {t.keys, t.epilogue}) CheckUse(piece, 2, temporaries);
  }

  void Check(const table::AttentionT& t, std::vector<size_t>& temporaries) {
    const auto uses = [&](int64_t piece) {
      CheckUse(piece, kFirstTile + t.tiles.size(), temporaries);
    };
    valid_ &= t.section < kernel_.sections.size() && t.block > 0 &&
              ((t.bounds < 0 && t.scan < 0) || (t.begins >= 0 && t.begins + 1 < t.tiles.size()));
    for (uint32_t expr : {t.batch, t.queries, t.keys, t.segment, t.parts, t.sharing})
      CheckExpr(expr);
    for (const table::Tile& tile : t.tiles) {
      valid_ &= tile.home() <= table::Home_MAX;
      for (uint32_t expr : {tile.bytes(), tile.query_stride(), tile.key_stride()}) CheckExpr(expr);
    }
    for (const auto* pieces : {&t.sweeps, &t.merge, &t.epilogue, &t.checks}) {
      std::ranges::for_each(*pieces, uses);
    }
    for (int piece : {t.bounds, t.scan}) uses(piece);
    for (const auto* links : {&t.scores, &t.sums}) {
      for (const table::Link& link : *links) {
        valid_ &= link.tile() < t.tiles.size() && link.contraction() < tiles_.size() &&
                  table_.contractions[link.contraction()]->dots.size() == 1;
        if (valid_) tiles_[link.contraction()] = t.tiles.size();
      }
    }
  }

  void Check(const table::ContractionT& t, size_t tiles, std::vector<size_t>& temporaries) {
    const size_t count = kFirstSums + t.dots.size() + tiles;
    const auto uses = [&](int piece) { CheckUse(piece, count, temporaries); };
    const DType sum{t.sum_type};
    valid_ &= t.section < kernel_.sections.size() && !t.dots.empty() && t.link == (tiles > 0) &&
              std::min({t.rows, t.columns, t.depth, t.chunk, t.task_rows}) > 0 &&
              t.width >= t.columns &&
              (sum == DType::kF32 || sum == DType::kF64 || sum == DType::kI32);
    if (valid_) temporaries[t.section] = kFirstSums + t.dots.size();
    uses(t.epilogue);
    for (uint32_t expr : {t.m, t.n, t.parts, t.sums_m, t.sums_n, t.sums_size}) CheckExpr(expr);
    for (uint32_t expr : t.batch) CheckExpr(expr);
    for (const auto& dot : t.dots) {
      valid_ &= dot->group > 0 && dot->strip > 0;
      CheckExpr(dot->k);
      uses(dot->piece);
      for (const table::OperandT* x : {dot->a.get(), dot->b.get(), t.output.get()}) {
        if (!x) continue;
        uses(x->pack);
        valid_ &= x->pack >= 0 || x->buffer >= 0 || (x == dot->a.get() && dot->piece >= 0);
        if (x->buffer < 0) continue;
        valid_ &= x->buffer < kernel_.buffers.size() + (tiles > 0 ? count : 0) &&
                  x->source_batch.size() == t.batch.size();
        for (uint32_t expr : {x->offset, x->source_line, x->source_step}) CheckExpr(expr);
        for (uint32_t expr : x->source_batch) CheckExpr(expr);
        valid_ &= x->lines.empty() == x->steps.empty();
        for (const auto* list : {&x->lines, &x->steps}) {
          valid_ &= list->size() <= kMostAxes;
          for (const table::Stride& axis : *list) {
            for (uint32_t expr : {axis.extent(), axis.bytes()}) CheckExpr(expr);
          }
        }
      }
    }
  }

  const LaunchTable& table_;
  const Kernel& kernel_;
  std::vector<size_t> tiles_;  // For each contraction, those of its chain.
  bool valid_ = true;
};

}  // namespace

std::string WriteLaunchTable(LaunchTable table, const Kernel& kernel) {
  table.version = kVersion;
  table.kernel = Bytes(Serialize(kernel));
  table.exprs = Bytes(Serialize(table.expr_list));
  flatbuffers::FlatBufferBuilder out;
  table::FinishSizePrefixedLaunchTableBuffer(out, table::LaunchTable::Pack(out, &table));
  return std::string(reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize());
}

absl::StatusOr<LaunchTable> ReadLaunchTable(const void* bytes, const Kernel& kernel) {
  const auto* start = static_cast<const uint8_t*>(bytes);
  flatbuffers::Verifier verifier(start,
                                 std::min(flatbuffers::GetPrefixedSize(start), 1u << 30) + 4);
  const auto malformed = [] { return Invalid("the artifact's launch table is malformed"); };
  if (!table::VerifySizePrefixedLaunchTableBuffer(verifier)) return malformed();
  LaunchTable table;
  table::GetSizePrefixedLaunchTable(start)->UnPackTo(&table);
  if (table.version != kVersion) {
    return absl::UnimplementedError(absl::StrCat("the artifact has version ", table.version,
                                                 ", and this reader knows ", kVersion));
  }
  if (table.kernel != Bytes(Serialize(kernel))) {
    return Invalid("the artifact was compiled from another kernel");
  }
  XF_ASSIGN_OR_RETURN(table.expr_list,
                      DeserializeExprs(std::string(table.exprs.begin(), table.exprs.end())));
  if (!Checker(table, kernel).Run()) return malformed();
  return table;
}

std::vector<int64_t> ArrayBytes(const LaunchTable& table, const table::RoutineT& routine,
                                absl::Span<const int64_t> symbols, int64_t parts, int64_t blocks,
                                absl::Span<const int64_t> tile) {
  std::vector<int64_t> values(symbols.begin(), symbols.end()), sizes;
  values.insert(values.end(), {parts, blocks});
  values.insert(values.end(), tile.begin(), tile.end());
  for (const auto& array : routine.arrays) {
    int64_t bytes = 1;
    for (uint32_t factor : array->factors) bytes *= Evaluate(table.expr_list[factor], values);
    sizes.push_back(CeilDiv(bytes, 64) * 64);
  }
  return sizes;
}

Tiling TileGrid(const LaunchTable& table, const table::RoutineT& routine,
                const table::PhaseT& phase, absl::Span<const int64_t> symbols) {
  const int rank = static_cast<int>(routine.axes.size());
  std::vector<int64_t> values(symbols.begin(), symbols.end());
  values.resize(symbols.size() + kFirstTileSize + rank, 1);
  int64_t* const variables = &values[symbols.size()];
  int64_t* const tile = variables + kFirstTileSize;
  const auto evaluate = [&](uint32_t expr) { return Evaluate(table.expr_list[expr], values); };

  Tiling tiling;
  for (const table::Axis& axis : routine.axes) tiling.extents.push_back(evaluate(axis.extent()));
  // Empty rows are still rows, so an empty inner axis has one tile.
  const auto count = [&](int axis) {
    return std::max<int64_t>(CeilDiv(tiling.extents[axis], tile[axis]), axis >= routine.parallel);
  };
  const auto widen = [&](int axis, int64_t limit) {
    const int64_t extent = std::max<int64_t>(tiling.extents[axis], 1);
    const int64_t piece = CeilDiv(extent, CeilDiv(extent, std::max<int64_t>(limit, 1)));
    const int64_t unit = routine.axes[axis].unit();
    tile[axis] = std::max(tile[axis], std::min(CeilDiv(piece, unit) * unit, extent));
    variables[kParts] = variables[kBlocks] = 1;
    for (int i = 0; i < rank; ++i) variables[i < routine.parallel ? kBlocks : kParts] *= count(i);
  };
  for (int axis = 0; axis < rank; ++axis) {
    widen(axis, phase.spanned & AxisBit(axis) ? tiling.extents[axis] : 0);
  }
  for (const table::TileStep& step : phase.steps) widen(step.axis(), evaluate(step.limit()));

  tiling.tile.assign(tile, tile + rank);
  tiling.parts = variables[kParts];
  tiling.blocks = variables[kBlocks];
  tiling.work = static_cast<double>(evaluate(phase.cost));
  for (int axis = 0; axis < rank; ++axis) {
    if (!(phase.axes & AxisBit(axis))) continue;
    tiling.tiles *= count(axis);
    tiling.work *= static_cast<double>(tiling.extents[axis]);
    tiling.serial |= count(axis) > 1 && (routine.ordered & AxisBit(axis));
  }
  tiling.array_bytes =
      ArrayBytes(table, routine, symbols, tiling.parts, tiling.blocks, tiling.tile);
  return tiling;
}

}  // namespace crossfuse::cpu
