#include "schedule/contraction/decompose.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/section_rewriter.h"
#include "schedule/attention/decompose.h"
#include "schedule/contraction/dots.h"
#include "schedule/contraction/stencil.h"
#include "schedule/normalize.h"
#include "schedule/sort.h"

namespace crossfuse::cpu {
namespace {

int ChunkRows(const Contraction& c, const ContractionSchedule& s) {
  if (!s.dot_form || (s.fused && c.reduces)) return RoundUp(kChunkRows, s.rows);
  if (s.across) return RoundUp(kSumsAcross / s.columns, s.rows);
  const int usual = kDotChunkRows * s.depth * s.columns;
  const int times = std::min((kDotChunkElements + usual - 1) / usual, kMostDotChunks);
  return RoundUp(times * kDotChunkRows, s.rows);
}

bool IsTransposed(const Section& section, const Axes& m) {
  return !m.empty() && std::ranges::any_of(section.stores, [&](const Store& store) {
    return StrideOf(store.index, m.back()) == Expr(1);
  });
}

class Decomposer : DotDecomposer {
 public:
  Decomposer(const MachineModel& machine, const Kernel& kernel, int section, const Contraction& c,
             const ContractionSchedule& s, Decomposition& out)
      : DotDecomposer(machine, kernel, c, s, ChunkRows(c, s), out),
        number_(section),
        whole_rows_(s.fused && c.reduces) {
    // A pitch of an odd number of cache lines spreads a column over all sets of the cache.
    const auto pitch = [](const Expr& count) {
      return count.max() <= kMostLanes ? count : RoundUp(count, 32) + 16;
    };
    const Expr padded = RoundUp(n_, s.dot_form ? s.columns : c_.vector_columns);
    const Expr columns = s.fused && !whole_rows_ ? Min(padded, s.width) : padded;
    const Expr rows = s.fused ? Min(m_, TaskRows()) : m_;
    sums_m_ = s.dot_form ? 1 : pitch(columns);
    sums_n_ = s.dot_form ? pitch(rows) : 1;
    sums_size_ = s.dot_form ? columns * sums_n_ : rows * sums_m_;
    if (c_.IsDirect(s)) std::tie(sums_m_, sums_size_) = std::pair(roles_.output->line, 0);
  }

  void Run() {
    table::ContractionT& t = DescribeProduct(number_);
    t.parts = out_.Add(Parts());
    t.task_rows = TaskRows();
    t.whole_rows = whole_rows_;
    t.transposed = s_.fused && IsTransposed(section_, roles_.m);
    if (s_.fused && c_.scatters) t.turns = s_.disjoint ? table::Turns_InMatrix : table::Turns_All;
    t.kept_bytes = whole_rows_ ? kMostKeptBytes : 2 * machine_.packed_block_bytes;
    if (!c_.IsDirect(s_)) {
      t.epilogue = AddEpilogue();
      return;
    }
    t.output = Describe(section_.stores[0].buffer, c_.multiplies[0].sum, *roles_.output);
    out_.parts[number_] = {Normalize({kernel_.symbols, {}, {}, {Section()}})};
  }

 private:
  // The sums of so many rows are held between the blocks of k.
  int TaskRows() const {
    return whole_rows_ ? chunk_
                       : (c_.IsDirect(s_) || !s_.fused ? 1024 : 1) * kChunksInTask * chunk_;
  }

  Expr Parts() const {
    if (!s_.split) return 1;
    const Expr tiles =
        roles_.Count(roles_.batch) * CeilDiv(m_, kChunkRows) * CeilDiv(n_, s_.columns);
    const Expr deepest = FloorDiv(roles_.Count(roles_.dots[0].k), kPartDepth);
    return Max(Min(deepest, Max(CeilDiv(kSplitTiles, Max(tiles, 1)), kFewestParts)), 1);
  }

  // The section, with loads of the sums in place of its dots. Gives its piece, or -1.
  int AddEpilogue() {
    Section section{.extents = {section_.extents.begin(), section_.extents.end() - section_.local},
                    .parallel = section_.parallel};
    std::vector<Expr> positions(section_.rank(), 0);
    for (int axis = 0; axis < section.rank(); ++axis) positions[axis] = section.axis(axis);
    const Expr index = roles_.Position(roles_.m) * sums_m_ + roles_.Position(roles_.n) * sums_n_ +
                       (s_.fused ? 0 : roles_.Position(roles_.batch) * sums_size_);
    SectionRewriter rewriter(section_, section, positions);
    rewriter.replace = [&](int32_t id) -> std::optional<int32_t> {
      const Instr& instr = section_.body[id];
      const auto dot = std::ranges::find(roles_.dots, instr.ref, &DotRoles::stage);
      if (instr.kind != Instr::Kind::kResult || dot == roles_.dots.end()) return std::nullopt;
      const auto number = static_cast<int>(dot - roles_.dots.begin());
      return rewriter.Load(Temporary(kFirstSums + number), instr.dtype, index);
    };
    for (const Store& store : section_.stores) rewriter.Copy(store);
    // What only the operands had to keep apart, such as an image's rows, is one axis here.
    std::array<Axes, kRoles> roles = {roles_.batch, roles_.m, roles_.n, {}};
    const std::vector<int> numbers = MergeAxes(section, [&](int axis) {
      return std::ranges::any_of(roles, [&](const Axes& role) {
        return std::ranges::count(role, axis) + std::ranges::count(role, axis - 1) == 2;
      });
    });
    for (Axes& role : roles) {
      for (int& axis : role) axis = numbers[axis];
      role.erase(std::unique(role.begin(), role.end()), role.end());
    }
    if (whole_rows_) roles[kRoleN].clear();
    Kernel kernel = Wrap(std::move(section), DType::kF32, DType::kF32, Access::kRead);
    out_.parts[number_] = {Normalize(std::move(kernel), s_.fused), s_.fused ? 2 * c_.lanes : 0};
    if (!s_.fused) return -1;
    // If the tile is transposed, both of its copies stay in the first-level cache.
    const bool across = IsTransposed(section_, roles_.m);
    return out_.AddPiece(number_, roles, {chunk_, across ? 2 * c_.lanes : s_.width});
  }

  const int number_;
  const bool whole_rows_;
};

}  // namespace

uint32_t Decomposition::Add(const Expr& e) {
  table.expr_list.push_back(e);
  return table.expr_list.size() - 1;
}

int Decomposition::AddPiece(size_t part, const std::array<Axes, kRoles>& axes, PieceTile tile,
                            int k_unit) {
  auto& piece = *table.pieces.emplace_back(std::make_unique<table::PieceT>());
  piece.call = part;
  const int sizes[] = {1, tile.m, tile.n, tile.k};
  for (int role = 0; role < kRoles; ++role) {
    piece.roles.push_back(std::make_unique<table::RoleT>(table::RoleT{
        {}, {axes[role].begin(), axes[role].end()}, static_cast<uint32_t>(sizes[role])}));
  }
  piece.k_unit = k_unit;
  return static_cast<int>(table.pieces.size()) - 1;
}

bool IsProduct(const Section& section) { return HasDot(section) && !IsStencil(section); }

Decomposition Decompose(const MachineModel& machine, const Kernel& kernel,
                        absl::Span<const DotSchedule> schedules) {
  Decomposition out;
  out.parts.resize(kernel.sections.size());
  const DotSchedule* next = schedules.begin();
  for (int i = 0; i < std::ssize(kernel.sections); ++i) {
    const Section& section = kernel.sections[i];
    if (HasSort(section)) {
      DecomposeSort(machine, kernel, i, out);
    } else if (IsStencil(section)) {
      const Section map = UnrollStencil(machine.target, section);
      out.parts[i] = {.kernel = Normalize(
                          {kernel.symbols, kernel.buffers, kernel.scalars, {map}, kernel.numerics},
                          /*keep_axes=*/true),
                      .unrolled = true};
    } else if (IsChain(section)) {
      DecomposeChain(machine, kernel, i, std::get<AttentionSchedule>(*next++), out);
    } else if (HasDot(section)) {
      const auto& s = std::get<ContractionSchedule>(*next++);
      Decomposer(machine, kernel, i, Contraction(machine.target, kernel, section, s), s, out).Run();
    } else {
      out.parts[i] = {
          Normalize({kernel.symbols, kernel.buffers, kernel.scalars, {section}, kernel.numerics})};
    }
  }
  return out;
}

std::string MicrokernelName(int number) { return absl::StrCat("microkernel", number); }

}  // namespace crossfuse::cpu
