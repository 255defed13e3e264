#include "compiler/fusion/roots.h"

#include <algorithm>

#include "compiler/ir/views.h"

namespace crossfuse {
namespace {

constexpr int kMaxInlinedNodes = 192;
// Each reshape that does not simplify away multiplies the size of an index expression.
constexpr int kMaxInlinedReshapes = 3;
constexpr double kCheapWork = 6;
// Views cost nothing to run, but lowering walks back through all of them, for every user.
constexpr int kCheapDepth = 64;
// Each head computes a mask again, unless it is costly and takes little memory.
constexpr double kCheapMaskWork = 24, kLargestStoredMask = 1 << 22;

// A product is one too, unless it gives the scores of a chain.
bool IsForced(const Dag& dag, const DagNode& node) {
  return IsAlwaysRoot(dag, node) || node.is<ir::Contract>();
}

bool IsLeaf(const DagNode& node) {
  return node.only_in_memory() || node.is<ir::Call>() || node.operands.empty();
}

bool Widens(const Dag& dag, const DagNode& node) {
  return node.is(Op::kCast) && ByteSize(node.dtype) > ByteSize(dag[node.operands[0]].dtype);
}

// Whether an inlined mask is picked element by element, or cuts the queries or keys into more axes.
bool BreaksVectors(const Dag& dag, const DagNode& node) {
  if (node.is<ir::Gather>()) return true;
  const Shape& from = dag[node.operands[0]].shape;
  return Regroups(dag, node) && from.size() > 1 && node.rank() > 1 &&
         !std::equal(from.end() - 2, from.end(), node.shape.end() - 2);
}

int Copies(const Dag& dag, const DagNode& node) {
  return dag.IsUnrolled(node) ? static_cast<int>(dag.ReducedCount(node).constant()) : 1;
}

// What computes a product's operand could run after the work before it, or while the product packs
// it, perhaps several times. As a root, it goes where fusion finds it cheapest.
std::vector<bool> FindOperandsOfProducts(const Dag& dag, const Capabilities& device) {
  std::vector<bool> found(dag.size());
  for (const DagNode& node : dag.nodes) {
    if (!node.is<ir::Contract, ir::SoftmaxContract>()) continue;
    for (Value operand : absl::MakeConstSpan(node.operands).subspan(!node.is<ir::Contract>())) {
      // A stencil pads as it loads.
      const bool pads =
          IsStencil(dag, node) || (device.contraction_pads && FindWindows(dag, operand).any);
      while (dag[operand].is_view() || (dag[operand].is<ir::Pad>() && pads)) {
        operand = dag[operand].operands[0];
      }
      found[operand.id] = true;
    }
  }
  return found;
}

// Finds the nodes that inlining would compute more than once for each element, or that would make
// a root too large.
std::vector<bool> FindSharedNodes(const Dag& dag) {
  // How a node is reached: from which root, and along which chain of views.
  struct Path {
    int root = -1;
    int id = -1;
    int reshapes = 0;
    int copies = 1;
    bool overlaps = false;  // Windows overlap, and only views and pads have come since.
  };
  std::vector<Path> paths(dag.size());
  std::vector<int> inlined(dag.size());
  std::vector<bool> shared(dag.size());
  int next_path = 0;
  for (int id = dag.size() - 1; id >= 0; --id) {
    const DagNode& node = dag[id];
    if (IsLeaf(node)) continue;
    Path path = paths[id];
    if (IsForced(dag, node) || shared[id] || path.root < 0 || path.reshapes > kMaxInlinedReshapes ||
        (inlined[path.root] += path.copies) > kMaxInlinedNodes) {
      shared[id] = true;
      path = {id, next_path++};
    }
    path.reshapes += Regroups(dag, node);
    path.copies *= Copies(dag, node);
    path.overlaps = (path.overlaps && (node.is_view() || node.is<ir::Pad>())) || Overlaps(node);
    for (Value operand : ComputedFrom(node)) {
      if (!node.is<ir::Pointwise>()) path.id = next_path++;
      const bool repeated =
          node.is<ir::Broadcast>() ||
          (path.overlaps && !dag[operand].is_view() && !dag[operand].is<ir::Pad>()) ||
          (node.is<ir::Gather>() && dag.Elements(operand.id) < dag.Elements(id));
      Path& theirs = paths[operand.id];
      // What is stored for a widened value's users had better be the narrow one.
      if (repeated || (shared[id] && Widens(dag, node)) ||
          (theirs.root >= 0 && theirs.id != path.id)) {
        shared[operand.id] = true;
      }
      theirs = path;
    }
  }
  return shared;
}

// What computing one element takes, back to the nearest roots and memory.
struct Expansion {
  double work = 0;
  int reshapes = 0, depth = 0;
  std::vector<int> loads;
};

}  // namespace

bool IsAlwaysRoot(const Dag& dag, const DagNode& node) {
  return node.must_be_stored() || node.is<ir::Snapshot, ir::SoftmaxContract>() || dag.IsStage(node);
}

std::vector<bool> ChooseRoots(const Dag& dag, const PlanOptions& options,
                              const std::vector<ChainPart>& chains,
                              const std::vector<NormPart>& norms) {
  const std::vector<bool> shared = FindSharedNodes(dag),
                          operands = FindOperandsOfProducts(dag, options.device);
  std::vector<bool> roots(dag.size());
  std::vector<Expansion> expansions(dag.size());
  for (int id = 0; id < dag.size(); ++id) {
    const DagNode& node = dag[id];
    Expansion& own = expansions[id];
    if (node.only_in_memory()) own.loads = {id};
    if (IsLeaf(node)) continue;
    for (Value operand : ComputedFrom(node)) {
      const Expansion& theirs = expansions[operand.id];
      own.work += theirs.work;
      own.reshapes = std::max(own.reshapes, theirs.reshapes);
      own.depth = std::max(own.depth, theirs.depth + 1);
      own.loads.insert(own.loads.end(), theirs.loads.begin(), theirs.loads.end());
    }
    std::ranges::sort(own.loads);
    own.loads.erase(std::unique(own.loads.begin(), own.loads.end()), own.loads.end());
    own.reshapes += Regroups(dag, node);
    if (const auto* pointwise = node.as<ir::Pointwise>()) {
      own.work += std::max(Info(pointwise->op).cost, 1);
    } else if (!node.is_view()) {
      own.work = (own.work + 1) * Copies(dag, node) + static_cast<double>(node.operands.size());
    }
    if (chains[id] == ChainPart::kMask && own.work > 0 && BreaksVectors(dag, node)) {
      own.work += kCheapMaskWork;
    }
    double bytes = 0;
    for (int load : own.loads) bytes += dag.Bytes(load);
    const bool cheap_mask = chains[id] == ChainPart::kMask &&
                            (own.work <= kCheapMaskWork || dag.Elements(id) > kLargestStoredMask);
    const bool cheap =
        own.reshapes <= kMaxInlinedReshapes && own.depth <= kCheapDepth &&
        (own.work == 0 || cheap_mask || (own.work <= kCheapWork && bytes <= dag.Bytes(id) * 1.1));
    roots[id] = IsForced(dag, node) || operands[id] || (shared[id] && !cheap) ||
                (options.refusals.unfused.contains(node.origin) && !node.is_view()) ||
                std::ssize(own.loads) > std::max(options.device.max_arguments / 4, 2);
    if (norms[id] != NormPart::kNone) roots[id] = norms[id] == NormPart::kInput;
    if (chains[id] == ChainPart::kScores) roots[id] = false;
    if (roots[id]) own = {.loads = {id}};
  }
  return roots;
}

}  // namespace crossfuse
