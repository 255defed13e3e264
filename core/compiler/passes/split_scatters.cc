#include <algorithm>

#include "compiler/fusion/chains.h"
#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"
#include "graph/dims.h"

namespace crossfuse {
namespace {

// Each row of scores gets a copy of a tiny table, and each matrix one that is much the smaller.
constexpr double kLargestTableOfRow = 512, kSmallerTable = 16;
constexpr int kDeepestSearch = 128;

bool IsZero(const Dag& dag, Value x) {
  while (dag[x].is_view()) x = dag[x].operands[0];
  return dag[x].is<ir::Constant>() && dag[x].as<ir::Constant>()->value.bits == 0;
}

// A part of a scatter's updates. The others have the shape of `value`.
struct Term {
  Value value;
  std::vector<Value> positions;  // Along each dim of the table.
  std::vector<Value> kept;       // It counts as zero unless all of these hold.
};

class Splitter {
 public:
  Splitter(DagBuilder& b, const DagNode& scatter)
      : b_(b), scatter_(scatter), scores_(FindScores(b.dag())) {}

  std::optional<Value> Run() {
    const Value updates = scatter_.operands[1];
    const Shape shape = b_[updates].shape;
    const Dims& dims = scatter_.as<ir::Scatter>()->dims;
    const int index_rank = b_[scatter_.operands[2]].rank();
    Term whole{updates};
    for (int d = 0, given = 2, own = index_rank; d < scatter_.rank(); ++d) {
      whole.positions.push_back(
          Contains(dims, d)
              ? b_.Unary(ir::Broadcast{DimRange(0, index_rank)}, scatter_.operands[given++], shape)
              : b_.Append({ir::Iota{own++}, DType::kI64, shape}));
    }
    if (!Collect(std::move(whole), 0)) return std::nullopt;
    Value table = scatter_.operands[0];
    for (Term& term : terms_) table = AddTo(table, std::move(term));
    return table;
  }

 private:
  // The same term in the shape of x, which `view` makes of its own.
  Term Through(Term term, const ir::Operation& view, Value x) {
    for (auto* list : {&term.positions, &term.kept}) {
      for (Value& y : *list) y = b_.Unary(view, y, b_[x].shape);
    }
    term.value = x;
    return term;
  }

  // Walks back to the scores, and says whether they are all that the term is made of.
  bool Collect(Term term, int depth) {
    const DagNode node = b_[term.value];
    if (node.operands.empty() || depth > kDeepestSearch) return false;
    const Value x = node.operands[0];
    // In a narrower type, a sum has a rounding that would be lost.
    const bool is_wide = node.dtype == scatter_.dtype;
    if (node.is<ir::Reshape>()) return Collect(Through(term, ir::Reshape{}, x), depth + 1);
    if (const auto* permute = node.as<ir::Permute>()) {
      Dims inverse(node.rank());
      for (int d = 0; d < node.rank(); ++d) inverse[permute->dims[d]] = d;
      return Collect(Through(term, ir::Permute{inverse}, x), depth + 1);
    }
    if (const auto* sum = node.as<ir::Reduce>();
        sum && sum->reduction == Reduction::kSum && is_wide) {
      Dims kept = DimRange(0, b_[x].rank());
      std::erase_if(kept, [&](int d) { return Contains(sum->dims, d); });
      return Collect(Through(term, ir::Broadcast{kept}, x), depth + 1);
    }
    if (node.is(Op::kCast) && is_wide && ComputeType(b_[x].dtype) == node.dtype) {
      return Collect({x, term.positions, term.kept}, depth + 1);
    }
    if (node.is(Op::kSelect) && IsZero(b_.dag(), node.operands[1]) && !scores_[x.id]) {
      term.kept.push_back(b_.Apply(Op::kNot, {x}));
      return Collect({node.operands[2], term.positions, term.kept}, depth + 1);
    }
    if (node.is(Op::kAdd) && is_wide) {
      const size_t before = terms_.size();
      if (Collect({x, term.positions, term.kept}, depth + 1) &&
          Collect({node.operands[1], term.positions, term.kept}, depth + 1)) {
        return true;
      }
      terms_.resize(before);
    }
    if (!scores_[term.value.id] || node.rank() < 2 ||
        b_.dag().Elements(term.value.id) < kFewestScatteredScores) {
      return false;
    }
    terms_.push_back(std::move(term));
    return true;
  }

  Value Zeros(const Shape& shape) {
    return b_.Fill(ir::Constant{Literal::FromInt(scatter_.dtype, 0)}, scatter_.dtype, shape);
  }

  // More tables let threads share the work, and keep each sum short and so accurate.
  int DimsWithOwnTables(const Shape& scores) const {
    const int rank = static_cast<int>(scores.size());
    const double table = b_.dag().Hint(Product(scatter_.shape));
    if (rank + scatter_.rank() > kMaxRank) return 0;
    if (table <= kLargestTableOfRow && table <= b_.dag().Hint(scores.back())) return rank - 1;
    return table * kSmallerTable <= b_.dag().Hint(scores[rank - 2] * scores.back()) ? rank - 2 : 0;
  }

  Value AddTo(Value table, Term term) {
    const Shape shape = b_[term.value].shape;
    Value updates = b_.Cast(term.value, scatter_.dtype);
    for (Value kept : term.kept) updates = b_.Apply(Op::kSelect, {kept, updates, Zeros(shape)});
    const int batch = DimsWithOwnTables(shape);
    Shape tables(shape.begin(), shape.begin() + batch);
    tables.insert(tables.end(), scatter_.shape.begin(), scatter_.shape.end());
    std::vector<Value> operands = {batch > 0 ? Zeros(tables) : table, updates};
    for (int d = 0; d < batch; ++d)
      operands.push_back(b_.Append({ir::Iota{d}, DType::kI64, shape}));
    operands.insert(operands.end(), term.positions.begin(), term.positions.end());
    const Value sums =
        b_.Append({ir::Scatter{DimRange(0, static_cast<int>(tables.size())), Reduction::kSum},
                   scatter_.dtype, tables, std::move(operands)});
    if (batch == 0) return sums;
    return b_.Apply(Op::kAdd, {table, b_.Unary(ir::Reduce{Reduction::kSum, DimRange(0, batch)},
                                               sums, scatter_.shape)});
  }

  DagBuilder& b_;
  const DagNode& scatter_;
  const std::vector<bool> scores_;
  std::vector<Term> terms_;
};

}  // namespace

Dag SplitScatters(const Dag& dag) {
  const std::vector<bool> scores = FindScores(dag);
  // For each node, whether it may be made of many scores.
  std::vector<bool> reached(dag.size());
  for (int id = 0; id < dag.size(); ++id) {
    const DagNode& node = dag[id];
    reached[id] = scores[id] && dag.Elements(id) >= kFewestScatteredScores;
    if (!node.is<ir::Pointwise, ir::Reshape, ir::Permute, ir::Reduce>()) continue;
    for (Value x : node.operands) reached[id] = reached[id] || reached[x.id];
  }
  const auto applies = [&](const DagNode& node) {
    const auto* scatter = node.as<ir::Scatter>();
    return scatter && scatter->combine == Reduction::kSum && !scatter->dims.empty() &&
           node.dtype == ComputeType(node.dtype) && reached[node.operands[1].id];
  };
  if (std::ranges::none_of(dag.nodes, applies)) return dag;
  return Simplify(
      Rewrite(dag, [&](DagBuilder& b, const DagNode& node, int id) -> std::optional<Value> {
        return applies(dag[id]) ? Splitter(b, node).Run() : std::nullopt;
      }));
}

}  // namespace crossfuse
