// The function being generated for one phase, and what it reads from its Task.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "emit/facts.h"
#include "emit/ir.h"
#include "runtime/task.h"
#include "schedule/loop_nest.h"

namespace crossfuse::cpu {

// The getters load in the function's entry block, so their results may be used anywhere.
class Frame {
 public:
  Frame(Ir& ir, const LoopNest& nest, const Phase& phase, const std::string& name);

  Ir& ir() const { return ir_; }
  const LoopNest& nest() const { return nest_; }
  const Section& section() const { return *nest_.section; }
  Facts facts(int32_t value) const { return facts_[value]; }

  Value* Field(size_t offset);  // An integer field of Task.
  Value* Buffer(int index);
  Value* Scalar(int index);
  Value* Symbol(int index);
  Value* ArrayBase(int index);
  bool Spans(int axis) const { return (phase_.whole >> axis & 1) != 0; }

  // A whole step of zeros that inactive lanes read, and eight bytes that they write.
  Value* Zeros();
  Value* Sink();

  // Records a check's failure if the condition holds in any lane. `value` and `size` are i64.
  void Flag(int32_t check, Value* condition, Value* value, Value* size);

 private:
  Value* Load(Type* type, Value* base, size_t offset);
  Value* Pointer(size_t offset);

  Ir& ir_;
  const LoopNest& nest_;
  const Phase& phase_;
  std::vector<Facts> facts_;
  llvm::Function* function_;
  llvm::IRBuilder<> entry_;
  absl::flat_hash_map<std::pair<Value*, size_t>, Value*> loaded_;
};

}  // namespace crossfuse::cpu
