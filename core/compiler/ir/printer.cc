#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "compiler/ir/dag.h"
#include "crossfuse/device_api/match.h"
#include "plan/plan.h"

namespace crossfuse {
namespace {

using absl::StrCat;

std::string List(const auto& numbers) { return StrCat("[", absl::StrJoin(numbers, ", "), "]"); }
std::string Offset(const Expr& offset) { return offset == 0 ? "" : " offset " + ToString(offset); }
std::string Into(Value target) { return target.valid() ? StrCat(" into %", target.id) : ""; }

// `of` is the operands, each after a space.
std::string Describe(const ir::Operation& operation, const std::string& of) {
  return Match(
      operation, [&](const ir::Input& op) { return StrCat("input ", op.position); },
      [&](const ir::Scalar& op) { return StrCat("scalar ", op.position); },
      [&](const ir::Constant& op) { return "constant " + op.value.ToString(); },
      [&](const ir::Size& op) { return "size " + ToString(op.value); },
      [&](const ir::Iota& op) { return StrCat("iota dim ", op.dim); },
      [&](const ir::Pointwise& op) { return StrCat(Info(op.op).name, of); },
      [&](const ir::Reduce& op) {
        return StrCat("reduce ", Name(op.reduction), of, " dims ", List(op.dims));
      },
      [&](const ir::ArgSort& op) {
        return StrCat("argsort", op.descending ? " descending" : "", of, " dim ", op.dim, " from ",
                      ToString(op.first));
      },
      [&](const ir::Scan& op) { return StrCat("scan ", Name(op.reduction), of, " dim ", op.dim); },
      [&](const ir::Contract& op) {
        return StrCat("contract", of, " batch ", op.batch, " summed ", op.summed);
      },
      [&](const ir::SoftmaxContract& op) {
        return StrCat(op.log_sum_exp ? "softmax_log_sum_exp" : "softmax_contract", of, " batch ",
                      op.batch, op.diagonal ? " diagonal " + ToString(*op.diagonal) : "");
      },
      [&](const ir::Reshape&) { return "reshape" + of; },
      [&](const ir::Permute& op) { return StrCat("permute", of, " dims ", List(op.dims)); },
      [&](const ir::Broadcast& op) { return StrCat("broadcast", of, " dims ", List(op.dims)); },
      [&](const ir::Slice& op) {
        return StrCat("slice", of, " starts ", ToString(op.starts), " steps ", List(op.steps));
      },
      [&](const ir::Window& op) {
        return StrCat("window", of, " dim ", op.dim, " step ", op.step, " dilation ", op.dilation);
      },
      [&](const ir::Pad& op) { return StrCat("pad", of, " low ", ToString(op.low)); },
      [&](const ir::Cat& op) { return StrCat("cat", of, " dim ", op.dim); },
      [&](const ir::Gather& op) { return StrCat("gather", of, " dims ", List(op.dims)); },
      [&](const ir::Scatter& op) {
        return StrCat("scatter", op.combine ? StrCat(" ", Name(*op.combine)) : "", of, " dims ",
                      List(op.dims), Into(op.input), Offset(op.offset));
      },
      [&](const ir::Materialize&) { return "materialize" + of; },
      [&](const ir::Alias& op) { return "alias" + of + Offset(op.offset); },
      [&](const ir::Call& op) {
        return StrCat(op.traits.pure ? "pure call " : "call ", op.name, of);
      },
      [&](const ir::Result& op) { return StrCat("result ", op.position, " of", of); },
      [&](const ir::LibraryMatmul&) { return "library_matmul" + of; },
      [&](const ir::Allocation&) { return "allocation" + of; },
      [&](const ir::StoreInto& op) { return "store" + of + Into(op.target) + Offset(op.offset); },
      [&](const ir::Snapshot&) { return "snapshot" + of; });
}

std::string Names(const std::vector<Value>& values) {
  return absl::StrJoin(values, "", [](std::string* out, Value x) { *out += StrCat(" %", x.id); });
}

}  // namespace

std::string ToString(const Dag& dag) {
  std::string out;
  for (int id = 0; id < dag.size(); ++id) {
    const DagNode& node = dag[id];
    absl::StrAppend(
        &out, "  %", id,
        node.is<ir::Call>() ? "" : StrCat(": ", Name(node.dtype), ToString(node.shape)), " = ",
        Describe(node.op, Names(node.operands)),
        node.has_memory() && !node.strides.empty() ? " strides " + ToString(node.strides) : "",
        "\n");
  }
  for (const auto& [input, value] : dag.updates) {
    absl::StrAppend(&out, "  update %", input.id, " = %", value.id, "\n");
  }
  return StrCat(out, "  output", Names(dag.outputs), "\n");
}

}  // namespace crossfuse
