// A tensor program: SSA over logical shapes, which may be symbolic.
//
// Nothing is implicit. Pointwise operands have one shape and one type, and every cast and broadcast
// is a node. Values have no strides; only buffers do, which are inputs, results of calls, and what
// Materialize and Alias give.
//
// Nodes are only ever appended. Each method checks its arguments, and the first mistake is kept in
// status() and makes that and every later call return an invalid Value, so one check at the end is
// enough. What cannot be decided from symbolic sizes becomes a requirement that is checked when
// the program runs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/dtype.h"
#include "crossfuse/device_api/expr.h"
#include "crossfuse/device_api/limits.h"
#include "crossfuse/device_api/op.h"

namespace crossfuse {

using Shape = std::vector<Expr>;
using Dims = std::vector<int>;  // Counted from 0, never from the end.

struct Value {
  int32_t id = -1;  // The node's position in its graph.
  bool valid() const { return id >= 0; }
  friend bool operator==(Value, Value) = default;
};

// Sums and products of f16 and bf16 accumulate in f32 and round once; integers wrap. The result has
// the operand's type, but for the two that give an i64: a row-major position within the reduced
// dims. Combiner has the rules for NaN and ties. kMin, kMax and the arg forms need an element.
enum class Reduction {
  kSum,
  kProd,
  kMin,
  kMax,
  kArgMin,
  kArgMax,
  kMean,  // Floats only. With the next it forms one stable pass; alone, divide a sum instead.
  kM2,    // Floats only: the sum of squared deviations from the mean.
};

absl::string_view Name(Reduction reduction);
// The stage of a kernel that computes it, whose Info has its traits.
Combiner CombinerOf(Reduction reduction);

// What the compiler may assume of a call.
struct CallTraits {
  // Its results follow from its operands and the symbols alone, and it has no other effect. It may
  // then run later than calls that were added after it.
  bool pure = false;
};

// The dims that a contraction pairs: a_batch[i] with b_batch[i], and a_summed[i] with b_summed[i].
struct ContractDims {
  Dims a_batch, b_batch;
  Dims a_summed, b_summed;

  // Those of [..., m, k] times [..., k, n].
  static ContractDims OfMatmul(int rank);

  // Operand 0 is a, and 1 is b.
  const Dims& batch(int operand) const { return operand == 0 ? a_batch : b_batch; }
  const Dims& summed(int operand) const { return operand == 0 ? a_summed : b_summed; }
  // All of an operand's dims: its batch dims, then those that are not named, then its summed dims.
  Dims Order(int operand, int rank) const;

  friend bool operator==(const ContractDims&, const ContractDims&) = default;
};

// The type in which a contraction sums the products of such operands: f32, f64, i32 or i64.
DType AccumulatorType(DType operand);

// The two results of Graph::SoftmaxContract, each a node of its own, so that either may go unused.
struct SoftmaxResults {
  Value output, log_sum_exp;
};

// Each kind is made by the Graph method of its name, and holds that method's arguments.
enum class NodeKind {
  kInput,        // ref: position among the inputs
  kScalar,       // ref: position among the scalars
  kConstant,     // literal
  kSize,         // sizes: {the expression}
  kIota,         // dims: {dim}
  kPointwise,    // op
  kReduce,       // reduction, dims (ascending)
  kScan,         // reduction, dims: {dim}
  kReshape,      //
  kPermute,      // dims
  kBroadcast,    // dims
  kSlice,        // sizes: starts; steps
  kPad,          // operands: {x, fill}; sizes: the low amounts
  kCat,          // dims: {dim}
  kGather,       // operands: {x, indices...}; dims
  kScatter,      // operands: {x, updates, indices...}; dims; reduction if `combines`
  kMaterialize,  // sizes: strides
  kAlias,        // sizes: strides; offset
  kCall,         // name; traits; ref: position among the calls. Has no value itself.
  kResult,       // operands: {call}; ref: which result; sizes: strides
  kContract,     // contraction
  // operands: {scores, values}; sizes: {diagonal}, if any; ref: 0 for the output, and 1 for the
  // log-sum-exp. All but two of the values' dims are batch dims.
  kSoftmaxContract,
  kWindow,   // dims: {dim}; steps: {step, dilation}
  kArgSort,  // dims: {dim}; sizes: {first}; ref: 1 if descending
};

absl::string_view Name(NodeKind kind);

struct Node {
  NodeKind kind = NodeKind::kInput;
  DType dtype = DType::kF32;
  Shape shape;
  std::vector<Value> operands;

  Op op = Op::kCast;
  Reduction reduction = Reduction::kSum;
  bool combines = false;
  Dims dims;
  std::vector<Expr> sizes;
  std::vector<int64_t> steps;
  Expr offset;
  Literal literal;
  int32_t ref = 0;
  std::string name;  // An input's or scalar's, or what a call calls.
  CallTraits traits;
  ContractDims contraction;

  int rank() const { return static_cast<int>(shape.size()); }
  bool is_buffer() const {
    return kind == NodeKind::kInput || kind == NodeKind::kMaterialize || kind == NodeKind::kAlias ||
           kind == NodeKind::kResult;
  }
};

struct SymbolInfo {
  std::string name;
  Expr expr;
};

// Must be >= 0 when the program runs.
struct Requirement {
  Expr expr;
  std::string message;
};

struct InputUpdate {
  Value input;
  Value value;
};

// Where nodes came from, for the error that a bad index or an integer division by zero raises:
//
//   embedding: index 12 is out of range for size 10, at model.py:41
//   op         message                                  location
struct Label {
  std::string op;        // If empty, the node's own: gather, scatter, div or rem.
  std::string location;  // May be empty.
  std::string message;   // If empty, what the check found.
};

class Graph {
 public:
  // Labels the nodes that are added from now on. Labels change no kernel, and are not printed.
  void SetLabel(Label label);
  // The error of a node whose run-time check found `problem`.
  std::string DescribeFault(Value x, absl::string_view problem) const;

  // A run-time integer in [min, max]. It is bound by an input that has it as a size, or else by
  // the caller. Names are identifiers.
  Expr Symbol(absl::string_view name, int64_t min = 0, int64_t max = kNoUpperBound);
  void Require(const Expr& non_negative, absl::string_view message);

  // A tensor argument. It may have any offset and any strides that are not negative.
  Value Input(DType dtype, Shape shape, absl::string_view name = "");
  // An argument of rank 0 that is passed by value, so that changing it costs nothing.
  Value Scalar(DType dtype, absl::string_view name = "");

  Value Constant(Literal literal);   // Rank 0.
  Value Size(const Expr& expr);      // An i64 of rank 0.
  Value Iota(Shape shape, int dim);  // Each element's i64 position along `dim`.

  // On f16 and bf16, arithmetic is done in f32 and rounded. For kCast and kBitcast, see below.
  Value Pointwise(Op op, std::vector<Value> operands);
  Value Cast(Value x, DType dtype);
  Value Bitcast(Value x, DType dtype);

  // The reduced dims are dropped.
  Value Reduce(Reduction reduction, Value x, Dims dims);
  // An inclusive running sum, prod, min or max.
  Value Scan(Reduction reduction, Value x, int dim);
  // The i64 positions along `dim` of the elements that sorting would put at `first` and after it:
  // `count` of them, which must exist. Equal elements keep their order, in both directions. The two
  // zeros are equal, and so are all NaNs, which are the largest. The dim is shorter than 2^31.
  Value ArgSort(Value x, int dim, bool descending, const Expr& first, const Expr& count);
  // The sum of a * b over the summed dims, for each position along the others. The result has the
  // batch dims, then a's other dims, then b's. It sums as Reduce does, and a product need not be
  // rounded before it is added. The operands have one type, which is also the result's, except that
  // f16 and bf16 may give f32, and that i8 and u8, in any mix, may give i32.
  Value Contract(Value a, Value b, ContractDims dims, DType result);
  // The contraction of [..., m, k] with [..., k, n], with one type and the same leading dims.
  Value Matmul(Value a, Value b);
  // softmax(scores) times values, and the scores' log-sum-exp, both along j and in the scores'
  // type. The scores are [batch..., m..., j] and the values [batch..., j, e], with `batch` such
  // dims, and the scores have the values' ComputeType. A weight may be rounded to the values' type
  // before it is normalized. A row with no score above -inf gives 0 and -inf, and one with NaN or
  // +inf gives NaN. With a diagonal, position q of the last m dim has terms only for j <= q +
  // diagonal. Other scores are ignored, and a value that is not finite may or may not reach rows
  // without its term.
  SoftmaxResults SoftmaxContract(Value scores, Value values, int batch,
                                 std::optional<Expr> diagonal = std::nullopt);

  Value Reshape(Value x, Shape shape);  // In row-major order.
  Value Permute(Value x, Dims dims);    // Dim i of the result is dims[i] of x.
  // Dim i of x becomes dims[i] (ascending) of the result, and has that size or the constant size 1.
  Value Broadcast(Value x, Shape shape, Dims dims);
  // Element j along dim d is x's starts[d] + j * steps[d], which must exist. Steps may be negative.
  Value Slice(Value x, std::vector<Expr> starts, std::vector<int64_t> steps, Shape shape);
  // `count` windows of `size` elements along `dim`. That dim then counts the windows, and a new
  // last dim their elements. Element j of window i is x's i * step + j * dilation, which must
  // exist.
  Value Window(Value x, int dim, const Expr& count, const Expr& size, int64_t step = 1,
               int64_t dilation = 1);
  // Adds low[d] and high[d] elements of `fill`, which has rank 0. Negative amounts remove elements.
  Value Pad(Value x, Value fill, std::vector<Expr> low, std::vector<Expr> high);
  Value Cat(std::vector<Value> parts, int dim);

  // The i64 `indices`, one for each of `dims` (ascending), have one shape I. The result's shape is
  // I followed by x's other dims. An index outside [0, size) is an error at run time; it may go
  // unnoticed where nothing uses the element.
  Value Gather(Value x, std::vector<Value> indices, Dims dims);
  // x, with the elements that the same Gather would read replaced by `updates`, or combined with
  // them by sum, prod, min or max. Of several replacements of one element, any one stays.
  Value Scatter(Value x, Value updates, std::vector<Value> indices, Dims dims,
                std::optional<Reduction> combine = std::nullopt);

  // x, in fresh memory with these strides. They must not make two elements share an address,
  // except for a stride of 0 along a dim where x does not vary.
  Value Materialize(Value x, std::vector<Expr> strides);
  // Another view of a buffer's memory; `offset` counts elements from that buffer's first. It must
  // lie between the first and last elements of the buffer that began the chain of aliases.
  Value Alias(Value buffer, Shape shape, std::vector<Expr> strides, Expr offset);

  // Hands the operands to the host, which runs something that Crossfuse does not. No call is
  // dropped, and those that are not pure happen in the order in which they were added. A call must
  // not write to its operands. It can read the program's symbols. Operands that are not buffers
  // arrive row-major.
  Value Call(absl::string_view name, std::vector<Value> operands, CallTraits traits = {});
  // The tensor that a call returns in position `index`. The host makes it have these strides.
  Value Result(Value call, int index, DType dtype, Shape shape, std::vector<Expr> strides);

  // A buffer is returned as it is, sharing memory with whatever it shares memory with. Any other
  // value is returned in fresh row-major memory.
  void Output(Value x);
  // By the time the program ends, the input's memory holds `value`. Every node sees the old
  // contents; outputs that share the input's memory see the new.
  void Update(Value input, Value value);

  const absl::Status& status() const { return status_; }
  // Records a mistake found by a function that builds on these, unless one is recorded already.
  Value Fail(absl::string_view op, absl::string_view problem);
  // Returns the recorded mistake and forgets it. The failed call added no node.
  absl::Status TakeStatus();

  int size() const { return static_cast<int>(nodes_.size()); }
  bool contains(Value x) const { return x.id >= 0 && x.id < size(); }
  // For an invalid Value, a node of rank 0, so that code which builds on it can run to its end.
  const Node& node(Value x) const;
  const Node& node(int id) const { return node(Value{id}); }
  DType dtype(Value x) const { return node(x).dtype; }
  Shape shape(Value x) const { return node(x).shape; }
  int rank(Value x) const { return node(x).rank(); }

  const std::vector<SymbolInfo>& symbols() const { return symbols_; }
  const std::vector<Requirement>& requirements() const { return requirements_; }
  const std::vector<Value>& inputs() const { return inputs_; }
  const std::vector<Value>& scalars() const { return scalars_; }
  const std::vector<Value>& calls() const { return calls_; }
  const std::vector<Value>& outputs() const { return outputs_; }
  const std::vector<InputUpdate>& updates() const { return updates_; }

  // Adds a node like `node`, which may come from another graph with the same symbols, through the
  // method of its kind. Passes are written with this.
  Value Add(const Node& node);

  std::string Describe(const Expr& expr) const;  // With the symbols' names.
  std::string Describe(const Shape& shape) const;
  std::string Describe(Value x) const;  // Such as "f32[n, 8]".

 private:
  Value Append(Node node);
  Value Apply(Op op, std::vector<Value> operands, DType target);
  Value AddContraction(absl::string_view op, Value a, Value b, ContractDims dims, DType result);
  Value AddSoftmaxResult(Value scores, Value values, std::vector<Expr> diagonal, int result);
  bool Check(absl::string_view op, absl::Span<const Value> operands);
  bool CheckSizes(absl::string_view op, absl::Span<const Expr> sizes);
  bool CheckShape(absl::string_view op, const Shape& shape);
  bool CheckStrides(absl::string_view op, const Shape& shape, absl::Span<const Expr> strides);
  bool CheckDims(absl::string_view op, const Dims& dims, int rank);
  bool Need(absl::string_view op, const Expr& non_negative, absl::string_view problem);
  bool NeedEqual(absl::string_view op, const Expr& a, const Expr& b, absl::string_view problem);
  bool NeedShape(absl::string_view op, Value x, const Shape& shape);
  std::optional<Shape> GatherShape(absl::string_view op, Value x, const std::vector<Value>& indices,
                                   const Dims& dims);

  absl::Status status_;
  std::vector<SymbolInfo> symbols_;
  std::vector<Requirement> requirements_;
  std::vector<Node> nodes_;
  std::vector<Value> inputs_, scalars_, calls_, outputs_;
  std::vector<InputUpdate> updates_;
  std::vector<std::pair<int, Label>> labels_;  // Each with the first node that it covers.
};

// The strides of a dense row-major tensor.
std::vector<Expr> RowMajorStrides(const Shape& shape);

}  // namespace crossfuse
