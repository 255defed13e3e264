#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse {
namespace {

constexpr size_t kMaxTermsInKernel = 16;

template <typename T>
int32_t Number(std::vector<T>& list, const T& item) {
  const int32_t number = std::ranges::find(list, item) - list.begin();
  if (number == std::ssize(list)) list.push_back(item);
  return number;
}

// Rewrites a plan's expressions in a kernel's own symbols.
class SymbolBinder {
 public:
  explicit SymbolBinder(GeneratedKernel& kernel) : kernel_(kernel) {}

  Expr Bind(const Expr& e) {
    if (e.is_constant()) return e;
    if (const auto it = done_.find(e); it != done_.end()) return it->second;
    const Expr bound = Translate(e);
    return done_[e] = bound;
  }

 private:
  static bool HostKnows(const Expr& e) { return e.axes() == 0 && !e.Contains(VarKind::kValue); }

  Expr AsArgument(const Expr& e, int64_t min) {
    const int32_t number = Number(kernel_.symbols, e);
    std::vector<Expr>& declared = kernel_.description.symbols;
    if (number == std::ssize(declared)) {
      declared.push_back(Expr::Symbol(number, min, std::max(e.max(), min), e.divisor()));
    }
    return declared[number];
  }

  // A long polynomial in sizes, such as the offset of a cat's hundredth part, is the host's to add
  // up. It then takes one argument, and no compiler searches its terms for common parts.
  Expr TranslateSum(const Expr& e) {
    const auto on_device = [](Term term) {
      std::erase_if(term.factors, HostKnows);
      return term.factors;
    };
    absl::flat_hash_map<std::vector<Expr>, std::vector<Term>> polynomials;
    for (const Term& term : e.terms()) {
      Term& rest = polynomials[on_device(term)].emplace_back(term);
      std::erase_if(rest.factors, std::not_fn(HostKnows));
    }
    Expr sum = e.constant();
    for (const Term& term : e.terms()) {
      const std::vector<Expr> shared = on_device(term);
      const auto polynomial = polynomials.find(shared);
      if (polynomial == polynomials.end()) continue;
      const bool passed = polynomial->second.size() > kMaxTermsInKernel;
      Expr product = passed ? PolynomialAsArgument(polynomials.extract(polynomial).mapped())
                            : term.coefficient;
      for (const Expr& factor : passed ? shared : term.factors) product = product * Bind(factor);
      sum = sum + product;
    }
    return sum;
  }

  // Its common factor stays in the kernel, so that its multiples share one argument.
  Expr PolynomialAsArgument(absl::Span<const Term> terms) {
    int64_t factor = 0;
    for (const Term& term : terms) {
      factor = term.coefficient == kNoLowerBound ? 1 : std::gcd(factor, term.coefficient);
    }
    const Expr reduced = SumOf(terms, factor), whole = reduced.max() <= 0 ? -reduced : reduced;
    return AsArgument(whole, whole.min()) * (whole == reduced ? factor : -factor);
  }

  // By halves, since each addition copies its operands.
  static Expr SumOf(absl::Span<const Term> terms, int64_t divisor) {
    if (terms.size() == 1) return Product(terms[0].factors) * (terms[0].coefficient / divisor);
    const size_t half = terms.size() / 2;
    return SumOf(terms.first(half), divisor) + SumOf(terms.subspan(half), divisor);
  }

  Expr Translate(const Expr& e) {
    using Kind = Expr::Kind;
    if (e.kind() == Kind::kSum) return TranslateSum(e);
    if (HostKnows(e)) return AsArgument(e, e.min());
    if (e.kind() == Kind::kVar) {
      const auto make = e.var().kind == VarKind::kAxis ? Expr::Axis : Expr::Value;
      return make(e.var().index, Bind(e.limit()));
    }
    const Expr lhs = Bind(e.lhs());
    if (e.kind() == Kind::kMin) return Min(lhs, Bind(e.rhs()));
    if (e.kind() == Kind::kMax) return Max(lhs, Bind(e.rhs()));
    // Every divisor is a positive size. As one symbol it keeps that fact, and so do its products.
    const Expr rhs = e.rhs().terms().size() + (e.rhs().constant() != 0) > 1 || e.rhs().min() < 1
                         ? AsArgument(Max(e.rhs(), 1), 1)
                         : Bind(e.rhs());
    return e.kind() == Kind::kMod ? Mod(lhs, rhs) : FloorDiv(lhs, rhs);
  }

  GeneratedKernel& kernel_;
  absl::flat_hash_map<Expr, Expr> done_;
};

// The stages and the costliest ops, in order of appearance.
std::string NameOf(const Kernel& kernel) {
  constexpr size_t kMaxWords = 4;
  for (int least_cost : {8, 0}) {
    std::vector<absl::string_view> words;
    for (const Section& section : kernel.sections) {
      for (const Instr& instr : section.body) {
        if (instr.kind == Instr::Kind::kResult) {
          const Stage& stage = section.stages[instr.ref];
          Number(words, stage.is_dot() ? absl::string_view("dot") : Name(stage.combiner));
        }
        if (instr.kind == Instr::Kind::kOp && Info(instr.op).cost >= least_cost &&
            instr.op != Op::kCast) {
          Number(words, Info(instr.op).name);
        }
      }
    }
    words.resize(std::min(words.size(), kMaxWords));
    if (!words.empty()) return absl::StrJoin(words, "_");
  }
  return "copy";
}

}  // namespace

Launch MakeLaunch(const Dag& dag, const std::vector<const Group*>& groups,
                  const Numerics& numerics) {
  Launch launch{.work = GeneratedKernel{.description = {.numerics = numerics}}};
  GeneratedKernel& generated = std::get<GeneratedKernel>(launch.work);
  Kernel& kernel = generated.description;
  SymbolBinder binder(generated);
  for (const Group* group : groups) {
    const auto [read, written] = CountTraffic(dag, group->lowered);
    launch.bytes_read = launch.bytes_read + read;
    launch.bytes_written = launch.bytes_written + written;
    auto renumber = [&](int32_t& buffer, Access access) {
      const int owner = group->lowered.owners[buffer];
      buffer = Number(launch.buffers, owner);
      if (buffer == std::ssize(kernel.buffers))
        kernel.buffers.push_back({dag[owner].dtype, access});
      if (kernel.buffers[buffer].access != access)
        kernel.buffers[buffer].access = Access::kReadWrite;
    };
    Section& section = kernel.sections.emplace_back(group->lowered.section);
    for (Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref, Access::kRead);
      if (instr.kind != Instr::Kind::kScalar) continue;
      instr.ref = Number(generated.scalars, instr.ref);
      if (instr.ref == std::ssize(kernel.scalars)) kernel.scalars.push_back(instr.dtype);
    }
    for (Store& store : section.stores) renumber(store.buffer, Access::kWrite);
    for (Expr& extent : section.extents) extent = binder.Bind(extent);
    RewriteExprs(section, [&](const Expr& e) { return binder.Bind(e); });
  }
  kernel.numerics.tf32 &= std::ranges::any_of(kernel.sections, HasDot);
  launch.name = NameOf(kernel);
  generated.bytes = Serialize(kernel);
  return launch;
}

}  // namespace crossfuse
