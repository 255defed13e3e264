// LLVM's IR builder, with structured control flow and operations on lanes.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "crossfuse/device_api/dtype.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

using llvm::Type;
using llvm::Value;

// 1 for a scalar.
int LaneCount(const Value* value);

// In registers a bool is an i1, an f16 is its i16 bits, and a bf16 is the float of the same value,
// so that rounding to bf16 and widening again never leaves the f32 lanes.
class Ir : public llvm::IRBuilder<> {
 public:
  Ir(llvm::Module& module, const Target& target)
      : llvm::IRBuilder<>(module.getContext()), module_(module), target_(target) {}

  llvm::Module& module() const { return module_; }
  const Target& target() const { return target_; }

  Type* RegisterType(DType dtype);
  Type* MemoryType(DType dtype);
  Value* FromMemory(Value* bits, DType dtype);
  Value* ToMemory(Value* value, DType dtype);
  Value* Constant(const Literal& literal);

  // One lane gives the scalar type.
  static Type* Vector(Type* element, int lanes);
  static Type* Like(Type* element, const Value* shape) { return Vector(element, LaneCount(shape)); }
  // Constants of the type of `like`.
  static Value* Int(const Value* like, int64_t value);
  static Value* Real(const Value* like, double value);
  Value* Lanewise(Type* element, llvm::ArrayRef<int64_t> values);

  // Repeats a scalar; returns a vector as it is.
  Value* Splat(Value* value, int lanes);
  Value* Extract(Value* vector, int first, int count);
  Value* Concat(llvm::ArrayRef<Value*> parts);
  // The same bits, as integers or floats of the same width.
  Value* AsInt(Value* value);
  Value* AsFloat(Value* value);
  // Conditions may be scalars or vectors, and null stands for true.
  Value* Both(Value* a, Value* b);
  Value* Any(Value* condition);
  Value* All(Value* condition);
  Value* Fma(Value* a, Value* b, Value* c);
  Value* Abs(Value* x) { return CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x); }
  Value* RoundUp(Value* count, int64_t multiple);

  // Element access that assumes no alignment.
  Value* Read(Type* type, Value* address);
  llvm::StoreInst* Write(Value* value, Value* address);

  // Emits no instruction. LLVM would gather the neighbouring loads of an unrolled loop at its top,
  // and then spill an accumulator to make room for them.
  void KeepLoadsBelow();
  // Asks for a line in the cache of this level, 1 or 2. The address need not be valid.
  void Prefetch(Value* address, int level);
  static constexpr int kNonTemporal = 4;  // A level at which no cache keeps the line.
  // Weights that the last-level cache cannot hold until the next run should stream past it, and so
  // leave the program's other data there. The first branch is for that case.
  void IfStreaming(Value* run_input_bytes, absl::FunctionRef<void()> streaming,
                   absl::FunctionRef<void()> otherwise);

  // A local variable of the current function.
  llvm::AllocaInst* Variable(Type* type);
  llvm::AllocaInst* Variable(Value* initial);
  Value* Get(llvm::AllocaInst* variable);

  // A null condition is true.
  void If(Value* condition, absl::FunctionRef<void()> then);
  // The arms return values of one type, or both null.
  Value* IfElse(Value* condition, absl::FunctionRef<Value*()> then,
                absl::FunctionRef<Value*()> otherwise);
  void For(Value* begin, Value* end, int64_t step, absl::FunctionRef<void(Value*)> body);
  void For(int64_t count, absl::FunctionRef<void(Value*)> body);
  // Repeats `body` until it returns false.
  void DoWhile(absl::FunctionRef<Value*()> body);

 private:
  llvm::BasicBlock* NewBlock();

  llvm::Module& module_;
  const Target& target_;
};

}  // namespace crossfuse::cpu
