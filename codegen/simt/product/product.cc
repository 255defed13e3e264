#include "simt/product/product.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse::simt {
namespace {

using Kind = Instr::Kind;

constexpr int kMaxPeriod = 16;

bool IsProduct(const Section& section) {
  return !section.stages.empty() && std::ranges::all_of(section.stages, &Stage::is_dot) &&
         DotsAreProducts(section) && std::ranges::all_of(section.stores, [](const Store& s) {
           return s.scope == Store::Scope::kElement;
         });
}

// Merges neighbours that have the same role where it can, and renumbers the roles.
void MergeWithinRoles(Section& section, std::initializer_list<Axes*> roles) {
  const std::vector<int> numbers = MergeAxes(section, [&](int axis) {
    return std::ranges::any_of(roles, [&](const Axes* role) {
      return std::ranges::count(*role, axis) + std::ranges::count(*role, axis - 1) == 2;
    });
  });
  for (Axes* role : roles) {
    for (int& axis : *role) axis = numbers[axis];
    role->erase(std::unique(role->begin(), role->end()), role->end());
  }
}

// A rewriter that folds what is constant at its positions, and shares equal instructions, also with
// earlier rewriters to the same section.
class Specializer : public SectionRewriter {
 public:
  using SectionRewriter::SectionRewriter;

  int32_t Add(Instr instr) override {
    std::erase_if(instr.guard, [](const Expr& e) { return e.min() >= 0; });
    if (const std::optional<int32_t> folded = Fold(instr)) return *folded;
    const auto parts = [](const Instr& i) {
      return std::tie(i.kind, i.dtype, i.op, i.operands, i.ref, i.literal.bits, i.index, i.guard);
    };
    const auto found = std::ranges::find_if(
        section_.body, [&](const Instr& i) { return parts(i) == parts(instr); });
    if (found != section_.body.end()) return static_cast<int32_t>(found - section_.body.begin());
    return SectionRewriter::Add(std::move(instr));
  }

 private:
  std::optional<int64_t> Known(int32_t id) const {
    const Instr& instr = section_.body[id];
    if (instr.kind != Kind::kConstant || IsFloat(instr.dtype)) return std::nullopt;
    return instr.literal.AsInt();
  }

  // A load already gives zeros where its guard fails, and on its own it can be a copy.
  bool PadsWithZeros(const Instr& select) const {
    const Instr &test = section_.body[select.operands[0]],
                &load = section_.body[select.operands[1]],
                &fill = section_.body[select.operands[2]];
    return test.kind == Kind::kTest && load.kind == Kind::kLoad && fill.kind == Kind::kConstant &&
           fill.literal.bits == 0 && std::ranges::all_of(test.guard, [&](const Expr& condition) {
             return std::ranges::count(load.guard, condition) != 0;
           });
  }

  std::optional<int32_t> Fold(const Instr& instr) {
    const auto number = [&](uint64_t n) {
      return Constant(Literal::FromInt(instr.dtype, static_cast<int64_t>(n)));
    };
    const bool fails = std::ranges::any_of(instr.guard, [](const Expr& e) { return e.max() < 0; });
    if (instr.kind == Kind::kTest && (fails || instr.guard.empty())) return number(!fails);
    if (instr.kind == Kind::kLoad && fails) return number(0);
    if (instr.kind == Kind::kIndex && instr.index.is_constant())
      return number(instr.index.constant());
    if (instr.kind != Kind::kOp) return std::nullopt;
    const std::optional<int64_t> a = Known(instr.operands.front()),
                                 b = Known(instr.operands.back());
    if (instr.op == Op::kSelect && a) return instr.operands[*a != 0 ? 1 : 2];
    if (instr.op == Op::kSelect && PadsWithZeros(instr)) return instr.operands[1];
    if (instr.op == Op::kCast && a && IsInteger(instr.dtype)) return number(*a);
    if (instr.op == Op::kMul && a && b) return number(static_cast<uint64_t>(*a) * *b);
    return std::nullopt;
  }
};

// Whether a load takes its next element only after all positions of the last axis.
bool LastAxisSharesElements(const Operand& operand) {
  const Section& section = operand.section;
  const int last = section.rank() - 1;
  if (operand.terms.size() < 2 || !section.extents[last].is_constant()) return false;
  const int64_t extent = section.extents[last].constant();
  return extent <= kMaxPeriod && std::has_single_bit<uint64_t>(extent) &&
         std::ranges::any_of(section.body, [&](const Instr& instr) {
           return instr.kind == Kind::kLoad && IsInteger(instr.dtype) &&
                  StrideOf(instr.index, last) == Expr(0) &&
                  StrideOf(instr.index, last - 1) == Expr(1);
         });
}

void UnrollLastAxis(Operand& operand) {
  const Section whole = std::move(operand.section);
  const int32_t value = operand.values[0];
  operand.section = {{whole.extents.begin(), whole.extents.end() - 1}, whole.parallel};
  operand.values.clear();
  operand.terms.pop_back();
  std::vector<Expr> positions;
  for (int axis = 0; axis < whole.rank(); ++axis) positions.push_back(whole.axis(axis));
  for (int64_t i = 0; i < whole.extents.back().constant(); ++i) {
    positions.back() = i;
    operand.values.push_back(Specializer(whole, operand.section, positions).Copy(value));
  }
}

Operand MakeOperand(const Section& from, int32_t value, const Axes& batch, const Axes& lines,
                    const Axes& terms) {
  Operand operand;
  Section& section = operand.section;
  std::vector<Expr> positions(from.rank(), 0);
  for (const auto& [old, own] :
       {std::pair(&batch, &operand.batch), {&lines, &operand.lines}, {&terms, &operand.terms}}) {
    for (int axis : *old) {
      own->push_back(section.rank());
      section.extents.push_back(from.extents[axis]);
      positions[axis] = section.axis(own->back());
    }
  }
  section.parallel = static_cast<int32_t>(batch.size() + lines.size());
  operand.values = {Specializer(from, section, positions).Copy(value)};
  MergeWithinRoles(section, {&operand.batch, &operand.lines, &operand.terms});
  if (LastAxisSharesElements(operand)) UnrollLastAxis(operand);
  return operand;
}

// A sum may take its axes in any order. The last should be one along which vectors can be loaded,
// and for a convolution that is the channels, if the image has them last.
Axes OrderTerms(const Section& section, const Stage& stage) {
  Axes terms = ListAxes(stage.axes);
  const int best = DenseTermAxis(section, stage);
  const auto picks_a_part = [&](int32_t id) {
    const Instr& instr = section.body[id];
    return instr.kind == Kind::kLoad && IsInteger(instr.dtype) &&
           StrideOf(instr.index, best) == Expr(1) && StrideOf(instr.index, terms.back()) == Expr(0);
  };
  // The order stays if the axis after that one only picks a part of its element.
  const bool unpacks = terms.size() > 1 && best == terms[terms.size() - 2] &&
                       std::ranges::any_of(Slice(section, stage.operands), picks_a_part);
  if (!unpacks && std::erase(terms, best) != 0) terms.push_back(best);
  return terms;
}

}  // namespace

int Operand::CountAccesses(size_t end) const {
  const auto instrs = absl::MakeConstSpan(section.body).subspan(0, end);
  return static_cast<int>(std::ranges::count_if(instrs, [](const Instr& instr) {
    return instr.kind == Kind::kLoad || instr.kind == Kind::kIndex;
  }));
}

bool Operand::IsDenseAlong(const Axes& axes) const {
  return std::ranges::any_of(section.body, [&](const Instr& instr) {
    return instr.kind == Instr::Kind::kLoad && std::ranges::any_of(axes, [&](int axis) {
             return StrideOf(instr.index, axis) == Expr(1);
           });
  });
}

int Operand::VectorAxis(Direction direction) const {
  const Axes& axes = direction == Direction::kDown ? lines : terms;
  return axes.empty() ? -1 : axes.back();
}

std::optional<Product> Product::Read(const Section& section, bool swap) {
  if (!IsProduct(section)) return std::nullopt;
  const ProductRoles roles = ReadProducts(section, swap);
  Product product = {.batch = roles.batch, .m = roles.m, .n = roles.n};

  Section& epilogue = product.epilogue;
  SectionRewriter rewriter(section, epilogue);
  epilogue.extents.resize(section.rank() - section.local);
  epilogue.parallel = epilogue.rank();
  epilogue.local = 0;
  for (int i = 0; i < section.stages.size(); ++i) {
    const Axes terms = OrderTerms(section, section.stages[i]);
    const auto add = [&](int32_t value, bool is_b) {
      Operand operand =
          MakeOperand(section, value, product.batch, is_b ? product.n : product.m, terms);
      operand.is_b = is_b;
      const auto same = std::ranges::find_if(product.operands, [&](const Operand& other) {
        return other.is_b == is_b && other.values == operand.values &&
               ToString(other.section) == ToString(operand.section);
      });
      const int number = static_cast<int>(same - product.operands.begin());
      if (same == product.operands.end()) product.operands.push_back(std::move(operand));
      return number;
    };
    const int32_t everywhere = rewriter.Index(LinearPosition(epilogue, epilogue.grid_axes()));
    product.dots.push_back({add(roles.dots[i].a, false), add(roles.dots[i].b, true),
                            rewriter.Cast(everywhere, ResultType(section, section.stages[i], 0))});
  }
  rewriter.replace = [&](int32_t id) -> std::optional<int32_t> {
    if (section.body[id].kind != Kind::kResult) return std::nullopt;
    return product.dots[section.body[id].ref].sums;
  };
  for (const Store& store : section.stores) rewriter.Copy(store);
  MergeWithinRoles(epilogue, {&product.batch, &product.m, &product.n});
  return product;
}

Expr Product::Count(const Axes& axes) const {
  Expr count = 1;
  for (int axis : axes) count = count * epilogue.extents[axis];
  return count;
}

std::vector<std::vector<int>> Product::Loops() const {
  std::vector<std::vector<int>> loops;
  const auto depth = [&](int dot) { return operands[dots[dot].a].depth(); };
  for (int dot = 0; dot < dots.size(); ++dot) {
    const auto loop = std::ranges::find_if(
        loops, [&](const std::vector<int>& others) { return depth(others[0]) == depth(dot); });
    (loop == loops.end() ? loops.emplace_back() : *loop).push_back(dot);
  }
  return loops;
}

void SetPositions(BodyEmitter& body, const Axes& axes, Value number, Place& place) {
  for (size_t i = axes.size(); i-- > 0;) {
    Value position = number;
    if (i > 0) std::tie(number, position) = body.code.DivMod(number, body.section.extents[axes[i]]);
    place.first[axes[i]] = position;
    place.axes |= AxisBit(axes[i]);
  }
}

}  // namespace crossfuse::simt
