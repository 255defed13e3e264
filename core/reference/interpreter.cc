// Walks a graph's nodes in order.
#include <utility>
#include <vector>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/reference_parts.h"
#include "crossfuse/reference.h"
#include "reference/kernels.h"

namespace crossfuse {
namespace reference {
namespace {

Sizes EvaluateAll(const std::vector<Expr>& exprs, absl::Span<const int64_t> symbols) {
  Sizes values;
  for (const Expr& expr : exprs) values.push_back(Evaluate(expr, symbols));
  return values;
}

absl::StatusOr<Tensor> Allocate(Host* host, DType dtype, const Sizes& sizes, const Sizes& strides) {
  return host != nullptr ? host->Allocate(dtype, sizes, strides, nullptr)
                         : Tensor::Empty(dtype, sizes, strides);
}

absl::StatusOr<Tensor> FreshCopy(Host* host, const Tensor& x, const Sizes& strides) {
  XF_ASSIGN_OR_RETURN(Tensor copy, Allocate(host, x.dtype, x.sizes, strides));
  Copy(x, copy);
  return copy;
}

absl::Status Pointwise(Op op, absl::Span<const Tensor> operands, const Tensor& out) {
  const size_t arity = operands.size();
  std::array<Tensor, 3> dense;
  std::array<int, 3> bytes = {};
  for (size_t k = 0; k < arity; ++k) {
    XF_ASSIGN_OR_RETURN(dense[k], RowMajor(operands[k]));
    bytes[k] = ByteSize(operands[k].dtype);
  }
  const int out_bytes = ByteSize(out.dtype);
  Operands elements = {};
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    for (size_t k = 0; k < arity; ++k) elements[k] = LoadBits(dense[k].data(), bytes[k], i);
    const std::optional<uint64_t> result = Apply(op, operands.back().dtype, out.dtype, elements);
    if (!result) {
      return absl::OutOfRangeError("integer division by zero");
    }
    StoreBits(out.data(), out_bytes, i, *result);
  }
  return absl::OkStatus();
}

absl::Status Fill(const Node& node, absl::Span<const Tensor> operands,
                  absl::Span<const int64_t> symbols, const Tensor& out) {
  const Sizes sizes = EvaluateAll(node.sizes, symbols);
  switch (node.kind) {
    case NodeKind::kConstant:
      StoreBits(out.data(), ByteSize(out.dtype), 0, node.literal.bits);
      break;
    case NodeKind::kSize: StoreBits(out.data(), 8, 0, sizes[0]); break;
    case NodeKind::kIota: Iota(node.dims[0], out); break;
    case NodeKind::kPointwise: return Pointwise(node.op, operands, out);
    case NodeKind::kReduce: return Reduce(node.reduction, operands[0], node.dims, out);
    case NodeKind::kScan: return Scan(node.reduction, operands[0], node.dims[0], out);
    case NodeKind::kArgSort:
      return ArgSort(operands[0], node.dims[0], node.ref != 0, sizes[0], out);
    case NodeKind::kContract: return Contract(operands[0], operands[1], node.contraction, out);
    case NodeKind::kSoftmaxContract:
      return SoftmaxContract(operands[0], operands[1],
                             sizes.empty() ? std::nullopt : std::optional(sizes[0]), node.ref == 1,
                             out);
    case NodeKind::kReshape:
      Copy(operands[0], View(out, operands[0].sizes, RowMajorStrides(operands[0].sizes)));
      break;
    case NodeKind::kPermute: Copy(Permuted(operands[0], node.dims), out); break;
    case NodeKind::kBroadcast: Broadcast(operands[0], node.dims, out); break;
    case NodeKind::kSlice: Slice(operands[0], sizes, node.steps, out); break;
    case NodeKind::kWindow:
      Window(operands[0], node.dims[0], node.steps[0], node.steps[1], out);
      break;
    case NodeKind::kPad: Pad(operands[0], operands[1], sizes, out); break;
    case NodeKind::kCat: Cat(operands, node.dims[0], out); break;
    case NodeKind::kGather: return Gather(operands[0], operands.subspan(1), node.dims, out);
    case NodeKind::kScatter:
      return Scatter(operands[0], operands[1], operands.subspan(2), node.dims,
                     node.combines ? std::optional(node.reduction) : std::nullopt, out);
    default:
      return Invalid("the value of an input, scalar, call or result comes from outside the graph");
  }
  return absl::OkStatus();
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, const Arguments& arguments, std::vector<int64_t> symbols,
              Host* host)
      : graph_(graph),
        arguments_(arguments),
        symbols_(std::move(symbols)),
        host_(host),
        values_(graph.size()),
        uses_(graph.size(), 0) {}

  absl::StatusOr<std::vector<Tensor>> Run() {
    CountUses();
    for (int id = 0; id < graph_.size(); ++id) {
      const absl::Status status = Step(id);
      if (absl::IsOutOfRange(status) && graph_.node(id).kind != NodeKind::kCall) {
        return absl::OutOfRangeError(graph_.DescribeFault({id}, status.message()));
      }
      XF_RETURN_IF_ERROR(status);
      for (const Value operand : graph_.node(id).operands) {
        if (--uses_[operand.id] == 0) values_[operand.id] = Tensor();
      }
    }
    std::vector<Tensor> outputs, updates;
    for (const Value output : graph_.outputs()) {
      XF_ASSIGN_OR_RETURN(outputs.emplace_back(), Export(output));
    }
    // A new value may be a view of an input, so all are read before any is written.
    for (const InputUpdate& update : graph_.updates()) {
      const Tensor& value = values_[update.value.id];
      XF_ASSIGN_OR_RETURN(updates.emplace_back(), FreshCopy(nullptr, value, {}));
    }
    for (size_t i = 0; i < updates.size(); ++i) {
      Copy(updates[i], values_[graph_.updates()[i].input.id]);
    }
    return outputs;
  }

 private:
  void CountUses() {
    for (int id = 0; id < graph_.size(); ++id) {
      for (const Value operand : graph_.node(id).operands) ++uses_[operand.id];
    }
    for (const Value output : graph_.outputs()) ++uses_[output.id];
    for (const InputUpdate& update : graph_.updates()) {
      ++uses_[update.input.id];
      ++uses_[update.value.id];
    }
  }

  // A value as the world outside the graph gets it.
  absl::StatusOr<Tensor> Export(Value x) {
    const Tensor& value = values_[x.id];
    if (graph_.node(x).is_buffer()) return value;
    return FreshCopy(host_, value, RowMajorStrides(value.sizes));
  }

  absl::Status Step(int id) {
    const Node& node = graph_.node(id);
    if (node.kind == NodeKind::kCall) return Call(id);
    if (node.kind == NodeKind::kResult) return absl::OkStatus();
    if (node.kind == NodeKind::kAlias) {
      XF_RETURN_IF_ERROR(CheckAlias(graph_, Value{id}, arguments_.inputs, symbols_));
    }
    if (node.kind == NodeKind::kInput) {
      values_[id] = arguments_.inputs[node.ref];
    } else if (node.kind == NodeKind::kScalar) {
      XF_ASSIGN_OR_RETURN(values_[id], Tensor::Empty(node.dtype, {}));
      StoreBits(values_[id].data(), ByteSize(node.dtype), 0, arguments_.scalars[node.ref].bits);
    } else {
      std::vector<Tensor> operands;
      for (const Value operand : node.operands) operands.push_back(values_[operand.id]);
      XF_ASSIGN_OR_RETURN(values_[id], EvaluateNode(node, operands, symbols_, host_));
    }
    return absl::OkStatus();
  }

  // Runs a call, and gives each of its Result nodes its value.
  absl::Status Call(int id) {
    const Node& call = graph_.node(id);
    if (host_ == nullptr) return Invalid("the graph calls '", call.name, "', but there is no host");
    std::vector<Tensor> operands, results;
    for (const Value operand : call.operands) {
      XF_ASSIGN_OR_RETURN(operands.emplace_back(), Export(operand));
    }
    std::vector<int> readers;
    for (int later = id + 1; readers.size() < uses_[id] && later < graph_.size(); ++later) {
      const Node& node = graph_.node(later);
      if (node.kind != NodeKind::kResult || node.operands[0].id != id) continue;
      readers.push_back(later);
      if (results.size() <= node.ref) results.resize(node.ref + 1);
      results[node.ref] = {.dtype = node.dtype,
                           .sizes = EvaluateAll(node.shape, symbols_),
                           .strides = EvaluateAll(node.sizes, symbols_)};
    }
    XF_RETURN_IF_ERROR(
        host_->Call(call.ref, call.name, operands, symbols_, absl::MakeSpan(results)));
    for (const int reader : readers) {
      const Node& node = graph_.node(reader);
      const Tensor& result = results[node.ref];
      if (result.dtype != node.dtype || result.sizes != EvaluateAll(node.shape, symbols_) ||
          result.strides.size() != result.sizes.size() || result.device != nullptr ||
          (result.base == nullptr && result.numel() != 0)) {
        return Invalid("result ", node.ref, " of the call '", call.name,
                       "' is not a host tensor of type ", graph_.Describe(Value{reader}));
      }
      values_[reader] = result;
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  const Arguments& arguments_;
  const std::vector<int64_t> symbols_;
  Host* host_;
  std::vector<Tensor> values_;
  std::vector<int> uses_;  // Those still to come.
};

}  // namespace

absl::Status CheckAlias(const Graph& graph, Value alias, absl::Span<const Tensor> inputs,
                        absl::Span<const int64_t> symbols) {
  const Node& node = graph.node(alias);
  Value first = alias;  // The buffer that began the chain, and where the view starts in it.
  Expr start = 0;
  for (; graph.node(first).kind == NodeKind::kAlias; first = graph.node(first).operands[0]) {
    start = start + graph.node(first).offset;
  }
  const Tensor view{.dtype = DType::kU8,
                    .sizes = EvaluateAll(node.shape, symbols),
                    .strides = EvaluateAll(node.sizes, symbols)};
  const Node& buffer = graph.node(first);
  const Tensor base{.dtype = DType::kU8,
                    .sizes = EvaluateAll(buffer.shape, symbols),
                    .strides = buffer.kind == NodeKind::kInput
                                   ? inputs[buffer.ref].strides
                                   : EvaluateAll(buffer.sizes, symbols)};
  XF_RETURN_IF_ERROR(view.CheckLayout());
  const int64_t offset = Evaluate(start, symbols);
  if (view.numel() == 0 || (offset >= 0 && offset <= base.span_bytes() - view.span_bytes())) {
    return absl::OkStatus();
  }
  return Invalid("alias: ", graph.Describe(alias), " reaches outside the memory of ",
                 graph.Describe(first));
}

absl::StatusOr<Tensor> EvaluateNode(const Node& node, absl::Span<const Tensor> operands,
                                    absl::Span<const int64_t> symbols, Host* host) {
  const Sizes sizes = EvaluateAll(node.shape, symbols);
  if (node.kind == NodeKind::kMaterialize) {
    return FreshCopy(host, operands[0], EvaluateAll(node.sizes, symbols));
  }
  if (node.kind == NodeKind::kAlias) {
    const Sizes strides = EvaluateAll(node.sizes, symbols);
    const int64_t offset = Evaluate(node.offset, symbols);
    if (host != nullptr) return host->View(operands[0], sizes, strides, offset);
    return View(operands[0], sizes, strides, offset);
  }
  XF_ASSIGN_OR_RETURN(Tensor out, Tensor::Empty(node.dtype, sizes));
  XF_RETURN_IF_ERROR(Fill(node, operands, symbols, out));
  return out;
}

}  // namespace reference

absl::StatusOr<std::vector<Tensor>> RunReference(const Graph& graph, const Arguments& arguments,
                                                 Host* host) {
  XF_RETURN_IF_ERROR(graph.status());
  XF_ASSIGN_OR_RETURN(std::vector<int64_t> symbols, BindSymbols(graph, arguments));
  for (size_t i = 0; i < arguments.inputs.size(); ++i) {
    if (arguments.inputs[i].device != nullptr) {
      return Invalid("the reference needs host tensors, but input ", i, " is on a device");
    }
  }
  return reference::Interpreter(graph, arguments, std::move(symbols), host).Run();
}

}  // namespace crossfuse
