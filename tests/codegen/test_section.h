// Writes kernel descriptions by hand, for tests of what lies below the core.
#pragma once

#include <utility>
#include <vector>

#include "crossfuse/internal/section_builder.h"

namespace crossfuse::test {

// Adds a section to a kernel, and buffers as it needs them. The kernel must get no other section
// while this is in use.
class TestSection : public SectionBuilder {
 public:
  TestSection(Kernel& kernel, const std::vector<Expr>& rows, const std::vector<Expr>& columns)
      : SectionBuilder(kernel.sections.emplace_back()), kernel_(kernel) {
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
  int32_t Load(int buffer, const Expr& index, Guard guard = {}) {
    return SectionBuilder::Load(buffer, kernel_.buffers[buffer].dtype, index, std::move(guard));
  }
  int32_t Input(DType dtype, const Expr& index, Guard guard = {}) {
    return Load(NewBuffer(dtype, Access::kRead), index, std::move(guard));
  }
  using SectionBuilder::Apply;
  int32_t Apply(Op op, int32_t a, int32_t b) { return Apply(op, {a, b}); }
  Expr Checked(int32_t position, const Expr& limit) {
    return Expr::Value(CheckIndex(position, limit), limit);
  }
  // Result 1 of the stage whose result 0 is given.
  int32_t Second(int32_t first) { return Result(section_.body[first].ref, 1); }

  Store& Write(int buffer, const Expr& index, int32_t value,
               Store::Scope scope = Store::Scope::kElement) {
    return section_.stores.emplace_back(Store{scope, buffer, index, value});
  }
  Store& Output(const Expr& index, int32_t value, Store::Scope scope = Store::Scope::kElement) {
    return Write(NewBuffer(TypeOf(value), Access::kWrite), index, value, scope);
  }
  // Stores over what `load` read.
  void Overwrite(int32_t load, int32_t value) {
    const Instr& instr = section_.body[load];
    kernel_.buffers[instr.ref].access = Access::kReadWrite;
    Write(instr.ref, instr.index, value);
  }

 private:
  Kernel& kernel_;
};

inline Expr NewSymbol(Kernel& kernel) {
  return kernel.symbols.emplace_back(Expr::Symbol(static_cast<int>(kernel.symbols.size())));
}

}  // namespace crossfuse::test
