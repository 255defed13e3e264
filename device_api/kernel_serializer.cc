// Kernel descriptions to and from their FlatBuffer.
#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/artifact.h"
#include "crossfuse/device_api/status.h"
#include "expr_node.h"
#include "kernel_generated.h"
#include "wire.h"

namespace crossfuse {
namespace {

using flatbuffers::Offset;
using Ints = flatbuffers::Vector<int32_t>;

constexpr int kMaxExprComplexity = 1 << 16;

template <typename Enum>
uint8_t Byte(Enum value) {
  return static_cast<uint8_t>(value);
}

// Each table's parts are written in statements of their own, since the order in which a compiler
// evaluates arguments would otherwise show in the bytes.
class Writer {
 public:
  std::string Write(const Kernel& kernel) {
    const auto symbols = Exprs(kernel.symbols);
    const auto buffers = Tables<wire::Buffer>(kernel.buffers);
    std::vector<uint8_t> types;
    for (DType dtype : kernel.scalars) types.push_back(Byte(dtype));
    const auto scalars = out_.CreateVector(types);
    const auto sections = Tables<wire::Section>(kernel.sections);
    const auto exprs = out_.CreateVector(exprs_);
    return FinishBuffer(out_,
                        wire::CreateKernel(out_, RequiredVersion(kernel), exprs, symbols, buffers,
                                           scalars, sections, kernel.numerics.fast,
                                           kernel.numerics.deterministic, kernel.numerics.tf32),
                        wire::KernelIdentifier());
  }

  std::string Write(absl::Span<const Expr> list) {
    const auto ids = Exprs(list);
    return FinishBuffer(out_, wire::CreateExprList(out_, out_.CreateVector(exprs_), ids), nullptr);
  }

 private:
  Offset<Ints> List(const std::vector<int32_t>& values) {
    return values.empty() ? 0 : out_.CreateVector(values);
  }

  Offset<Ints> Exprs(absl::Span<const Expr> exprs) {
    std::vector<int32_t> ids;
    for (const Expr& e : exprs) ids.push_back(Id(e));
    return List(ids);
  }

  int32_t Id(const Expr& e) {
    if (const auto it = ids_.find(e); it != ids_.end()) return it->second;
    const bool variable = e.kind() == Expr::Kind::kVar, binary = e.is_binary();
    const bool symbol = variable && e.var().kind == VarKind::kSymbol;
    const int32_t lhs = binary ? Id(e.lhs()) : variable && !symbol ? Id(e.limit()) : 0;
    const int32_t rhs = binary ? Id(e.rhs()) : 0;
    std::vector<Offset<wire::Term>> terms;
    for (const Term& term : e.terms()) {
      terms.push_back(wire::CreateTerm(out_, term.coefficient, Exprs(term.factors)));
    }
    exprs_.push_back(wire::CreateExprDirect(
        out_, Byte(e.kind()), e.constant(), terms.empty() ? nullptr : &terms, lhs, rhs,
        variable ? Byte(e.var().kind) : 0, variable ? e.var().index : 0, symbol ? e.min() : 0,
        symbol ? e.max() : 0, symbol ? e.divisor() : 0));
    return ids_[e] = static_cast<int32_t>(exprs_.size()) - 1;
  }

  Offset<wire::Buffer> Table(const Buffer& buffer) {
    return wire::CreateBuffer(out_, Byte(buffer.dtype), Byte(buffer.access));
  }

  Offset<wire::Instr> Table(const Instr& instr) {
    const auto operands = List(instr.operands);
    const auto guard = Exprs(instr.guard);
    const bool load = instr.kind == Instr::Kind::kLoad;
    return wire::CreateInstr(out_, Byte(instr.kind), Byte(instr.dtype), Byte(instr.op), operands,
                             instr.ref, instr.result, instr.literal.bits, Id(instr.index), guard,
                             load ? Byte(Classify(instr.index, instr.guard)) : 0);
  }

  Offset<wire::Stage> Table(const Stage& stage) {
    const auto operands = List(stage.operands);
    const auto guard = Exprs(stage.guard);
    return wire::CreateStage(out_, Byte(stage.kind), Byte(stage.combiner), operands, stage.axes,
                             guard);
  }

  Offset<wire::Store> Table(const Store& store) {
    const auto guard = Exprs(store.guard);
    return wire::CreateStore(out_, Byte(store.scope), store.buffer, Id(store.index), store.value,
                             guard, Byte(store.mode), Byte(store.combiner),
                             Byte(Classify(store.index, store.guard)), store.axes);
  }

  template <typename Wire, typename T>
  Offset<flatbuffers::Vector<Offset<Wire>>> Tables(const std::vector<T>& items) {
    std::vector<Offset<Wire>> tables;
    for (const T& item : items) tables.push_back(Table(item));
    return out_.CreateVector(tables);
  }

  Offset<wire::Section> Table(const Section& section) {
    const auto extents = Exprs(section.extents);
    const auto body = Tables<wire::Instr>(section.body);
    const auto stages = Tables<wire::Stage>(section.stages);
    const auto stores = Tables<wire::Store>(section.stores);
    return wire::CreateSection(out_, extents, section.parallel, body, stages, stores,
                               section.local);
  }

  flatbuffers::FlatBufferBuilder out_;
  std::vector<Offset<wire::Expr>> exprs_;
  absl::flat_hash_map<Expr, int32_t> ids_;
};

class Reader {
 public:
  absl::StatusOr<Kernel> Read(const wire::Kernel& in) {
    Read(*in.exprs());
    Kernel kernel{.symbols = Exprs(in.symbols()),
                  .numerics = {in.fast(), in.deterministic(), in.tf32()}};
    for (const wire::Buffer* buffer : *in.buffers()) {
      kernel.buffers.push_back({DType{buffer->dtype()}, Access{buffer->access()}});
    }
    for (uint8_t dtype : *in.scalars()) kernel.scalars.push_back(DType{dtype});
    for (const wire::Section* section : *in.sections()) kernel.sections.push_back(Read(*section));
    if (malformed_) return Invalid("the kernel description has a malformed or huge expression");
    return kernel;
  }

  absl::StatusOr<std::vector<Expr>> Read(const wire::ExprList& in) {
    Read(*in.exprs());
    std::vector<Expr> list = Exprs(in.list());
    if (malformed_) return Invalid("an expression is malformed or huge");
    return list;
  }

 private:
  void Read(const flatbuffers::Vector<Offset<wire::Expr>>& table) {
    for (const wire::Expr* e : table) {
      exprs_.push_back(Read(*e));
      if (exprs_.back().complexity() > kMaxExprComplexity) malformed_ = true;
      if (malformed_) break;
    }
  }

  static std::vector<int32_t> List(const Ints* values) {
    return values ? std::vector<int32_t>(values->begin(), values->end()) : std::vector<int32_t>();
  }

  Expr At(int32_t id) {
    if (id >= 0 && id < std::ssize(exprs_)) return exprs_[id];
    malformed_ = true;
    return 0;
  }

  std::vector<Expr> Exprs(const Ints* ids) {
    std::vector<Expr> exprs;
    for (int32_t id : List(ids)) exprs.push_back(At(id));
    return exprs;
  }

  // Expressions are rebuilt as they were written. Simplifying them again could give another form.
  Expr Read(const wire::Expr& e) {
    const Expr::Kind kind{e.kind()};
    if (kind == Expr::Kind::kConstant) return e.constant();
    if (kind == Expr::Kind::kSum && e.terms()) {
      Polynomial sum{{}, e.constant()};
      for (const wire::Term* term : *e.terms()) {
        sum.terms.push_back({term->coefficient(), Exprs(term->factors())});
        for (const Expr& factor : sum.terms.back().factors) {
          malformed_ |= factor.is_constant() || factor.kind() == Expr::Kind::kSum;
        }
      }
      return malformed_ ? 0 : ExprFactory::Sum(std::move(sum));
    }
    if (kind == Expr::Kind::kFloorDiv || kind == Expr::Kind::kMod || kind == Expr::Kind::kMin ||
        kind == Expr::Kind::kMax) {
      return ExprFactory::Binary(kind, At(e.lhs()), At(e.rhs()));
    }
    if (const int index = e.var_index(); kind == Expr::Kind::kVar && index >= 0) {
      const VarKind var{e.var_kind()};
      if (var == VarKind::kSymbol && e.min() <= e.max()) {
        return Expr::Symbol(index, e.min(), e.max(), e.divisor());
      }
      if (var == VarKind::kAxis && index < kMaxAxes) return Expr::Axis(index, At(e.lhs()));
      if (var == VarKind::kValue) return Expr::Value(index, At(e.lhs()));
    }
    malformed_ = true;
    return 0;
  }

  Section Read(const wire::Section& in) {
    Section section{.extents = Exprs(in.extents()), .parallel = in.parallel(), .local = in.local()};
    for (const wire::Instr* i : *in.body()) {
      const Instr::Kind kind{i->kind()};
      const DType dtype{i->dtype()};
      const Literal literal =
          kind == Instr::Kind::kConstant ? Literal{dtype, i->literal()} : Literal{};
      section.body.push_back({kind, dtype, Op{i->op()}, List(i->operands()), i->ref(), i->result(),
                              literal, At(i->index()), Exprs(i->guard())});
    }
    for (const wire::Stage* s : *in.stages()) {
      section.stages.push_back({Stage::Kind{s->kind()}, Combiner{s->combiner()},
                                List(s->operands()), s->axes(), Exprs(s->guard())});
    }
    for (const wire::Store* s : *in.stores()) {
      section.stores.push_back({Store::Scope{s->scope()}, s->buffer(), At(s->index()), s->value(),
                                Exprs(s->guard()), Store::Mode{s->mode()}, Combiner{s->combiner()},
                                s->axes()});
    }
    return section;
  }

  std::vector<Expr> exprs_;
  bool malformed_ = false;
};

}  // namespace

std::string Serialize(const Kernel& kernel) { return Writer().Write(kernel); }

absl::StatusOr<Kernel> Deserialize(absl::string_view bytes) {
  std::vector<uint64_t> aligned;
  const auto* in = VerifyBuffer<wire::Kernel>(bytes, wire::KernelIdentifier(), aligned);
  if (in == nullptr) return Invalid("the bytes are no kernel description");
  if (in->version() > kKernelFormatVersion) {
    return absl::UnimplementedError(absl::StrCat("the kernel description has version ",
                                                 in->version(), ", and this reader knows ",
                                                 kKernelFormatVersion));
  }
  XF_ASSIGN_OR_RETURN(Kernel kernel, Reader().Read(*in));
  XF_RETURN_IF_ERROR(Verify(kernel));
  return kernel;
}

std::string Serialize(absl::Span<const Expr> exprs) { return Writer().Write(exprs); }

absl::StatusOr<std::vector<Expr>> DeserializeExprs(absl::string_view bytes) {
  std::vector<uint64_t> aligned;
  const auto* in = VerifyBuffer<wire::ExprList>(bytes, nullptr, aligned);
  if (in == nullptr) return Invalid("the bytes are no list of expressions");
  return Reader().Read(*in);
}

}  // namespace crossfuse
