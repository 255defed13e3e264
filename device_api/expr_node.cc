// Making and interning nodes, with the range and divisor of each.
#include "expr_node.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <unordered_map>

namespace crossfuse {
namespace {

using Kind = Expr::Kind;
using Node = Expr::Node;

// Wide enough for any product of two bounds. The ends of int64 stand for "no bound".
using Wide = __int128;
constexpr Wide kFar = Wide{1} << 100;

int64_t Narrow(Wide x) {
  return static_cast<int64_t>(std::clamp<Wide>(x, kNoLowerBound, kNoUpperBound));
}
bool Unbounded(int64_t x) { return x == kNoLowerBound || x == kNoUpperBound; }

struct Range {
  int64_t min, max;
};

Range Multiply(Range a, Range b) {
  Wide low = kFar, high = -kFar;
  for (int64_t x : {a.min, a.max}) {
    for (int64_t y : {b.min, b.max}) {
      Wide product = Wide{x} * y;
      if (product != 0 && (Unbounded(x) || Unbounded(y))) product = product < 0 ? -kFar : kFar;
      low = std::min(low, product);
      high = std::max(high, product);
    }
  }
  return {Narrow(low), Narrow(high)};
}

int64_t Magnitude(int64_t x) { return x == kNoLowerBound ? int64_t{1} << 62 : std::abs(x); }

void DeriveSum(Node& node) {
  Wide low = node.constant, high = node.constant;
  node.divisor = Magnitude(node.constant);
  for (const Term& term : node.terms) {
    Range range{term.coefficient, term.coefficient};
    int64_t divisor = Magnitude(term.coefficient);
    for (const Expr& factor : term.factors) {
      range = Multiply(range, {factor.min(), factor.max()});
      if (Wide{divisor} * factor.divisor() <= kNoUpperBound) divisor *= factor.divisor();
    }
    low += range.min == kNoLowerBound ? -kFar : range.min;
    high += range.max == kNoUpperBound ? kFar : range.max;
    node.divisor = std::gcd(node.divisor, divisor);
  }
  node.min = Narrow(low);
  node.max = Narrow(high);
}

void DeriveBinary(Node& node) {
  const Expr &a = node.lhs, &b = node.rhs;
  if (node.kind != Kind::kFloorDiv) node.divisor = std::gcd(a.divisor(), b.divisor());
  if (node.kind == Kind::kMin) {
    node.min = std::min(a.min(), b.min());
    node.max = std::min(a.max(), b.max());
  } else if (node.kind == Kind::kMax) {
    node.min = std::max(a.min(), b.min());
    node.max = std::max(a.max(), b.max());
  } else if (node.kind == Kind::kMod) {
    if (b.min() >= 1) node.max = Unbounded(b.max()) ? b.max() : b.max() - 1;
    if (b.min() >= 1 || (b.min() == 0 && a.min() >= 0)) node.min = 0;
    if (b.min() >= 0 && a.min() >= 0) node.max = std::min(node.max, a.max());
  } else if (b.min() >= 0) {
    const int64_t least = std::max<int64_t>(b.min(), 1), most = std::max<int64_t>(b.max(), 1);
    if (!Unbounded(a.min())) node.min = FloorDivide(a.min(), a.min() < 0 ? least : most);
    if (!Unbounded(a.max())) node.max = FloorDivide(a.max(), a.max() < 0 ? most : least);
    if (b.min() == 0) {
      node.min = std::min<int64_t>(node.min, 0);
      node.max = std::max<int64_t>(node.max, 0);
    } else if (b.is_constant() && a.divisor() % b.constant() == 0) {
      node.divisor = a.divisor() / b.constant();
    }
  }
  node.divisor = std::max<int64_t>(node.divisor, 1);
}

uint64_t Mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  hash ^= hash >> 29;
  return hash * 0xbf58476d1ce4e5b9 + 1;
}

void Summarize(Node& node) {
  uint64_t hash = static_cast<uint64_t>(node.kind);
  for (int64_t field : {static_cast<int64_t>(node.var.kind), int64_t{node.var.index}, node.constant,
                        node.min, node.max, node.divisor}) {
    hash = Mix(hash, field);
  }
  auto include = [&](const Expr& child) {
    hash = Mix(hash, child.hash());
    const Node* inner = ExprFactory::NodeOf(child);
    if (!inner || node.kind == Kind::kVar) return;
    node.axes |= inner->axes;
    node.var_kinds |= inner->var_kinds;
    node.complexity = std::min(node.complexity + inner->complexity, 1 << 29);
  };
  include(node.lhs);
  include(node.rhs);
  for (const Term& term : node.terms) {
    hash = Mix(hash, term.coefficient);
    for (const Expr& factor : term.factors) include(factor);
  }
  if (node.kind == Kind::kVar) {
    node.var_kinds = 1 << static_cast<int>(node.var.kind);
    if (node.var.kind == VarKind::kAxis) node.axes = uint64_t{1} << node.var.index;
  }
  node.hash = hash;
}

bool SameNode(const Node& a, const Node& b) {
  return a.kind == b.kind && a.var == b.var && a.constant == b.constant && a.lhs == b.lhs &&
         a.rhs == b.rhs && a.min == b.min && a.max == b.max && a.divisor == b.divisor &&
         a.terms == b.terms;
}

// Holds its nodes weakly, so that memory follows the expressions that are in use.
class InternTable {
 public:
  static InternTable& Get() {
    static InternTable* const table = [] {
      auto* made = new InternTable;
      auto unlock = [] { Get().mutex_.unlock(); };
      pthread_atfork([] { Get().mutex_.lock(); }, unlock, unlock);
      return made;
    }();
    return *table;
  }

  std::shared_ptr<const Node> Intern(Node& node) {
    const std::lock_guard lock(mutex_);
    for (auto [it, end] = entries_.equal_range(node.hash); it != end; ++it) {
      if (!SameNode(*it->second.node, node)) continue;
      if (auto alive = it->second.owner.lock()) return alive;
    }
    std::shared_ptr<const Node> made(new Node(std::move(node)), [](const Node* dead) {
      Get().Forget(dead);
      delete dead;
    });
    entries_.emplace(made->hash, Entry{made.get(), made});
    return made;
  }

 private:
  struct Entry {
    const Node* node;
    std::weak_ptr<const Node> owner;
  };

  void Forget(const Node* node) {
    const std::lock_guard lock(mutex_);
    auto it = entries_.equal_range(node->hash).first;
    while (it->second.node != node) ++it;
    entries_.erase(it);
  }

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> entries_;
};

// Made when the library loads, so that its host can put a fork handler ahead of this one.
[[maybe_unused]] const InternTable& kTableAtLoad = InternTable::Get();

Expr LimitedVariable(Var var, const Expr& limit) {
  const int64_t max = Unbounded(limit.max()) ? limit.max() : std::max<int64_t>(limit.max() - 1, 0);
  return ExprFactory::Intern({.kind = Kind::kVar, .var = var, .lhs = limit, .min = 0, .max = max});
}

}  // namespace

bool AtomLess(const Expr& a, const Expr& b) {
  auto key = [](const Expr& e) {
    const Node& node = *ExprFactory::NodeOf(e);
    const bool only_symbols = node.var_kinds == 1 << static_cast<int>(VarKind::kSymbol);
    return std::tuple(only_symbols, node.kind, node.var.kind, node.var.index, node.hash);
  };
  return key(a) < key(b);
}

Expr ExprFactory::Intern(Node node) {
  Summarize(node);
  Expr e;
  e.node_ = InternTable::Get().Intern(node);
  return e;
}

Expr ExprFactory::Sum(Polynomial sum) {
  for (Term& term : sum.terms) std::sort(term.factors.begin(), term.factors.end(), AtomLess);
  const auto less = [](const Term& a, const Term& b) {
    return std::lexicographical_compare(a.factors.begin(), a.factors.end(), b.factors.begin(),
                                        b.factors.end(), AtomLess);
  };
  // Most sums come as one or two sorted runs, which only need merging.
  const auto end = sum.terms.end(), middle = std::is_sorted_until(sum.terms.begin(), end, less);
  if (!std::is_sorted(middle, end, less)) std::sort(middle, end, less);
  Node node{.constant = sum.constant};
  node.terms.reserve(sum.terms.size());
  for (auto left = sum.terms.begin(), right = middle; left != middle || right != end;) {
    Term& term = left == middle || (right != end && less(*right, *left)) ? *right++ : *left++;
    if (term.factors.empty()) {
      node.constant = WrappingAdd(node.constant, term.coefficient);
    } else if (!node.terms.empty() && node.terms.back().factors == term.factors) {
      node.terms.back().coefficient = WrappingAdd(node.terms.back().coefficient, term.coefficient);
    } else {
      node.terms.push_back(std::move(term));
    }
  }
  std::erase_if(node.terms, [](const Term& term) { return term.coefficient == 0; });
  if (node.terms.empty()) return node.constant;
  if (const Term& first = node.terms[0]; node.constant == 0 && node.terms.size() == 1 &&
                                         first.coefficient == 1 && first.factors.size() == 1) {
    return first.factors[0];
  }
  DeriveSum(node);
  return Intern(std::move(node));
}

Expr ExprFactory::Binary(Kind kind, const Expr& lhs, const Expr& rhs) {
  Node node{.kind = kind, .lhs = lhs, .rhs = rhs};
  DeriveBinary(node);
  if (node.min == node.max && !Unbounded(node.min)) return node.min;
  return Intern(std::move(node));
}

void Polynomial::Add(const Expr& e) {
  constant = WrappingAdd(constant, e.constant());
  if (e.kind() != Kind::kSum && !e.is_constant()) terms.push_back({1, {e}});
  terms.insert(terms.end(), e.terms().begin(), e.terms().end());
}

Polynomial Expand(const Expr& e) {
  if (e.is_constant()) return {{}, e.constant()};
  if (e.kind() == Kind::kSum) return {{e.terms().begin(), e.terms().end()}, e.constant()};
  return {{Term{1, {e}}}, 0};
}

Expr Expr::Symbol(int index, int64_t min, int64_t max, int64_t divisor) {
  return ExprFactory::Intern({.kind = Kind::kVar,
                              .var = {VarKind::kSymbol, index},
                              .min = min,
                              .max = max,
                              .divisor = std::max<int64_t>(divisor, 1)});
}

Expr Expr::Axis(int index, const Expr& limit) {
  return limit == 1 ? 0 : LimitedVariable({VarKind::kAxis, index}, limit);
}

Expr Expr::Value(int index, const Expr& limit) {
  return LimitedVariable({VarKind::kValue, index}, limit);
}

Kind Expr::kind() const { return node_ ? node_->kind : Kind::kConstant; }
int64_t Expr::constant() const { return node_ ? node_->constant : value_; }
Var Expr::var() const { return node_->var; }
const Expr& Expr::limit() const { return node_->lhs; }
const Expr& Expr::lhs() const { return node_->lhs; }
const Expr& Expr::rhs() const { return node_->rhs; }
int64_t Expr::min() const { return node_ ? node_->min : value_; }
int64_t Expr::max() const { return node_ ? node_->max : value_; }
int64_t Expr::divisor() const { return node_ ? node_->divisor : Magnitude(value_); }
uint64_t Expr::axes() const { return node_ ? node_->axes : 0; }
int32_t Expr::complexity() const { return node_ ? node_->complexity : 1; }
uint64_t Expr::hash() const { return node_ ? node_->hash : Mix(0, value_); }

absl::Span<const Term> Expr::terms() const {
  return node_ ? absl::MakeConstSpan(node_->terms) : absl::Span<const Term>();
}

bool Expr::Contains(VarKind kind) const {
  return node_ && (node_->var_kinds >> static_cast<int>(kind) & 1);
}

}  // namespace crossfuse
