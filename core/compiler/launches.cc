#include "compiler/launches.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "compiler/section_passes.h"

namespace crossfuse {
namespace {

constexpr double kSmallBytes = 512 * 1024;
constexpr double kHugeBytes = 64 << 20;
constexpr size_t kMaxSections = 24;
constexpr size_t kMaxPackedInstructions = 1024;
constexpr int kPackingLookahead = 64;
constexpr size_t kMaxTermsInKernel = 16;

template <typename T>
int32_t Number(std::vector<T>& list, const T& item) {
  const int32_t number = std::ranges::find(list, item) - list.begin();
  if (number == std::ssize(list)) list.push_back(item);
  return number;
}

// An upper bound: sections often share symbols.
int CountArguments(const Dag& dag, const Lowered& lowered) {
  const Section& section = lowered.section;
  const auto scalars = std::ranges::count(section.body, Instr::Kind::kScalar, &Instr::kind);
  return static_cast<int>(lowered.buffers.size() + scalars) +
         (dag.hints.empty() ? 0 : section.rank());
}

class Packer {
 public:
  Packer(const Dag& dag, const Group& first, int max_arguments)
      : dag_(dag), first_(first), arguments_left_(max_arguments) {
    Take(first);
  }

  // Sections share their launch's resources, which suits small and pointwise ones. A large one is
  // not moved across a call, since its result would take up memory all the while.
  bool TryAdding(const Group& group, bool across_call) {
    if (!CanShare(first_) || !CanShare(group) || (across_call && !IsSmall(group)) ||
        sections_ == kMaxSections || CountArguments(dag_, group.lowered) > arguments_left_ ||
        instructions_ + group.lowered.section.body.size() > kMaxPackedInstructions) {
      return false;
    }
    Take(group);
    return true;
  }

 private:
  static bool IsSmall(const Group& group) { return group.cost.bytes() <= kSmallBytes; }
  static bool CanShare(const Group& group) {
    return IsSmall(group) || group.lowered.section.inner_axes() == 0;
  }

  void Take(const Group& group) {
    ++sections_;
    instructions_ += group.lowered.section.body.size();
    arguments_left_ -= CountArguments(dag_, group.lowered);
  }

  const Dag& dag_;
  const Group& first_;
  int arguments_left_;
  size_t sections_ = 0, instructions_ = 0;
};

// Rewrites a plan's expressions in a kernel's own symbols.
class SymbolBinder {
 public:
  explicit SymbolBinder(Launch& launch) : launch_(launch) {}

  Expr Bind(const Expr& e) {
    if (e.is_constant()) return e;
    if (const auto it = done_.find(e); it != done_.end()) return it->second;
    const Expr bound = Translate(e);
    return done_[e] = bound;
  }

 private:
  static bool HostKnows(const Expr& e) { return e.axes() == 0 && !e.Contains(VarKind::kValue); }

  Expr Pass(const Expr& e, int64_t min) {
    const int32_t number = Number(launch_.symbols, e);
    std::vector<Expr>& declared = launch_.kernel.symbols;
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
      Expr product =
          passed ? PassPolynomial(polynomials.extract(polynomial).mapped()) : term.coefficient;
      for (const Expr& factor : passed ? shared : term.factors) product = product * Bind(factor);
      sum = sum + product;
    }
    return sum;
  }

  // Its common factor stays in the kernel, so that its multiples share one argument.
  Expr PassPolynomial(absl::Span<const Term> terms) {
    int64_t factor = 0;
    for (const Term& term : terms) {
      factor = term.coefficient == kNoLowerBound ? 1 : std::gcd(factor, term.coefficient);
    }
    const Expr reduced = SumOf(terms, factor), whole = reduced.max() <= 0 ? -reduced : reduced;
    return Pass(whole, whole.min()) * (whole == reduced ? factor : -factor);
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
    if (HostKnows(e)) return Pass(e, e.min());
    if (e.kind() == Kind::kVar) {
      const auto make = e.var().kind == VarKind::kAxis ? Expr::Axis : Expr::Value;
      return make(e.var().index, Bind(e.limit()));
    }
    const Expr lhs = Bind(e.lhs());
    if (e.kind() == Kind::kMin) return Min(lhs, Bind(e.rhs()));
    if (e.kind() == Kind::kMax) return Max(lhs, Bind(e.rhs()));
    // Every divisor is a positive size. As one symbol it keeps that fact, and so do its products.
    const Expr rhs = e.rhs().terms().size() + (e.rhs().constant() != 0) > 1 || e.rhs().min() < 1
                         ? Pass(Max(e.rhs(), 1), 1)
                         : Bind(e.rhs());
    return e.kind() == Kind::kMod ? Mod(lhs, rhs) : FloorDiv(lhs, rhs);
  }

  Launch& launch_;
  absl::flat_hash_map<Expr, Expr> done_;
};

// The stages and the costliest ops, in order of appearance.
std::string NameOf(const Kernel& kernel) {
  constexpr size_t kMaxWords = 4;
  for (int least_cost : {8, 0}) {
    std::vector<absl::string_view> words;
    for (const Section& section : kernel.sections) {
      for (const Instr& instr : section.body) {
        if (instr.kind == Instr::Kind::kResult)
          Number(words, Name(section.stages[instr.ref].combiner));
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

// For each group, the earliest place in the program of it or of anything that waits for it. Its own
// place is not enough, since fusion may have merged early work into a late group.
std::vector<int> Deadlines(const std::vector<Group>& groups) {
  std::vector<int> by_place(groups.size()), deadlines(groups.size(), -1);
  std::iota(by_place.begin(), by_place.end(), 0);
  std::ranges::sort(by_place, {}, [&](int group) { return groups[group].members.back(); });
  for (int first : by_place) {
    for (std::vector<int> pending = {first}; !pending.empty();) {
      const int group = pending.back();
      pending.pop_back();
      if (deadlines[group] >= 0) continue;
      deadlines[group] = groups[first].members.back();
      pending.insert(pending.end(), groups[group].after.begin(), groups[group].after.end());
    }
  }
  return deadlines;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<int>>> OrderGroups(const Dag& dag,
                                                          const std::vector<Group>& groups,
                                                          const FusionOptions& options) {
  const std::vector<int> deadlines = Deadlines(groups);
  auto position = [&](int group) { return deadlines[group]; };
  auto is_call = [&](int group) { return dag[groups[group].members[0]].kind == NodeKind::kCall; };
  auto is_huge = [&](int group) {
    return !is_call(group) && groups[group].cost.bytes() >= kHugeBytes;
  };
  std::vector<std::vector<int>> waiters(groups.size());
  std::vector<size_t> waiting_for(groups.size());
  std::set<std::pair<int, int>> ready;  // By position in the program.
  std::multiset<int> pending_calls;
  for (int group = 0; group < std::ssize(groups); ++group) {
    for (int other : groups[group].after) waiters[other].push_back(group);
    waiting_for[group] = groups[group].after.size();
    if (waiting_for[group] == 0) ready.emplace(position(group), group);
    if (is_call(group)) pending_calls.insert(position(group));
  }
  std::vector<std::vector<int>> batches;
  while (!ready.empty()) {
    std::vector<int>& batch = batches.emplace_back(1, ready.begin()->second);
    ready.erase(ready.begin());
    if (is_call(batch[0])) pending_calls.erase(pending_calls.find(position(batch[0])));
    if (options.enabled && !is_call(batch[0])) {
      Packer packer(dag, groups[batch[0]], options.max_arguments);
      auto it = ready.begin();
      for (int looked = 0; it != ready.end() && looked < kPackingLookahead; ++looked) {
        const bool across_call = !pending_calls.empty() && *pending_calls.begin() < it->first;
        const bool taken =
            !is_call(it->second) && packer.TryAdding(groups[it->second], across_call);
        if (taken) batch.push_back(it->second);
        it = taken ? ready.erase(it) : std::next(it);
      }
    }
    for (int group : batch) {
      for (int waiter : waiters[group]) {
        if (--waiting_for[waiter] != 0) continue;
        // The only reader of a huge result goes next, so that several such are not alive at once.
        const bool frees = waiters[group].size() == 1 && is_huge(group) && is_huge(waiter) &&
                           (pending_calls.empty() || *pending_calls.begin() > position(waiter));
        ready.emplace(frees ? -1 : position(waiter), waiter);
      }
    }
  }
  if (std::ranges::count(waiting_for, 0) != std::ssize(groups))
    return absl::InternalError("fusion made a cycle");
  return batches;
}

Launch MakeLaunch(const Dag& dag, std::vector<Group> groups, const Numerics& numerics) {
  Launch launch{.kernel = {.numerics = numerics}};
  Kernel& kernel = launch.kernel;
  SymbolBinder binder(launch);
  for (const Group& group : groups) {
    auto renumber = [&](int32_t& buffer, Access access) {
      const int owner = group.lowered.owners[buffer];
      buffer = Number(launch.buffers, owner);
      if (buffer == std::ssize(kernel.buffers))
        kernel.buffers.push_back({dag[owner].dtype, access});
      if (kernel.buffers[buffer].access != access)
        kernel.buffers[buffer].access = Access::kReadWrite;
    };
    Section& section = kernel.sections.emplace_back(group.lowered.section);
    for (Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref, Access::kRead);
      if (instr.kind != Instr::Kind::kScalar) continue;
      instr.ref = Number(launch.scalars, instr.ref);
      if (instr.ref == std::ssize(kernel.scalars)) kernel.scalars.push_back(instr.dtype);
    }
    for (Store& store : section.stores) renumber(store.buffer, Access::kWrite);
    for (Expr& extent : section.extents) extent = binder.Bind(extent);
    RewriteExprs(section, [&](const Expr& e) { return binder.Bind(e); });
  }
  launch.name = NameOf(kernel);
  launch.bytes = Serialize(kernel);
  launch.groups = std::move(groups);
  return launch;
}

}  // namespace crossfuse
