#include "emit/ir.h"

#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/InlineAsm.h"

namespace crossfuse::cpu {

int LaneCount(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector ? static_cast<int>(vector->getNumElements()) : 1;
}

Type* Ir::RegisterType(DType dtype) {
  if (dtype == DType::kBool) return getInt1Ty();
  return dtype == DType::kBF16 ? getFloatTy() : MemoryType(dtype);
}

Type* Ir::MemoryType(DType dtype) {
  if (dtype == DType::kF32) return getFloatTy();
  return dtype == DType::kF64 ? getDoubleTy() : getIntNTy(BitWidth(dtype));
}

Value* Ir::FromMemory(Value* bits, DType dtype) {
  if (dtype == DType::kBool) return CreateICmpNE(bits, Int(bits, 0));
  if (dtype != DType::kBF16) return bits;
  return AsFloat(CreateShl(CreateZExt(bits, Like(getInt32Ty(), bits)), 16));
}

Value* Ir::ToMemory(Value* value, DType dtype) {
  if (dtype == DType::kBool) return CreateZExt(value, Like(getInt8Ty(), value));
  if (dtype != DType::kBF16) return value;
  return CreateTrunc(CreateLShr(AsInt(value), 16), Like(getInt16Ty(), value));
}

Value* Ir::Constant(const Literal& literal) {
  Value* bits = CreateTrunc(getInt64(literal.bits), getIntNTy(BitWidth(literal.dtype)));
  return FromMemory(CreateBitCast(bits, MemoryType(literal.dtype)), literal.dtype);
}

Type* Ir::Vector(Type* element, int lanes) {
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

Value* Ir::Int(const Value* like, int64_t value) {
  return llvm::ConstantInt::get(like->getType(), value, /*IsSigned=*/true);
}

Value* Ir::Real(const Value* like, double value) {
  return llvm::ConstantFP::get(like->getType(), value);
}

Value* Ir::Lanewise(Type* element, llvm::ArrayRef<int64_t> values) {
  std::vector<llvm::Constant*> lanes;
  for (int64_t value : values) lanes.push_back(llvm::ConstantInt::get(element, value, true));
  return llvm::ConstantVector::get(lanes);
}

Value* Ir::Splat(Value* value, int lanes) {
  return lanes == 1 || value->getType()->isVectorTy() ? value : CreateVectorSplat(lanes, value);
}

Value* Ir::Extract(Value* vector, int first, int count) {
  if (count == LaneCount(vector)) return vector;
  if (count == 1) return CreateExtractElement(vector, first);
  return CreateShuffleVector(vector, llvm::createSequentialMask(first, count, 0));
}

Value* Ir::Concat(llvm::ArrayRef<Value*> parts) {
  return parts.size() == 1 ? parts[0] : llvm::concatenateVectors(*this, parts);
}

Value* Ir::AsInt(Value* value) {
  return CreateBitCast(value, Like(getIntNTy(value->getType()->getScalarSizeInBits()), value));
}

Value* Ir::AsFloat(Value* value) {
  const bool single = value->getType()->getScalarSizeInBits() == 32;
  return CreateBitCast(value, Like(single ? getFloatTy() : getDoubleTy(), value));
}

Value* Ir::Both(Value* a, Value* b) {
  if (!a || !b) return a ? a : b;
  const int lanes = std::max(LaneCount(a), LaneCount(b));
  return CreateAnd(Splat(a, lanes), Splat(b, lanes));
}

Value* Ir::Any(Value* condition) {
  return CreateIsNotNull(CreateBitCast(condition, getIntNTy(LaneCount(condition))));
}

Value* Ir::All(Value* condition) {
  Value* bits = CreateBitCast(condition, getIntNTy(LaneCount(condition)));
  return CreateICmpEQ(bits, Int(bits, -1));
}

Value* Ir::Fma(Value* a, Value* b, Value* c) {
  return CreateIntrinsic(llvm::Intrinsic::fma, {a->getType()}, {a, b, c});
}

Value* Ir::RoundUp(Value* count, int64_t multiple) {
  return CreateMul(CreateUDiv(CreateAdd(count, getInt64(multiple - 1)), getInt64(multiple)),
                   getInt64(multiple));
}

Value* Ir::Read(Type* type, Value* address) {
  return CreateAlignedLoad(type, address, llvm::Align(1));
}

llvm::StoreInst* Ir::Write(Value* value, Value* address) {
  return CreateAlignedStore(value, address, llvm::Align(1));
}

void Ir::KeepLoadsBelow() {
  CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(getVoidTy(), false), "", "~{memory}",
                                  /*hasSideEffects=*/true));
}

void Ir::Prefetch(Value* address, int level) {
  CreateIntrinsic(
      llvm::Intrinsic::prefetch, {getPtrTy()},
      {address, /*write=*/getInt32(0), /*locality=*/getInt32(4 - level), /*data=*/getInt32(1)});
}

llvm::AllocaInst* Ir::Variable(Type* type) {
  llvm::BasicBlock& entry = GetInsertBlock()->getParent()->getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type);
}

llvm::AllocaInst* Ir::Variable(Value* initial) {
  llvm::AllocaInst* variable = Variable(initial->getType());
  CreateStore(initial, variable);
  return variable;
}

Value* Ir::Get(llvm::AllocaInst* variable) {
  return CreateLoad(variable->getAllocatedType(), variable);
}

llvm::BasicBlock* Ir::NewBlock() {
  return llvm::BasicBlock::Create(getContext(), "", GetInsertBlock()->getParent());
}

void Ir::If(Value* condition, absl::FunctionRef<void()> then) {
  if (!condition) return then();
  IfElse(
      condition,
      [&]() -> Value* {
        then();
        return nullptr;
      },
      []() -> Value* { return nullptr; });
}

void Ir::IfStreaming(Value* run_input_bytes, absl::FunctionRef<void()> streaming,
                     absl::FunctionRef<void()> otherwise) {
  if (!target().has_streaming_prefetch()) return otherwise();
  const auto arm = [](absl::FunctionRef<void()> body) {
    return [body]() -> Value* {
      body();
      return nullptr;
    };
  };
  IfElse(CreateICmpSGT(run_input_bytes, getInt64(target().last_level_bytes * 3 / 2)),
         arm(streaming), arm(otherwise));
}

Value* Ir::IfElse(Value* condition, absl::FunctionRef<Value*()> then,
                  absl::FunctionRef<Value*()> otherwise) {
  if (const auto* known = llvm::dyn_cast<llvm::ConstantInt>(condition)) {
    return known->isOne() ? then() : otherwise();
  }
  llvm::BasicBlock* arms[] = {NewBlock(), NewBlock()};
  llvm::BasicBlock* after = NewBlock();
  CreateCondBr(condition, arms[0], arms[1]);
  Value* results[2];
  for (int arm = 0; arm < 2; ++arm) {
    SetInsertPoint(arms[arm]);
    results[arm] = arm == 0 ? then() : otherwise();
    arms[arm] = GetInsertBlock();
    CreateBr(after);
  }
  SetInsertPoint(after);
  if (!results[0]) return nullptr;
  llvm::PHINode* result = CreatePHI(results[0]->getType(), 2);
  for (int arm = 0; arm < 2; ++arm) result->addIncoming(results[arm], arms[arm]);
  return result;
}

void Ir::For(Value* begin, Value* end, int64_t step, absl::FunctionRef<void(Value*)> body) {
  If(CreateICmpSLT(begin, end), [&] {
    const auto* first = llvm::dyn_cast<llvm::ConstantInt>(begin);
    const auto* last = llvm::dyn_cast<llvm::ConstantInt>(end);
    if (first && last && last->getSExtValue() - first->getSExtValue() <= step) return body(begin);
    llvm::BasicBlock* before = GetInsertBlock();
    DoWhile([&] {
      llvm::PHINode* position = CreatePHI(getInt64Ty(), 2);
      position->addIncoming(begin, before);
      body(position);
      Value* next = CreateNSWAdd(position, getInt64(step));
      position->addIncoming(next, GetInsertBlock());
      return CreateICmpSLT(next, end);
    });
  });
}

void Ir::For(int64_t count, absl::FunctionRef<void(Value*)> body) {
  For(getInt64(0), getInt64(count), 1, body);
}

void Ir::DoWhile(absl::FunctionRef<Value*()> body) {
  llvm::BasicBlock* loop = NewBlock();
  CreateBr(loop);
  SetInsertPoint(loop);
  Value* again = body();
  llvm::BasicBlock* after = NewBlock();
  CreateCondBr(again, loop, after);
  SetInsertPoint(after);
}

}  // namespace crossfuse::cpu
