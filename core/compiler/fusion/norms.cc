#include "compiler/fusion/norms.h"

#include <algorithm>
#include <set>

namespace crossfuse {
namespace {

constexpr size_t kMostNodes = 64, kMostStatistics = 2;

class NormFinder {
 public:
  NormFinder(const Dag& dag, int64_t most_rows, const std::set<int>& stored)
      : dag_(dag), most_rows_(most_rows), stored_(stored), users_(dag.size()), parts_(dag.size()) {
    for (int id = 0; id < dag.size(); ++id) {
      for (Value x : dag[id].operands) users_[x.id].push_back(id);
    }
  }

  // From the last, so that a layer norm's mean finds its variance already inside.
  std::vector<NormPart> Run() {
    for (int id = dag_.size() - 1; id >= 0; --id) {
      if (IsStatistic(dag_[id])) Mark(id);
    }
    return std::move(parts_);
  }

 private:
  // A float sum or variance along the last dim of a few rows.
  bool IsStatistic(const DagNode& node) const {
    const auto* reduce = node.as<ir::Reduce>();
    return reduce && dag_.IsStage(node) && IsFloat(node.dtype) &&
           (reduce->reduction == Reduction::kSum || reduce->reduction == Reduction::kMean ||
            reduce->reduction == Reduction::kM2) &&
           reduce->dims == Dims{dag_[node.operands[0]].rank() - 1} &&
           dag_.Hint(Product(node.shape)) <= static_cast<double>(most_rows_);
  }

  // Whether the product sums along whole rows of `x`, and has a larger matrix as its other operand.
  bool TakesRows(const DagNode& product, int x, const DagNode& statistic) const {
    const Value other = product.operands[product.operands[0].id == x];
    return product.as<ir::Contract>()->batch == 0 && dag_.Elements(other.id) > dag_.Elements(x) &&
           dag_.ReducedCount(product) == dag_.ReducedCount(statistic) &&
           product.dtype == ComputeType(statistic.dtype);
  }

  // All that is computed from the statistic must keep its rows apart, and end in such products.
  void Mark(int id) {
    const DagNode& statistic = dag_[id];
    const Expr rows = Product(statistic.shape), terms = dag_.ReducedCount(statistic);
    std::set<int> found = {id};
    size_t statistics = 0;
    for (int own : found) {
      const DagNode& node = dag_[own];
      const Expr count = Product(node.shape);
      const auto* broadcast = node.as<ir::Broadcast>();
      const bool spreads =
          broadcast && count == rows * terms && node.shape.back() == terms &&
          (Product(dag_[node.operands[0]].shape) == count ||
           !Contains(broadcast->dims, node.rank() - 1) || dag_[node.operands[0]].shape.back() == 1);
      const bool fits =
          IsStatistic(node)
              ? dag_.ReducedCount(node) == terms && ++statistics <= kMostStatistics
              : node.is<ir::Pointwise, ir::Reshape>() || spreads || (broadcast && count == rows);
      if (!fits || (count != rows && count != rows * terms) || stored_.contains(node.origin) ||
          found.size() > kMostNodes)
        return;
      for (int user : users_[own]) {
        if (!dag_[user].is<ir::Contract>()) {
          found.insert(user);
        } else if (count != rows * terms || stored_.contains(dag_[user].origin) ||
                   !TakesRows(dag_[user], own, statistic)) {
          return;
        }
      }
    }
    for (int own : found) parts_[own] = NormPart::kInside;
    MarkInput(statistic.operands[0], found);
  }

  // Goes back through squares and casts, to the value that has other users.
  void MarkInput(Value x, const std::set<int>& inside) {
    const auto is_inside = [&](int user) { return parts_[user] == NormPart::kInside; };
    while (dag_[x].is<ir::Pointwise, ir::Reshape>() && !inside.contains(x.id) &&
           std::ranges::all_of(users_[x.id], is_inside) &&
           std::ranges::all_of(dag_[x].operands,
                               [&](Value y) { return y.id == dag_[x].operands[0].id; }) &&
           !dag_[dag_[x].operands[0]].is<ir::Contract>()) {
      parts_[x.id] = NormPart::kInside;
      x = dag_[x].operands[0];
    }
    if (parts_[x.id] == NormPart::kNone && dag_[x].is<ir::Pointwise>() && !inside.contains(x.id))
      parts_[x.id] = NormPart::kInput;
  }

  const Dag& dag_;
  const int64_t most_rows_;
  const std::set<int>& stored_;
  std::vector<std::vector<int>> users_;
  std::vector<NormPart> parts_;
};

}  // namespace

std::vector<NormPart> FindNorms(const Dag& dag, int64_t most_rows, const std::set<int>& stored) {
  return most_rows > 0 ? NormFinder(dag, most_rows, stored).Run()
                       : std::vector<NormPart>(dag.size());
}

}  // namespace crossfuse
