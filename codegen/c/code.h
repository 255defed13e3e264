// The statements of the C IR, and the builder that emitters write them with.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "c/ir.h"

namespace crossfuse::c {

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind : uint8_t {
    kDeclare,  // A name, and its value.
    kAssign,   // A variable or a Load, and a value.
    kCall,     // The call.
    kIf,       // The condition.
    kFor,      // The counter, its first value, its end and its step.
    kWhile,    // The condition.
    kBreak,
  };
  Kind kind;
  absl::InlinedVector<Value, 2> operands;
  Block body;
  Block otherwise;  // Of a kIf.
};

// Builds one Block. Names last until the end of the If or the loop in which they were made. They
// are t0, t1 and so on, unless the caller gives one that will read better.
class Code {
 public:
  using Body = absl::FunctionRef<void()>;

  // Names the value as it is now. A pure value that already has a name is not computed again.
  Value Let(const Value& value, std::string name = "");
  // The same where `condition` holds. Elsewhere it is `otherwise`, and `value` is not evaluated.
  // This is the form from which compilers make a predicated load.
  Value LetIf(const Value& condition, const Value& value, const Value& otherwise);
  Value Variable(const Value& initial, std::string name = "");

  // These three happen only where `condition` holds.
  void Assign(const Value& target, const Value& value, const Value& condition = true);
  void Do(const Value& call, const Value& condition = true);
  void Break(const Value& condition);

  void If(const Value& condition, Body body);
  // Counts in the type of `begin`. No loop is unrolled: emitters do that, and know the cost.
  void For(const Value& begin, const Value& end, const Value& step,
           absl::FunctionRef<void(const Value& counter)> body, std::string name = "");
  void While(const Value& condition, Body body);
  void Append(Statement&& statement) { open_.back().block.push_back(std::move(statement)); }

  // The number of the innermost block, and whether names that were made in one can still be used.
  int scope() const { return open_.back().number; }
  bool IsOpen(int scope) const;
  bool in_loop() const { return loops_ > 0; }

  const Block& statements() const { return open_.front().block; }
  Block Finish() { return std::move(open_.front().block); }

 private:
  struct Scope {
    int number = 0;
    Block block;
  };
  struct Named {
    Value name;
    int scope = -1;
  };
  struct ByTree {
    size_t operator()(const Value& value) const { return value->hash; }
    bool operator()(const Value& a, const Value& b) const { return Same(a, b); }
  };

  Value NewName(Type type, std::string name, bool is_variable);
  void AppendIf(const Value& condition, Statement&& statement);
  void Nest(Statement statement, Body body);

  std::vector<Scope> open_{1};
  absl::flat_hash_map<Value, Named, ByTree, ByTree> named_{64};
  int names_ = 0, scopes_ = 0, loops_ = 0;
};

}  // namespace crossfuse::c
