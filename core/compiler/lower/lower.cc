#include "compiler/lower/lower.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "compiler/lower/anchor.h"
#include "compiler/lower/arrange_axes.h"
#include "compiler/lower/body_builder.h"
#include "compiler/lower/domain.h"
#include "compiler/lower/legality.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/match.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse {
namespace {

using Kind = Instr::Kind;

// Limits on a fused group. They bound compile time, register pressure and the depth of recursion.
constexpr size_t kMaxVisits = 2000;
constexpr size_t kMaxInstructions = 768;
constexpr size_t kMaxStages = 12;
constexpr int kMaxIndexComplexity = 400;
constexpr absl::string_view kTooLarge = "the kernel would be too large";
// A guard of fewer conditions is not worth searching for those that others imply.
constexpr size_t kShortGuard = 8;
// A column stage keeps a partial result for every column.
constexpr double kMaxColumnsOfColumnStage = 16384;

bool IsPosition(Reduction reduction) { return Info(CombinerOf(reduction)).takes_position; }

class Lowerer {
 public:
  Lowerer(const Dag& dag, const std::vector<bool>& is_root, const Domain& domain,
          std::vector<int> computed, bool limited)
      : dag_(dag),
        is_root_(is_root),
        domain_(domain),
        limited_(limited),
        out_{.section = domain.grid(), .computed = std::move(computed)},
        body_(out_.section) {}

  absl::StatusOr<Lowered> Run(absl::Span<const int> stored) {
    for (int id : stored) {
      if (dag_[id].is<ir::Scatter>()) {
        if (stored.size() > 1 || out_.section.inner_axes() != 0) Refuse("a scatter runs alone");
        if (refusal_.empty()) StoreScattered(id);
      } else if (const std::optional<Domain::Position> at = domain_.PositionOf(id)) {
        const int32_t value = Emit(id, Intern(at->index, {}));
        out_.section.stores.push_back({.scope = at->scope,
                                       .buffer = BufferOf(id, Access::kWrite),
                                       .index = Address(id, at->index),
                                       .value = value,
                                       .axes = at->axes});
      } else {
        Refuse("their results do not fit one grid of rows and columns");
      }
      const Section& section = out_.section;
      if (limited_ &&
          (section.body.size() > kMaxInstructions || section.stages.size() > kMaxStages))
        Refuse(kTooLarge);
      if (!refusal_.empty()) return absl::FailedPreconditionError(refusal_);
    }
    return std::move(out_);
  }

 private:
  // Which element of a value is wanted. The index is in range wherever the guard holds.
  struct Element {
    Index index;
    Guard guard;
  };

  int Intern(Index index, Guard guard) {
    for (const Expr& e : index) {
      if (limited_ && e.complexity() > kMaxIndexComplexity) Refuse("an index would be too complex");
    }
    const auto [it, fresh] = element_numbers_.try_emplace({index, guard}, std::ssize(elements_));
    if (fresh) elements_.push_back({std::move(index), std::move(guard)});
    return it->second;
  }

  int32_t Refuse(absl::string_view reason, DType dtype = DType::kF32) {
    if (refusal_.empty()) refusal_ = std::string(reason);
    return body_.Constant({dtype, 0});
  }

  int32_t Emit(Value x, Index index, Guard guard) {
    return Emit(x.id, Intern(std::move(index), std::move(guard)));
  }

  int32_t Emit(int id, int element) {
    if (const auto it = emitted_.find({id, element}); it != emitted_.end()) return it->second;
    const DagNode& node = dag_[id];
    if (limited_ && ++visits_ > kMaxVisits) Refuse(kTooLarge);
    const bool computed = std::ranges::binary_search(out_.computed, id);
    int32_t value = 0;
    if (!refusal_.empty() || Never(elements_[element].guard) || IsEmpty(node.shape)) {
      value = body_.Constant({node.dtype, 0});
    } else if (computed && node.is<ir::Pointwise>()) {
      std::vector<int32_t> operands;
      for (Value operand : node.operands) operands.push_back(Emit(operand.id, element));
      body_.TagChecks(node.origin);
      value = body_.Apply(node.as<ir::Pointwise>()->op, std::move(operands), node.dtype,
                          elements_[element].guard);
    } else {
      const Element simpler = SimplifyGuard(elements_[element], node.shape);
      value = computed ? Compute(node, simpler.index, simpler.guard)
                       : Load(id, simpler.index, simpler.guard);
    }
    return emitted_[{id, element}] = value;
  }

  static bool Never(const Guard& guard) {
    return std::ranges::any_of(guard, [](const Expr& condition) { return condition.max() < 0; });
  }

  static bool Implies(const Expr& a, const Expr& b) {
    if (!a.terms().empty() && a.terms() == b.terms()) return a.constant() <= b.constant();
    return b.Contains(VarKind::kSymbol) && (b - a).min() >= 0;
  }

  static Guard With(Guard guard, const Guard& more) {
    for (const Expr& condition : more) {
      if (IsNonNegative(condition) || std::ranges::find(guard, condition) != guard.end()) continue;
      // Nested pads and cats bound one index again and again, and only the tightest bound matters.
      if (guard.size() >= kShortGuard) {
        if (std::ranges::any_of(guard, [&](auto& old) { return Implies(old, condition); }))
          continue;
        std::erase_if(guard, [&](const Expr& old) { return Implies(condition, old); });
      }
      guard.push_back(condition);
    }
    return guard;
  }

  // An index that is always in range needs no guard, which lets guarded uses share one value.
  // Conditions on symbols alone stay: they say that a tensor has elements at all.
  static Element SimplifyGuard(Element element, const Shape& shape) {
    bool in_range = !element.guard.empty();
    for (size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] == 1) element.index[d] = 0;
      in_range = in_range && shape[d].min() >= 1 && IsNonNegative(element.index[d]) &&
                 IsNonNegative(shape[d] - 1 - element.index[d]);
    }
    if (in_range) {
      std::erase_if(element.guard,
                    [](const Expr& e) { return e.axes() || e.Contains(VarKind::kValue); });
    }
    return element;
  }

  Expr Address(int id, const Index& index) const {
    return dag_[id].offset() + Dot(index, dag_[id].strides);
  }

  int32_t BufferOf(int id, Access access) {
    const int owner = dag_.Owner(id);
    const int32_t number = std::ranges::find(out_.owners, owner) - out_.owners.begin();
    if (number == std::ssize(out_.owners)) {
      out_.owners.push_back(owner);
      out_.buffers.push_back({dag_[owner].dtype, access});
    } else if (out_.buffers[number].access != access) {
      out_.buffers[number].access = Access::kReadWrite;
    }
    return number;
  }

  int32_t Load(int id, const Index& index, const Guard& guard) {
    return body_.Load(BufferOf(id, Access::kRead), dag_[id].dtype, Address(id, index), guard);
  }

  int32_t Compute(const DagNode& node, const Index& index, const Guard& guard) {
    return Match(
        node.op,
        [&](const ir::Scalar& op) {
          return body_.Add({.kind = Kind::kScalar, .dtype = node.dtype, .ref = op.position});
        },
        [&](const ir::Constant& op) { return body_.Constant(op.value); },
        [&](const ir::Size& op) { return body_.Index(op.value); },
        [&](const ir::Iota& op) { return body_.Index(index[op.dim]); },
        [&](const ir::Pad&) { return Pad(node, index, guard); },
        [&](const ir::Cat&) { return Cat(node, index, guard); },
        [&](const ir::Gather&) { return Gather(node, index, guard); },
        [&](const ir::Scan&) { return Scan(node, index, guard); },
        [&](const ir::ArgSort&) { return ArgSort(node, index, guard); },
        [&](const ir::Contract&) { return Contract(node, index, guard); },
        [&](const ir::SoftmaxContract&) { return SoftmaxContract(node, index, guard); },
        [&](const ir::Reduce&) {
          if (dag_.IsUnrolled(node)) return Unroll(node, index, guard);
          return is_root_[IdOf(node)] ? Reduce(node, index, guard) : Statistic(node, index, guard);
        },
        [&](const auto&) {
          if (node.is_view()) return Emit(node.operands[0], OperandIndex(dag_, node, index), guard);
          if (node.is<ir::Materialize, ir::StoreInto, ir::Snapshot>())
            return Emit(node.operands[0], index, guard);
          return Refuse("a scatter's result has to be read from memory", node.dtype);
        });
  }

  int32_t Choose(const Guard& conditions, absl::FunctionRef<int32_t()> inside,
                 absl::FunctionRef<int32_t()> outside) {
    const Guard open = With({}, conditions);
    if (Never(open)) return outside();
    const int32_t first = inside();
    if (open.empty()) return first;
    const int32_t second = outside();
    return body_.Apply(Op::kSelect, {body_.Test(open), first, second}, body_.TypeOf(first));
  }

  int32_t Pad(const DagNode& node, const Index& index, const Guard& guard) {
    const Shape& inner = dag_[node.operands[0]].shape;
    Index from;
    Guard inside;
    for (int d = 0; d < node.rank(); ++d) {
      const Expr& low = node.as<ir::Pad>()->low[d];
      from.push_back(index[d] - low);
      if (!IsNonNegative(-low)) inside.push_back(from[d]);
      if (!IsNonNegative(inner[d] + low - node.shape[d])) inside.push_back(inner[d] - 1 - from[d]);
    }
    return Choose(
        inside, [&] { return Emit(node.operands[0], from, With(guard, inside)); },
        [&] { return Emit(node.operands[1], {}, guard); });
  }

  // The parts from `first` on, which begins at `start`.
  int32_t Cat(const DagNode& node, const Index& index, const Guard& guard, size_t first = 0,
              const Expr& start = 0) {
    const int dim = node.as<ir::Cat>()->dim;
    const Value part = node.operands[first];
    const Expr end = start + dag_[part].shape[dim];
    Index from = index;
    from[dim] = index[dim] - start;
    const Guard reached = first == 0 ? guard : With(guard, {from[dim]});
    if (first + 1 == node.operands.size()) return Emit(part, from, reached);
    const Guard before_end = {end - 1 - index[dim]};
    return Choose(
        before_end, [&] { return Emit(part, from, With(reached, before_end)); },
        [&] { return Cat(node, index, guard, first + 1, end); });
  }

  struct Indirect {
    Element element;
    std::vector<int32_t> checks;
  };

  // The element of `shape` that a gather reads, or a scatter writes, at `index`. An index that is
  // known to be in range needs no check. A scatter keeps one, which marks its store as a scatter.
  Indirect ResolveIndices(const DagNode& node, const Dims& dims, const Shape& shape,
                          const Index& index, const Guard& guard) {
    const auto indices = absl::MakeConstSpan(node.operands).last(dims.size());
    auto rest = index.begin() + dag_[indices[0]].rank();
    const Index position(index.begin(), rest);
    Indirect target{{.guard = guard}};
    for (size_t d = 0, next = 0; d < shape.size(); ++d) {
      if (!Contains(dims, static_cast<int>(d))) {
        target.element.index.push_back(*rest++);
        continue;
      }
      const int32_t raw = Emit(indices[next++], position, guard);
      const bool marks = node.is<ir::Scatter>() && next == indices.size() && target.checks.empty();
      if (const std::optional<Expr> known = body_.IndexOf(raw);
          known && !marks && IsNonNegative(*known) && IsNonNegative(shape[d] - 1 - *known)) {
        target.element.index.push_back(*known);
        continue;
      }
      body_.TagChecks(node.origin);
      target.checks.push_back(body_.CheckIndex(raw, shape[d], guard));
      target.element.index.push_back(Expr::Value(target.checks.back(), shape[d]));
      target.element.guard = With(target.element.guard, {shape[d] - 1});
    }
    return target;
  }

  // A bad index is an error even where the value does not depend on it, so give the check a use.
  int32_t AfterCheck(int32_t value, int32_t check) {
    const int32_t passed = body_.Apply(Op::kLe, {body_.Index(0), check}, DType::kBool);
    const DType dtype = body_.TypeOf(value);
    return body_.Apply(Op::kSelect, {passed, value, body_.Constant({dtype, 0})}, dtype);
  }

  int32_t Gather(const DagNode& node, const Index& index, const Guard& guard) {
    const Value x = node.operands[0];
    const Indirect source =
        ResolveIndices(node, node.as<ir::Gather>()->dims, dag_[x].shape, index, guard);
    int32_t value = Emit(x, source.element.index, source.element.guard);
    for (int32_t check : source.checks) {
      if (!body_.DependsOn(value, check)) value = AfterCheck(value, check);
    }
    return value;
  }

  void StoreScattered(int id) {
    const DagNode& node = dag_[id];
    const Index index = domain_.PositionOf(node.operands[1].id)->index;
    const ir::Scatter& op = *node.as<ir::Scatter>();
    Indirect target = ResolveIndices(node, op.dims, node.shape, index, {});
    // A bad index is replaced by 0, and that element of the caller's tensor must not be lost.
    for (int32_t check : op.input.valid() ? target.checks : std::vector<int32_t>()) {
      const int32_t raw = out_.section.body[check].operands[0];
      const int32_t good =
          body_.Cast(body_.Apply(Op::kEq, {raw, check}, DType::kBool), DType::kI64);
      const int32_t flag = body_.CheckIndex(good, 2);
      target.element.guard.push_back(Expr::Value(flag, 2) - 1);
    }
    // A stride of 0, on a dim of size 1, would hide from the plugin that positions collide.
    std::vector<Expr> strides = node.strides;
    for (int d : op.dims) strides[d] = strides[d] == 0 ? 1 : strides[d];
    out_.section.stores.push_back(
        {.buffer = BufferOf(id, Access::kWrite),
         .index = node.offset() + Dot(target.element.index, strides),
         .value = Emit(node.operands[1], index, {}),
         .guard = target.element.guard,
         .mode = op.combine ? Store::Mode::kCombine : Store::Mode::kAssign,
         .combiner = CombinerOf(op.combine.value_or(Reduction::kSum))});
  }

  // One operand of a reduction, in the type in which it is accumulated.
  int32_t Summand(const DagNode& node, Index kept, const Index& reduced, const Guard& guard) {
    for (size_t i = 0; i < reduced.size(); ++i)
      kept.insert(kept.begin() + node.as<ir::Reduce>()->dims[i], reduced[i]);
    return body_.Widen(Emit(node.operands[0], std::move(kept), guard));
  }

  // A minimum or maximum whose position is also wanted comes with that for nothing.
  Reduction SharedReduction(const DagNode& node) const {
    const ir::Reduce& own = *node.as<ir::Reduce>();
    if (own.reduction != Reduction::kMin && own.reduction != Reduction::kMax) return own.reduction;
    const Reduction finder =
        own.reduction == Reduction::kMin ? Reduction::kArgMin : Reduction::kArgMax;
    const bool wanted = std::ranges::any_of(out_.computed, [&](int id) {
      const auto* other = dag_[id].as<ir::Reduce>();
      return other && other->reduction == finder && dag_[id].operands == node.operands &&
             other->dims == own.dims;
    });
    return wanted ? finder : own.reduction;
  }

  int32_t Unroll(const DagNode& node, const Index& index, const Guard& guard) {
    const Expr count = dag_.ReducedCount(node);
    std::vector<int32_t> terms;
    for (int64_t i = 0; i < count.constant(); ++i)
      terms.push_back(Summand(node, index, Reindex({i}, {count}, dag_.ReducedSizes(node)), guard));
    const std::array<int32_t, 2> results = body_.Combine(CombinerOf(SharedReduction(node)), terms);
    return body_.Cast(results[IsPosition(node.as<ir::Reduce>()->reduction)], node.dtype);
  }

  uint64_t AxesOf(const Index& index, const Guard& guard) const {
    uint64_t axes = 0;
    for (const Expr& e : index) axes |= body_.AxesOf(e);
    for (const Expr& e : guard) axes |= body_.AxesOf(e);
    return axes;
  }

  int32_t Reduce(const DagNode& node, const Index& index, const Guard& guard) {
    const Section& grid = out_.section;
    const uint64_t axes = AxesOf(index, guard);
    const Expr count = dag_.ReducedCount(node);
    const Reduction wanted = node.as<ir::Reduce>()->reduction;
    const bool by_row = !(axes & grid.inner_axes());
    const bool by_column = !(axes & grid.parallel_axes()) && Info(CombinerOf(wanted)).op &&
                           dag_.Hint(grid.columns()) <= kMaxColumnsOfColumnStage;
    if (by_row ? count != grid.columns() : !by_column || count != grid.rows()) {
      return Refuse("a reduction does not run along the rows or the columns", node.dtype);
    }
    const Shape sizes = dag_.ReducedSizes(node);
    const Index reduced = domain_.IndexAlong(/*inner=*/by_row, node.operands[0].id, sizes);
    const Reduction reduction = by_row ? SharedReduction(node) : wanted;
    Stage stage{by_row ? Stage::Kind::kRow : Stage::Kind::kColumn,
                CombinerOf(reduction),
                {Summand(node, index, reduced, guard)}};
    if (IsPosition(reduction))
      stage.operands.push_back(body_.Index(Dot(reduced, RowMajorStrides(sizes))));
    const bool second = IsPosition(wanted) || wanted == Reduction::kM2;
    return body_.Cast(body_.Result(stage, second), node.dtype);
  }

  // Local axes that count through these sizes. Products with equal sizes share them, and so share
  // the instructions of a common operand.
  std::pair<Index, uint64_t> LocalAxes(const Shape& sizes) {
    const auto [it, fresh] = local_axes_.try_emplace(sizes);
    if (!fresh) return it->second;
    Section& section = out_.section;
    Shape extents = WithoutOnes(sizes);
    if (section.rank() + extents.size() > kMaxAxes) extents = {Product(sizes)};
    if (section.rank() == kMaxAxes) Refuse(kTooLarge);
    Index index;
    for (const Expr& extent : extents) {
      it->second.second |= AxisBit(section.rank());
      section.extents.push_back(extent);
      ++section.local;
      index.push_back(section.axis(section.rank() - 1));
    }
    it->second.first = Reindex(index, extents, sizes);
    return it->second;
  }

  // Each element is computed once, at a position of the grid of its own. A product that ends a
  // chain sums over the inner axes, and has its elements along the parallel and the local ones.
  bool IsWantedOnce(const DagNode& node, const Index& index, const Guard& guard) {
    const Section& grid = domain_.grid();
    const bool sums = domain_.weights().contains(IdOf(node));
    const uint64_t features = IsLogSumExp(node) ? 0 : grid.local_axes();
    const uint64_t axes = sums ? grid.parallel_axes() | features : grid.grid_axes();
    const auto indirect = [](const Expr& e) { return e.Contains(VarKind::kValue); };
    if (!guard.empty() || std::ranges::any_of(index, indirect) || (AxesOf(index, {}) & ~axes) ||
        std::ranges::count(products_, &node) > 0 ||
        Product(node.shape) != CountPositions(grid, axes)) {
      Refuse("only part of a product is needed, or some of it twice");
    }
    products_.push_back(&node);
    if (products_[0]->dtype != node.dtype) Refuse("the products have different types");
    return refusal_.empty();
  }

  int IdOf(const DagNode& node) const { return static_cast<int>(&node - dag_.nodes.data()); }

  // The summed dims of a product that ends a chain.
  std::pair<Index, uint64_t> Keys(Value weights, const Shape& sizes) {
    if (Product(sizes) != domain_.grid().columns()) {
      Refuse("a product does not run along the rows");
      return {Index(sizes.size()), 0};
    }
    return {domain_.IndexAlong(/*inner=*/true, weights.id, sizes), domain_.grid().inner_axes()};
  }

  // Only the weights of a chain's last product may wait for other stages.
  int32_t Factor(const DagNode& product, int side, Index element) {
    const auto it = domain_.weights().find(IdOf(product));
    const bool weights = it != domain_.weights().end() && it->second == side;
    if (weights && (AxesOf(element, {}) & domain_.grid().local_axes())) {
      return Refuse("a product does not run along the rows");
    }
    const int32_t value = Emit(product.operands[side], std::move(element), {});
    return weights ? value : BeforeStages(value);
  }

  int32_t BeforeStages(int32_t value) {
    for (int32_t id : Slice(out_.section, {value})) {
      if (out_.section.body[id].kind == Kind::kResult && std::ranges::count(statistics_, id) == 0) {
        Refuse("a product needs all of its operand first");
      }
    }
    return value;
  }

  // A reduction that is no root belongs to a norm (fusion/norms.h), and runs over the terms of the
  // product that needs it.
  int32_t Statistic(const DagNode& node, const Index& index, const Guard& guard) {
    const Expr count = dag_.ReducedCount(node);
    const Shape sizes = multiplied_ ? dag_.ReducedSizes(*multiplied_) : Shape();
    if (Product(sizes) != count || !domain_.weights().empty())
      return Refuse("a norm has no product", node.dtype);
    const auto [k, axes] = LocalAxes(sizes);
    if (AxesOf(index, guard) & axes)
      return Refuse("a norm does not run along the terms", node.dtype);
    const int32_t x = BeforeStages(Summand(node, index, Reindex(k, sizes, {count}), guard));
    const DType wide = body_.TypeOf(x);
    const auto dot = [&](int32_t a, int32_t b) {
      return statistics_.emplace_back(
          body_.Result({.kind = Stage::Kind::kDot, .operands = {a, b}, .axes = axes}, 0));
    };
    const Reduction reduction = node.as<ir::Reduce>()->reduction;
    int32_t result = dot(x, body_.ConstantLike(x, 1));
    if (reduction != Reduction::kSum)
      result = body_.Apply(Op::kDiv, {result, body_.Cast(body_.Index(count), wide)}, wide);
    if (reduction == Reduction::kM2) {
      const int32_t deviation = body_.Apply(Op::kSub, {x, result}, wide);
      result = dot(deviation, deviation);
    }
    return body_.Cast(result, node.dtype);
  }

  // Convolutions of one image may have equally many results, and yet other pixels and channels. A
  // reduction over pixels would have to wait for all of them, and so gains nothing from sharing.
  bool SuitsConvolutions() {
    for (const DagNode* product : products_) {
      if (!FindWindows(dag_, product->operands[0]).any) continue;
      const auto differs = [&](const DagNode* other) { return other->shape != product->shape; };
      if (domain_.grid().inner_axes() || std::ranges::any_of(products_, differs)) {
        Refuse("a convolution shares its kernel with no sum of another shape");
      }
      if (IsStencil(dag_, *product) && products_.size() > 1) {
        Refuse("a stencil shares its kernel with no other sum");
      }
    }
    return refusal_.empty();
  }

  int32_t Contract(const DagNode& node, const Index& index, const Guard& guard) {
    if (!IsWantedOnce(node, index, guard) || !SuitsConvolutions())
      return Refuse(refusal_, node.dtype);
    const auto weights = domain_.weights().find(IdOf(node));
    const auto [k, axes] = weights == domain_.weights().end()
                               ? LocalAxes(dag_.ReducedSizes(node))
                               : Keys(node.operands[weights->second], dag_.ReducedSizes(node));
    const auto [batch, summed] = *node.as<ir::Contract>();
    Stage stage{.kind = Stage::Kind::kDot, .axes = axes};
    auto own = index.begin() + batch;
    const DagNode* const outer = std::exchange(multiplied_, &node);
    for (int side : {0, 1}) {
      Index element(index.begin(), index.begin() + batch);
      while (std::ssize(element) < dag_[node.operands[side]].rank() - summed)
        element.push_back(*own++);
      element.insert(element.end(), k.begin(), k.end());
      stage.operands.push_back(Factor(node, side, std::move(element)));
    }
    multiplied_ = outer;
    return refusal_.empty() ? body_.Result(stage, 0) : Refuse(refusal_, node.dtype);
  }

  // The log-sum-exp shares the stage of the weighted sum, if that is wanted too.
  int32_t SoftmaxContract(const DagNode& node, const Index& index, const Guard& guard) {
    if (!IsWantedOnce(node, index, guard)) return Refuse(refusal_, node.dtype);
    const ir::SoftmaxContract& op = *node.as<ir::SoftmaxContract>();
    const Shape& values = dag_[node.operands[1]].shape;
    const auto [key, axes] = Keys(node.operands[0], {values[op.batch]});
    Index score = index, value(index.begin(), index.begin() + op.batch);
    const bool shares =
        CountPositions(domain_.grid(), domain_.grid().local_axes()) == values.back();
    value.insert(value.end(), {key[0], !op.log_sum_exp ? index.back()
                                       : shares        ? domain_.IndexOfFeatures({values.back()})[0]
                                                       : 0});
    if (!op.log_sum_exp) score.pop_back();
    Stage stage{.kind = Stage::Kind::kSoftmaxDot, .axes = axes};
    if (op.diagonal) stage.guard = With({}, {score.back() + *op.diagonal - key[0]});
    score.push_back(key[0]);
    stage.operands = {Factor(node, 0, std::move(score)), Factor(node, 1, std::move(value))};
    return refusal_.empty() ? body_.Result(stage, op.log_sum_exp) : Refuse(refusal_, node.dtype);
  }

  int32_t Scan(const DagNode& node, const Index& index, const Guard& guard) {
    const Section& grid = out_.section;
    const Expr column = LinearPosition(grid, grid.inner_axes());
    const auto [reduction, dim] = *node.as<ir::Scan>();
    Index others = index;
    others[dim] = 0;
    if (index[dim] != column || node.shape[dim] != grid.columns() ||
        (AxesOf(others, guard) & grid.inner_axes())) {
      return Refuse("a scan does not run along the rows", node.dtype);
    }
    const int32_t operand = body_.Widen(Emit(node.operands[0], index, guard));
    return body_.Cast(body_.Result({Stage::Kind::kScan, CombinerOf(reduction), {operand}}, 0),
                      node.dtype);
  }

  int32_t ArgSort(const DagNode& node, Index index, const Guard& guard) {
    const Section& grid = domain_.grid();
    const Expr length = dag_[node.operands[0]].shape.back();
    const Expr rank = std::exchange(index.back(), 0);
    if (rank != LinearPosition(grid, grid.local_axes()) || length != grid.columns() ||
        node.shape.back() != CountPositions(grid, grid.local_axes()) ||
        (AxesOf(index, guard) & ~grid.parallel_axes())) {
      return Refuse("a sort does not run along the rows", node.dtype);
    }
    index.back() = LinearPosition(grid, grid.inner_axes());
    const int32_t key = Emit(node.operands[0], std::move(index), guard);
    return body_.Result({.kind = Stage::Kind::kSort, .operands = {key}}, 0,
                        node.as<ir::ArgSort>()->first + rank);
  }

  const Dag& dag_;
  const std::vector<bool>& is_root_;
  const Domain& domain_;
  const bool limited_;
  Lowered out_;
  BodyBuilder body_;
  std::deque<Element> elements_;
  absl::flat_hash_map<std::pair<Index, Guard>, int> element_numbers_;
  absl::flat_hash_map<std::pair<int, int>, int32_t> emitted_;  // By node and element.
  absl::flat_hash_map<Shape, std::pair<Index, uint64_t>> local_axes_;
  std::vector<const DagNode*> products_;
  const DagNode* multiplied_ = nullptr;  // The product whose operands are being computed.
  std::vector<int32_t> statistics_;
  size_t visits_ = 0;
  std::string refusal_;
};

}  // namespace

absl::StatusOr<Lowered> Lower(const Dag& dag, const std::vector<bool>& is_root,
                              absl::Span<const int> members, absl::Span<const int> stored) {
  std::vector<int> computed = FindComputed(dag, is_root, members);
  const Domain::Weights weights = FindWeights(dag, is_root, computed);
  const Domain domain(dag, computed, stored, ChooseAnchor(dag, members, stored, weights), weights);
  XF_ASSIGN_OR_RETURN(
      Lowered lowered,
      Lowerer(dag, is_root, domain, std::move(computed), members.size() > 1).Run(stored));
  RemoveDeadCode(lowered.section);
  if (!CheckScopes(lowered.section, AnalyzeDependence(lowered.section)).ok()) {
    return absl::FailedPreconditionError("a value is needed before its stage has ended");
  }
  if (!weights.empty()) XF_RETURN_IF_ERROR(CheckChain(lowered));
  ArrangeAxes(lowered.section, dag.hints);
  XF_RETURN_IF_ERROR(CheckInPlace(dag, lowered));
  return lowered;
}

}  // namespace crossfuse
