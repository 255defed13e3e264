// The rules of kernel.h, as code.
#include <algorithm>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

using Kind = Instr::Kind;

template <typename List>
bool Indexes(int64_t position, const List& list) {
  return position >= 0 && position < std::ssize(list);
}

bool IsStorageType(DType dtype) { return ComputeType(dtype) != dtype; }

class SectionVerifier {
 public:
  SectionVerifier(const Kernel& kernel, const Section& section)
      : kernel_(kernel), section_(section) {}

  absl::Status Run() const {
    if (section_.rank() > kMaxAxes || section_.parallel < 0 || section_.local < 0 ||
        section_.parallel > section_.rank() - section_.local) {
      return Invalid("it has ", section_.parallel, " parallel and ", section_.local,
                     " local axes of ", section_.rank());
    }
    for (const Expr& extent : section_.extents) XF_RETURN_IF_ERROR(CheckSize(extent));
    for (const Stage& stage : section_.stages) {
      XF_RETURN_IF_ERROR(WithContext(CheckStage(stage), Label("stage ", stage, section_.stages)));
    }
    for (int id = 0; id < std::ssize(section_.body); ++id) {
      if (absl::Status status = CheckInstr(id); !status.ok()) {
        return WithContext(status, absl::StrCat("v", id));
      }
    }
    for (const Store& store : section_.stores) {
      XF_RETURN_IF_ERROR(WithContext(CheckStore(store), Label("store ", store, section_.stores)));
    }
    return CheckScopes(section_, AnalyzeDependence(section_));
  }

 private:
  template <typename T>
  static std::string Label(const char* what, const T& item, const std::vector<T>& list) {
    return absl::StrCat(what, &item - list.data());
  }

  DType TypeOf(int32_t id) const { return section_.body[id].dtype; }

  bool IsDeclared(const Expr& variable, int before) const {
    const auto [kind, index] = variable.var();
    if (kind == VarKind::kSymbol) {
      return Indexes(index, kernel_.symbols) && kernel_.symbols[index] == variable;
    }
    if (kind == VarKind::kAxis) return index < section_.rank() && section_.axis(index) == variable;
    return index >= 0 && index < before && section_.body[index].kind == Kind::kCheckIndex &&
           section_.body[index].index == variable.limit();
  }

  absl::Status CheckExpr(const Expr& e, int before) const {
    absl::Status status;
    Walk(e, [&](const Expr& part) {
      if (part.kind() == Expr::Kind::kVar && !IsDeclared(part, before)) {
        status = Invalid(ToString(part), " is not declared with that range");
      } else if (part.is_division() && part.rhs().min() < 1) {
        status = Invalid("the divisor ", ToString(part.rhs()), " may be less than 1");
      }
    });
    return status;
  }

  absl::Status CheckSize(const Expr& e) const {
    if (e.axes() != 0 || e.max() < 0) return Invalid(ToString(e), " is not a size");
    return CheckExpr(e, 0);
  }

  absl::Status CheckAccess(const Expr& index, const Guard& guard, int before) const {
    for (const Expr& condition : guard) XF_RETURN_IF_ERROR(CheckExpr(condition, before));
    return CheckExpr(index, before);
  }

  absl::Status CheckStage(const Stage& stage) const {
    if (stage.kind != Stage::Kind::kRow && !Info(stage.combiner).op) {
      return Invalid(Name(stage.combiner), " works only over rows");
    }
    const bool arg = Info(stage.combiner).takes_position;
    if (stage.operands.size() != (arg || stage.is_dot() ? 2 : 1))
      return Invalid("wrong number of operands");
    for (int32_t operand : stage.operands) {
      if (!Indexes(operand, section_.body)) return Invalid("v", operand, " does not exist");
    }
    if (stage.is_dot()) return CheckDot(stage);
    if (stage.axes != 0 || !stage.guard.empty()) return Invalid("only a dot has axes or a guard");
    if (stage.kind == Stage::Kind::kSort) {
      const DType key = TypeOf(stage.operands[0]);
      if (key == DType::kI32 || key == DType::kI64) return absl::OkStatus();
      return Invalid("a sort does not take ", Name(key));
    }
    if (arg && TypeOf(stage.operands[1]) != DType::kI64) return Invalid("a position is an i64");
    return CheckCombiner(stage.combiner, TypeOf(stage.operands[0]), /*stored=*/false);
  }

  absl::Status CheckDot(const Stage& stage) const {
    const DType a = TypeOf(stage.operands[0]), b = TypeOf(stage.operands[1]);
    if (stage.kind == Stage::Kind::kDot ? !DotType(a, b) : !IsFloat(b) || a != ComputeType(b)) {
      return Invalid("a dot does not take ", Name(a), " and ", Name(b));
    }
    if (stage.combiner != Combiner::kSum) return Invalid("a dot's combiner is sum");
    if (stage.axes & ~(section_.inner_axes() | section_.local_axes())) {
      return Invalid("a dot removes only inner and local axes");
    }
    return CheckAccess(0, stage.guard, 0);
  }

  static absl::Status CheckCombiner(Combiner combiner, DType dtype, bool stored) {
    if ((stored ? !Info(combiner).op : IsStorageType(dtype)) ||
        !Accepts(Info(combiner).types, dtype)) {
      return Invalid(Name(combiner), " does not take ", Name(dtype));
    }
    return absl::OkStatus();
  }

  absl::Status CheckInstr(int id) const {
    const Instr& instr = section_.body[id];
    for (int32_t operand : instr.operands) {
      if (operand < 0 || operand >= id) return Invalid("v", operand, " is not defined before it");
    }
    XF_RETURN_IF_ERROR(CheckAccess(instr.index, instr.guard, id));
    XF_ASSIGN_OR_RETURN(const DType dtype, DeriveType(instr, id));
    if (dtype != instr.dtype) return Invalid("it gives ", Name(dtype), ", not ", Name(instr.dtype));
    return absl::OkStatus();
  }

  absl::StatusOr<DType> DeriveType(const Instr& instr, int id) const {
    switch (instr.kind) {
      case Kind::kConstant: return instr.literal.dtype;
      case Kind::kScalar:
        if (!Indexes(instr.ref, kernel_.scalars)) return Invalid("there is no scalar ", instr.ref);
        return kernel_.scalars[instr.ref];
      case Kind::kIndex: return instr.dtype == DType::kI32 ? DType::kI32 : DType::kI64;
      case Kind::kTest: return DType::kBool;
      case Kind::kLoad:
        if (!Indexes(instr.ref, kernel_.buffers) ||
            kernel_.buffers[instr.ref].access == Access::kWrite) {
          return Invalid("there is no readable buffer ", instr.ref);
        }
        return kernel_.buffers[instr.ref].dtype;
      case Kind::kOp: return DeriveOpType(instr);
      case Kind::kCheckIndex:
        if (instr.operands.size() != 1 || TypeOf(instr.operands[0]) != DType::kI64) {
          return Invalid("check_index takes one i64");
        }
        XF_RETURN_IF_ERROR(CheckSize(instr.index));
        return DType::kI64;
      case Kind::kResult: {
        if (!Indexes(instr.ref, section_.stages)) return Invalid("there is no stage ", instr.ref);
        const Stage& stage = section_.stages[instr.ref];
        if (*std::max_element(stage.operands.begin(), stage.operands.end()) >= id) {
          return Invalid("it comes before an operand of its stage");
        }
        const int results =
            stage.kind == Stage::Kind::kSoftmaxDot ? 2 : Info(stage.combiner).results;
        if (instr.result < 0 || instr.result >= results) {
          return Invalid("its stage has no result ", instr.result);
        }
        return ResultType(section_, stage, instr.result);
      }
    }
    return absl::UnimplementedError("its kind is unknown");
  }

  absl::StatusOr<DType> DeriveOpType(const Instr& instr) const {
    std::vector<DType> types;
    for (int32_t operand : instr.operands) types.push_back(TypeOf(operand));
    const std::optional<DType> result = ResultType(instr.op, types, instr.dtype);
    if (!result) return Invalid(Info(instr.op).name, " does not take these operands");
    const DType from = types.back();
    const bool moves = Info(instr.op).op_class == OpClass::kMove ||
                       (instr.op == Op::kCast && (from == DType::kF32 || *result == DType::kF32));
    if (!moves && (IsStorageType(from) || IsStorageType(*result))) {
      return Invalid(Info(instr.op).name, " is applied to a storage type");
    }
    return *result;
  }

  absl::Status CheckStore(const Store& store) const {
    if (!Indexes(store.buffer, kernel_.buffers) ||
        kernel_.buffers[store.buffer].access == Access::kRead) {
      return Invalid("there is no writable buffer ", store.buffer);
    }
    if (!Indexes(store.value, section_.body) ||
        TypeOf(store.value) != kernel_.buffers[store.buffer].dtype) {
      return Invalid("its value does not have the buffer's type");
    }
    const uint64_t allowed = section_.grid_axes() | section_.local_axes();
    if (store.axes & ~(store.scope == Store::Scope::kAxes ? allowed : 0)) {
      return Invalid("it names axes that its scope or the section does not have");
    }
    if (store.mode == Store::Mode::kCombine) {
      XF_RETURN_IF_ERROR(CheckCombiner(store.combiner, TypeOf(store.value), /*stored=*/true));
    }
    return CheckAccess(store.index, store.guard, std::ssize(section_.body));
  }

  const Kernel& kernel_;
  const Section& section_;
};

}  // namespace

absl::Status Verify(const Kernel& kernel) {
  for (int i = 0; i < std::ssize(kernel.symbols); ++i) {
    const Expr& symbol = kernel.symbols[i];
    if (symbol.kind() != Expr::Kind::kVar || symbol.var() != Var{VarKind::kSymbol, i}) {
      return Invalid("kernel: entry ", i, " of its symbols is not s", i);
    }
  }
  if (RequiredVersion(kernel) > kKernelFormatVersion) {
    return absl::UnimplementedError("kernel: it has a type, an op or a kind that is unknown");
  }
  for (int i = 0; i < std::ssize(kernel.sections); ++i) {
    XF_RETURN_IF_ERROR(WithContext(SectionVerifier(kernel, kernel.sections[i]).Run(),
                                   absl::StrCat("kernel: section ", i)));
  }
  return absl::OkStatus();
}

}  // namespace crossfuse
