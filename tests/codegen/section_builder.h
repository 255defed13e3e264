// Writes kernel descriptions by hand, for tests of what lies below the core.
#pragma once

#include <utility>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::test {

// Adds a section to a kernel. The kernel must get no other section while this is in use.
class SectionBuilder {
 public:
  SectionBuilder(Kernel& kernel, const std::vector<Expr>& rows, const std::vector<Expr>& columns)
      : kernel_(kernel), section_(kernel.sections.emplace_back()) {
    section_.extents = rows;
    section_.extents.insert(section_.extents.end(), columns.begin(), columns.end());
    section_.parallel = static_cast<int>(rows.size());
  }

  Expr axis(int i) const { return section_.axis(i); }
  // The index into a dense array whose dimensions are these axes.
  Expr Dense(const std::vector<int>& axes) const {
    Expr index = 0;
    for (int i : axes) index = index * section_.extents[i] + axis(i);
    return index;
  }

  int NewBuffer(DType dtype, Access access) {
    kernel_.buffers.push_back({dtype, access});
    return static_cast<int>(kernel_.buffers.size()) - 1;
  }
  int32_t Add(Instr instr) {
    section_.body.push_back(std::move(instr));
    return static_cast<int32_t>(section_.body.size()) - 1;
  }
  int32_t Load(int buffer, const Expr& index, Guard guard = {}) {
    return Add({.kind = Instr::Kind::kLoad,
                .dtype = kernel_.buffers[buffer].dtype,
                .ref = buffer,
                .index = index,
                .guard = std::move(guard)});
  }
  int32_t Input(DType dtype, const Expr& index, Guard guard = {}) {
    return Load(NewBuffer(dtype, Access::kRead), index, std::move(guard));
  }
  int32_t Index(const Expr& index) {
    return Add({.kind = Instr::Kind::kIndex, .dtype = DType::kI64, .index = index});
  }
  int32_t Apply(Op op, int32_t a, int32_t b) {
    return Add({.kind = Instr::Kind::kOp, .dtype = TypeOf(a), .op = op, .operands = {a, b}});
  }
  int32_t Cast(int32_t x, DType dtype) {
    return Add({.kind = Instr::Kind::kOp, .dtype = dtype, .op = Op::kCast, .operands = {x}});
  }
  Expr Checked(int32_t position, const Expr& limit) {
    return Expr::Value(Add({.kind = Instr::Kind::kCheckIndex,
                            .dtype = DType::kI64,
                            .operands = {position},
                            .index = limit}),
                       limit);
  }

  // Gives the stage's first result. The second, if it has one, is the next instruction.
  int32_t Reduce(Combiner combiner, std::vector<int32_t> operands,
                 Stage::Kind kind = Stage::Kind::kRow) {
    Instr result = {.kind = Instr::Kind::kResult,
                    .dtype = TypeOf(operands.front()),
                    .ref = static_cast<int32_t>(section_.stages.size())};
    const int32_t first = Add(result);
    if (combiner > Combiner::kMax) {
      result.dtype = TypeOf(operands.back());
      result.result = 1;
      Add(result);
    }
    section_.stages.push_back({kind, combiner, std::move(operands)});
    return first;
  }

  Store& Write(int buffer, const Expr& index, int32_t value,
               Store::Scope scope = Store::Scope::kElement) {
    return section_.stores.emplace_back(Store{scope, buffer, index, value});
  }
  Store& Output(const Expr& index, int32_t value, Store::Scope scope = Store::Scope::kElement) {
    return Write(NewBuffer(TypeOf(value), Access::kWrite), index, value, scope);
  }

 private:
  DType TypeOf(int32_t instr) const { return section_.body[instr].dtype; }

  Kernel& kernel_;
  Section& section_;
};

inline Expr NewSymbol(Kernel& kernel) {
  return kernel.symbols.emplace_back(Expr::Symbol(static_cast<int>(kernel.symbols.size())));
}

}  // namespace crossfuse::test
