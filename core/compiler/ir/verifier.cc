// The rules of dag.h, as code. Sizes are compared only where both are constants, since two
// spellings of a symbolic size may be equal only at run time.
#include <algorithm>

#include "compiler/ir/dag.h"
#include "crossfuse/device_api/match.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

bool MayEqual(const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, [](const Expr& x, const Expr& y) {
    return x == y || !x.is_constant() || !y.is_constant();
  });
}

bool AreDims(const Dims& dims, int rank) {
  return std::ranges::all_of(
      dims, [&](int d) { return d >= 0 && d < rank && std::ranges::count(dims, d) == 1; });
}

bool IsContraction(const DagNode& node, const ir::Contract& op, const DagNode& a,
                   const DagNode& b) {
  const int shared = op.batch + op.summed;
  if (op.batch < 0 || op.summed < 0 || a.rank() < shared || b.rank() < shared) return false;
  const auto paired = [&](const Shape& all) {
    Shape sizes = all;
    sizes.erase(sizes.begin() + op.batch, sizes.end() - op.summed);
    return sizes;
  };
  Shape result(a.shape.begin(), a.shape.end() - op.summed);
  result.insert(result.end(), b.shape.begin() + op.batch, b.shape.end() - op.summed);
  return node.dtype == AccumulatorType(a.dtype) && node.dtype == AccumulatorType(b.dtype) &&
         MayEqual(paired(a.shape), paired(b.shape)) && MayEqual(result, node.shape);
}

bool IsSoftmaxContraction(const DagNode& node, const ir::SoftmaxContract& op, const DagNode& scores,
                          const DagNode& values) {
  if (op.batch < 0 || values.rank() != op.batch + 2) return false;
  if (scores.rank() < op.batch + (op.diagonal ? 2 : 1)) return false;
  Shape paired = scores.shape, result(scores.shape.begin(), scores.shape.end() - 1);
  paired.erase(paired.begin() + op.batch, paired.end() - 1);
  paired.push_back(values.shape.back());
  if (!op.log_sum_exp) result.push_back(values.shape.back());
  return node.dtype == scores.dtype && node.dtype == ComputeType(values.dtype) &&
         MayEqual(paired, values.shape) && MayEqual(result, node.shape);
}

// Whether the node's attributes, type and shape suit its operands.
bool IsWellFormed(const Dag& dag, const DagNode& node) {
  const size_t count = node.operands.size(), rank = node.rank();
  const DagNode& x = count > 0 ? dag[node.operands[0]] : node;
  const bool unary = count == 1 && x.dtype == node.dtype, like = MayEqual(x.shape, node.shape);
  const auto all = [&](auto test) {
    return std::ranges::all_of(node.operands, [&](Value operand) { return test(dag[operand]); });
  };
  const auto has_target = [&] {
    return node.target().id < dag.size() && dag[node.target()].has_memory();
  };
  return Match(
      node.op,
      [&](const ir::Pointwise& op) {
        std::vector<DType> types;
        for (Value operand : node.operands) types.push_back(dag[operand].dtype);
        return ResultType(op.op, types, node.dtype) == node.dtype &&
               all([&](const DagNode& operand) { return MayEqual(operand.shape, node.shape); });
      },
      [&](const ir::Reduce& op) {
        return count == 1 && AreDims(op.dims, x.rank()) && rank + op.dims.size() == x.rank();
      },
      [&](const ir::ArgSort& op) {
        return count == 1 && node.dtype == DType::kI64 && x.rank() == rank &&
               AreDims({op.dim}, x.rank());
      },
      [&](const ir::Scan& op) { return unary && like && AreDims({op.dim}, x.rank()); },
      [&](const ir::Reshape&) {
        return unary && MayEqual({Product(x.shape)}, {Product(node.shape)});
      },
      [&](const ir::Permute& op) {
        return unary && x.rank() == rank && op.dims.size() == rank && AreDims(op.dims, x.rank());
      },
      [&](const ir::Broadcast& op) {
        return unary && op.dims.size() == x.rank() && AreDims(op.dims, node.rank());
      },
      [&](const ir::Slice& op) {
        return unary && x.rank() == rank && op.starts.size() == rank && op.steps.size() == rank;
      },
      [&](const ir::Window& op) {
        return unary && x.rank() + 1 == rank && AreDims({op.dim}, x.rank());
      },
      [&](const ir::Pad& op) { return count == 2 && x.rank() == rank && op.low.size() == rank; },
      [&](const ir::Cat& op) { return count > 0 && AreDims({op.dim}, node.rank()); },
      [&](const ir::Gather& op) {
        return count == 1 + op.dims.size() && AreDims(op.dims, x.rank());
      },
      [&](const ir::Scatter& op) {
        return count == 2 + op.dims.size() && like && (!op.input.valid() || has_target());
      },
      [&](const ir::Contract& op) {
        return count == 2 && IsContraction(node, op, x, dag[node.operands[1]]);
      },
      [&](const ir::SoftmaxContract& op) {
        return count == 2 && IsSoftmaxContraction(node, op, x, dag[node.operands[1]]);
      },
      [&](const ir::Materialize&) { return unary && like; },
      [&](const ir::Snapshot&) { return unary && like; },
      [&](const ir::StoreInto& op) { return unary && like && op.target.valid() && has_target(); },
      [&](const ir::Alias&) { return unary && x.has_memory() && !x.is<ir::Alias>(); },
      [&](const ir::Call&) { return true; },
      [&](const ir::Result&) { return count == 1 && x.is<ir::Call>(); },
      [&](const ir::LibraryMatmul&) {
        return count == 2 &&
               all([](const DagNode& m) { return m.is<ir::Alias>() && m.rank() == 3; });
      },
      [&](const ir::Allocation&) {
        return all([](const DagNode& part) { return part.is<ir::StoreInto>(); });
      },
      [&](const auto& /*source*/) { return count == 0; });
}

}  // namespace

absl::Status Verify(const Dag& dag) {
  const auto before = [](int end) { return [end](Value x) { return x.valid() && x.id < end; }; };
  for (int id = 0; id < dag.size(); ++id) {
    const DagNode& node = dag[id];
    if (!std::ranges::all_of(node.operands, before(id))) {
      return Invalid("%", id, " has an operand that is not defined before it");
    }
    if (!IsWellFormed(dag, node)) return Invalid("%", id, " does not suit its operands");
    if (node.has_memory() && !node.is<ir::Scatter>() && node.strides.size() != node.shape.size()) {
      return Invalid("%", id, " is in memory, and lacks strides");
    }
  }
  std::vector<Value> inputs = dag.inputs, results = dag.outputs;
  for (const auto& [input, value] : dag.updates) {
    inputs.push_back(input);
    results.push_back(value);
  }
  const auto is_input = [&](Value x) { return before(dag.size())(x) && dag[x].is<ir::Input>(); };
  if (std::ranges::all_of(inputs, is_input) && std::ranges::all_of(results, before(dag.size()))) {
    return absl::OkStatus();
  }
  return Invalid("an input, an output or an update names no such node");
}

}  // namespace crossfuse
