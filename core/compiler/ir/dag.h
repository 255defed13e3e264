// The compiler's working form of a graph: specialized for one signature, with typed attributes, and
// with memory made explicit by the time that fusion sees it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "crossfuse/graph.h"

namespace crossfuse {

// What a node does. Those without a comment are the Graph methods of the same names.
namespace ir {

// clang-format off
struct Input { int position; };
struct Scalar { int position; };
struct Constant { Literal value; };
struct Size { Expr value; };
struct Iota { int dim; };
struct Pointwise { Op op; };
struct Reduce { Reduction reduction; Dims dims; };
struct Scan { Reduction reduction; int dim; };
// After LowerSorts, one that is left is ascending, along the last dim of i32 or i64 keys.
struct ArgSort { int dim; bool descending; Expr first; };
// Its operands have the shapes [batch..., m..., k...] and [batch..., n..., k...], with `batch` and
// `summed` such dims, and keep their own types. It is [batch..., m..., n...], in their
// AccumulatorType.
struct Contract { int batch; int summed; };
// One result of Graph::SoftmaxContract. Its operands are the scores, [batch..., m..., j], and the
// values, [batch..., j, e].
struct SoftmaxContract { int batch; std::optional<Expr> diagonal; bool log_sum_exp; };
struct Reshape {};
struct Permute { Dims dims; };
struct Broadcast { Dims dims; };
struct Slice { std::vector<Expr> starts; std::vector<int64_t> steps; };
struct Window { int dim; int64_t step; int64_t dilation; };
struct Pad { std::vector<Expr> low; };
struct Cat { int dim; };
struct Gather { Dims dims; };
// UpdateInPlace may give it an `input` to write to, from `offset` on. Its first operand is then an
// alias of that input or of the scatter before it, and only aliases read it.
struct Scatter { Dims dims; std::optional<Reduction> combine; Value input; Expr offset; };
struct Materialize {};
struct Alias { Expr offset; };
struct Call { int position; std::string name; CallTraits traits; };
struct Result { int position; };

// Made by LowerContractions: the device's library multiplies two aliases, of the shapes [batch, m, k]
// and [batch, k, n], into row-major memory.
struct LibraryMatmul {};

// The rest are made by AssignMemory and UpdateInPlace.
// Memory that its operands fill, each a StoreInto of it.
struct Allocation {};
// Writes its operand to the memory of `target`, which may be a later node.
struct StoreInto { Value target; Expr offset; };
// Its operand, computed in full before the update that may overwrite what it reads.
struct Snapshot {};
// clang-format on

using Operation = std::variant<Input, Scalar, Constant, Size, Iota, Pointwise, Reduce, Scan,
                               ArgSort, Contract, SoftmaxContract, Reshape, Permute, Broadcast,
                               Slice, Window, Pad, Cat, Gather, Scatter, Materialize, Alias, Call,
                               Result, LibraryMatmul, Allocation, StoreInto, Snapshot>;

}  // namespace ir

struct DagNode {
  ir::Operation op;
  DType dtype = DType::kF32;
  Shape shape;
  std::vector<Value> operands;
  int origin = -1;  // The node of the user's graph that it came from.
  // Its layout when it is in memory. One that has_memory brings its own, and AssignMemory chooses
  // the others'.
  std::vector<Expr> strides;

  int rank() const { return static_cast<int>(shape.size()); }
  template <typename... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }
  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }
  bool is(Op pointwise) const {
    return is<ir::Pointwise>() && as<ir::Pointwise>()->op == pointwise;
  }

  // It only renames the elements of its operand: see views.h.
  bool is_view() const {
    return is<ir::Reshape, ir::Permute, ir::Broadcast, ir::Slice, ir::Window>();
  }
  // A buffer of the user's graph: memory that the caller or a call can be given as it is.
  bool is_buffer() const { return is<ir::Input, ir::Materialize, ir::Alias, ir::Result>(); }
  // A step of its own, which no generated kernel does.
  bool is_external() const { return is<ir::Call, ir::LibraryMatmul>(); }
  // No generated kernel can compute it, so its users load it.
  bool only_in_memory() const {
    return is<ir::Input, ir::Result, ir::Alias, ir::Allocation, ir::LibraryMatmul>();
  }
  bool must_be_stored() const { return is<ir::Materialize, ir::StoreInto, ir::Scatter>(); }
  bool has_memory() const { return only_in_memory() || must_be_stored(); }

  // The node to whose memory it writes, if it has none of its own.
  Value target() const;
  // Where its first element lies in the memory of its owner.
  Expr offset() const;
  // The dims along which a Reduce, a Scan or an ArgSort runs.
  Dims stage_dims() const;
};

// Operands come before their users, and readers of an input before the store that updates it. An
// alias's operand is never an alias.
struct Dag {
  std::vector<DagNode> nodes;
  std::vector<Value> inputs, outputs;
  std::vector<InputUpdate> updates;
  // The symbols' values in the call that the plan is first made for. They guide choices that
  // affect only speed.
  std::vector<int64_t> hints;

  int size() const { return static_cast<int>(nodes.size()); }
  const DagNode& operator[](Value x) const { return nodes[x.id]; }
  const DagNode& operator[](int id) const { return nodes[id]; }
  Value Append(DagNode node);
  // A node of one operand, with that operand's type. It is not yet appended.
  DagNode Unary(ir::Operation op, Value x, Shape shape, int origin) const;

  // The node whose contents a load of this one sees: itself, or an alias's base.
  int Source(int id) const { return nodes[id].is<ir::Alias>() ? nodes[id].operands[0].id : id; }
  // The node that owns the memory in which this one is stored.
  int Owner(int id) const;
  double Hint(const Expr& e) const { return static_cast<double>(Evaluate(e, hints)); }
  double Elements(int id) const;
  // What reading all of it would move. Repeated elements of a buffer count once.
  double Bytes(int id) const;
  // The sizes of the dims that a Reduce or a Contract removes.
  Shape ReducedSizes(const DagNode& reduce) const;
  Expr ReducedCount(const DagNode& reduce) const { return Product(ReducedSizes(reduce)); }
  // Whether it is a Reduce over a window small enough to be written out as pointwise ops.
  bool IsUnrolled(const DagNode& node) const;
  // A Scan, an ArgSort, or a Reduce that is not unrolled.
  bool IsStage(const DagNode& node) const;
};

// The operands whose values a kernel needs in order to compute the node.
absl::Span<const Value> ComputedFrom(const DagNode& node);

bool Contains(const Dims& dims, int dim);
bool IsEmpty(const Shape& shape);  // Known to have no elements.
Shape WithoutOnes(const Shape& shape);

// Checks references, types, ranks and what each kind says above.
absl::Status Verify(const Dag& dag);
std::string ToString(const Dag& dag);

}  // namespace crossfuse
