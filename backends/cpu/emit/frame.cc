#include "emit/frame.h"

#include "crossfuse/xf_plugin.h"
#include "llvm/IR/MDBuilder.h"

namespace crossfuse::cpu {

Frame::Frame(Ir& ir, const LoopNest& nest, const Phase& phase, const std::string& name)
    : ir_(ir),
      nest_(nest),
      phase_(phase),
      facts_(FindFacts(*nest.section, ir.target())),
      function_(
          llvm::Function::Create(llvm::FunctionType::get(ir.getVoidTy(), {ir.getPtrTy()}, false),
                                 llvm::Function::ExternalLinkage, name, ir.module())),
      entry_(llvm::BasicBlock::Create(ir.getContext(), "", function_)) {
  llvm::BasicBlock* start = llvm::BasicBlock::Create(ir.getContext(), "", function_);
  entry_.SetInsertPoint(entry_.CreateBr(start));
  ir.SetInsertPoint(start);
}

Value* Frame::Load(Type* type, Value* base, size_t offset) {
  Value*& value = loaded_[{base, offset}];
  if (!value) value = entry_.CreateLoad(type, entry_.CreatePtrAdd(base, entry_.getInt64(offset)));
  return value;
}

Value* Frame::Pointer(size_t offset) { return Load(ir_.getPtrTy(), function_->getArg(0), offset); }

Value* Frame::Field(size_t offset) { return Load(ir_.getInt64Ty(), function_->getArg(0), offset); }

Value* Frame::Buffer(int index) {
  Value* table = Pointer(offsetof(Task, buffers));
  const size_t at = index * sizeof(xf_pointer);
  Value* base = Load(ir_.getPtrTy(), table, at + offsetof(xf_pointer, base));
  Value* offset = Load(ir_.getInt64Ty(), table, at + offsetof(xf_pointer, offset));
  return entry_.CreatePtrAdd(base, offset);
}

Value* Frame::Scalar(int index) {
  const DType dtype = nest_.kernel->scalars[index];
  Value* table = Pointer(offsetof(Task, scalars));
  return ir_.FromMemory(Load(ir_.MemoryType(dtype), table, index * sizeof(uint64_t)), dtype);
}

Value* Frame::Symbol(int index) {
  return Load(ir_.getInt64Ty(), Pointer(offsetof(Task, symbols)), index * sizeof(int64_t));
}

Value* Frame::ArrayBase(int index) {
  Value* base =
      Pointer(nest_.arrays[index].is_local() ? offsetof(Task, scratch) : offsetof(Task, workspace));
  Value* offsets = Pointer(offsetof(Task, array_offsets));
  return entry_.CreatePtrAdd(base, Load(ir_.getInt64Ty(), offsets, index * sizeof(int64_t)));
}

Value* Frame::Zeros() {
  Type* type = llvm::ArrayType::get(ir_.getInt64Ty(), kMostLanes);
  return ir_.module().getOrInsertGlobal("zeros", type, [&] {
    auto* zeros = new llvm::GlobalVariable(ir_.module(), type, /*isConstant=*/true,
                                           llvm::GlobalValue::PrivateLinkage,
                                           llvm::Constant::getNullValue(type), "zeros");
    zeros->setAlignment(llvm::Align(64));
    return zeros;
  });
}

Value* Frame::Sink() { return ir_.Variable(ir_.getInt64Ty()); }

void Frame::Flag(int32_t check, Value* condition, Value* value, Value* size) {
  Value* lanes = ir_.CreateBitCast(condition, ir_.getIntNTy(LaneCount(condition)));
  const auto field = [&](size_t offset) {
    return ir_.CreatePtrAdd(function_->getArg(0), ir_.getInt64(offset));
  };
  const auto record = [&] {
    Value* lane = ir_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, lanes, ir_.getTrue());
    const auto pick = [&](Value* x) {
      return LaneCount(x) > 1 ? ir_.CreateExtractElement(x, lane) : x;
    };
    ir_.CreateStore(ir_.getInt64(check), field(offsetof(Task, failed)));
    ir_.CreateStore(pick(value), field(offsetof(Task, value)));
    ir_.CreateStore(pick(size), field(offsetof(Task, size)));
  };
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  ir_.If(ir_.CreateIsNotNull(lanes), [&] {
    Value* lowest = ir_.CreateLoad(ir_.getInt64Ty(), field(offsetof(Task, failed)));
    ir_.If(ir_.CreateICmpSLT(ir_.getInt64(check), lowest), record);
  });
  if (llvm::Instruction* branch = before->getTerminator()) {
    branch->setMetadata(llvm::LLVMContext::MD_prof,
                        llvm::MDBuilder(ir_.getContext()).createUnlikelyBranchWeights());
  }
}

}  // namespace crossfuse::cpu
