#include "compiler/fusion/chains.h"

#include <algorithm>

namespace crossfuse {
namespace {

constexpr double kWidestHead = 512;
// Without a batch, two products might be a perceptron, whose hidden layer is worth storing. It is
// attention if the scores are this many times longer, both ways, than they are deep.
constexpr double kLongerThanDeep = 8;
constexpr size_t kMostNodes = 192;
constexpr double kFewestQueries = 16;  // Of a mask that is worth not storing.

Expr Count(const Shape& shape, int begin, int end) {
  return Product(absl::MakeConstSpan(shape).subspan(begin, end - begin));
}

// The positions along the dims that only this operand has.
Expr OwnCount(const Dag& dag, const DagNode& product, int operand) {
  const auto [batch, summed] = *product.as<ir::Contract>();
  const DagNode& x = dag[product.operands[operand]];
  return Count(x.shape, batch, x.rank() - summed);
}

class ChainFinder {
 public:
  ChainFinder(const Dag& dag, const std::set<int>& stored)
      : dag_(dag), stored_(stored), kinds_(dag.size()), parts_(dag.size()) {}

  std::vector<ChainPart> Run() {
    for (int id = 0; id < dag_.size(); ++id) {
      const DagNode& node = dag_[id];
      if (stored_.contains(node.origin)) continue;
      if (node.is<ir::SoftmaxContract>()) {
        Mark(node.operands[0], Kind::kShallow);
      } else if (node.is<ir::Contract>()) {
        if (!MarkWeights(node)) kinds_[id] = KindOf(node);
      } else if (node.is<ir::Pointwise, ir::Reshape, ir::Permute>()) {
        for (Value x : node.operands) kinds_[id] = std::max(kinds_[id], kinds_[x.id]);
      } else if (node.is<ir::Scatter>() && node.as<ir::Scatter>()->combine) {
        MarkScattered(node);
      }
    }
    return std::move(parts_);
  }

  bool IsScores(int id) const { return kinds_[id] >= Kind::kBatched; }

 private:
  // What a value has its elements from.
  enum class Kind : uint8_t { kOther, kShallow, kBatched, kLong };

  Kind KindOf(const DagNode& product) const {
    const double depth = dag_.Hint(dag_.ReducedCount(product));
    if (!IsFloat(product.dtype) || depth > kWidestHead) return Kind::kOther;
    const Expr m = OwnCount(dag_, product, 0), n = OwnCount(dag_, product, 1);
    if (std::min(dag_.Hint(m), dag_.Hint(n)) >= kLongerThanDeep * depth ||
        (!m.is_constant() && !n.is_constant())) {
      return Kind::kLong;
    }
    return Count(product.shape, 0, product.as<ir::Contract>()->batch) == 1 ? Kind::kShallow
                                                                           : Kind::kBatched;
  }

  // Whether the product ends a chain.
  bool MarkWeights(const DagNode& product) {
    const bool batched = Count(product.shape, 0, product.as<ir::Contract>()->batch) != 1;
    const Kind least = batched ? Kind::kBatched : Kind::kLong;
    for (int side : {0, 1}) {
      const Value weights = product.operands[side], values = product.operands[1 - side];
      const Expr features = OwnCount(dag_, product, 1 - side);
      if (kinds_[weights.id] >= least && features != 1 && dag_.Hint(features) <= kWidestHead &&
          (kinds_[values.id] < least || dag_.Elements(weights.id) > dag_.Elements(values.id))) {
        return Mark(weights, least);
      }
    }
    return false;
  }

  void MarkScattered(const DagNode& scatter) {
    const Value updates = scatter.operands[1];
    if (!IsScores(updates.id) || dag_.Elements(updates.id) < kFewestScatteredScores) return;
    for (Value x : ComputedFrom(scatter)) Mark(x, Kind::kBatched);
  }

  bool Mark(Value weights, Kind least) {
    const Shape& shape = dag_[weights].shape;
    const double queries = shape.size() < 2 ? 1 : dag_.Hint(shape.end()[-2]);
    const double matrix =
        queries < kFewestQueries ? kMaxElements : queries * dag_.Hint(shape.back());
    std::vector<std::pair<int, ChainPart>> found;
    const auto visit = [&](Value x, bool from_scores) {
      const DagNode& node = dag_[x];
      const bool scores = from_scores && kinds_[x.id] >= least;
      const bool mask = (node.is_view() || node.is<ir::Pointwise, ir::Gather>()) &&
                        dag_.Elements(x.id) >= matrix && !stored_.contains(node.origin);
      const std::pair part(x.id, scores ? ChainPart::kScores : ChainPart::kMask);
      if ((scores || mask) && std::ranges::count(found, part) == 0) found.push_back(part);
    };
    visit(weights, true);
    for (size_t next = 0; next < found.size(); ++next) {
      if (found.size() > kMostNodes) return false;
      const auto [id, part] = found[next];
      if (dag_[id].is<ir::Contract>()) continue;
      for (Value x : dag_[id].operands) visit(x, part == ChainPart::kScores);
    }
    for (const auto& [id, part] : found) {
      if (parts_[id] != ChainPart::kScores) parts_[id] = part;
    }
    return true;
  }

  const Dag& dag_;
  const std::set<int>& stored_;
  std::vector<Kind> kinds_;
  std::vector<ChainPart> parts_;
};

}  // namespace

std::vector<bool> FindScores(const Dag& dag) {
  const std::set<int> stored;
  ChainFinder finder(dag, stored);
  finder.Run();
  std::vector<bool> scores(dag.size());
  for (int id = 0; id < dag.size(); ++id) scores[id] = finder.IsScores(id);
  return scores;
}

std::vector<ChainPart> FindChains(const Dag& dag, const std::set<int>& stored) {
  return ChainFinder(dag, stored).Run();
}

}  // namespace crossfuse
