#include "frame.h"

#include "crossfuse/xf_plugin.h"

namespace crossfuse::cpu {

Frame::Frame(Ir& ir, const Plan& plan, const Phase& phase, const std::string& name)
    : ir_(ir),
      plan_(plan),
      phase_(phase),
      facts_(FindFacts(*plan.section, ir.target())),
      function_(
          llvm::Function::Create(llvm::FunctionType::get(ir.getInt32Ty(), {ir.getPtrTy()}, false),
                                 llvm::Function::ExternalLinkage, name, ir.module())),
      entry_(llvm::BasicBlock::Create(ir.getContext(), "", function_)) {
  llvm::BasicBlock* start = llvm::BasicBlock::Create(ir.getContext(), "", function_);
  entry_.SetInsertPoint(entry_.CreateBr(start));
  ir.SetInsertPoint(start);
  faults_ = ir.Variable(ir.getInt32(0));
}

void Frame::Return() { ir_.CreateRet(ir_.Get(faults_)); }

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
  const DType dtype = plan_.kernel->scalars[index];
  Value* table = Pointer(offsetof(Task, scalars));
  return ir_.FromMemory(Load(ir_.MemoryType(dtype), table, index * sizeof(uint64_t)), dtype);
}

Value* Frame::Symbol(int index) {
  return Load(ir_.getInt64Ty(), Pointer(offsetof(Task, symbols)), index * sizeof(int64_t));
}

Value* Frame::ArrayBase(int index) {
  Value* base =
      Pointer(plan_.arrays[index].is_local() ? offsetof(Task, scratch) : offsetof(Task, workspace));
  Value* offsets = Pointer(offsetof(Task, array_offsets));
  return entry_.CreatePtrAdd(base, Load(ir_.getInt64Ty(), offsets, index * sizeof(int64_t)));
}

Value* Frame::Zeros() {
  return ir_.module().getOrInsertGlobal("zeros", ir_.getInt64Ty(), [&] {
    return new llvm::GlobalVariable(ir_.module(), ir_.getInt64Ty(), /*isConstant=*/true,
                                    llvm::GlobalValue::PrivateLinkage, ir_.getInt64(0), "zeros");
  });
}

Value* Frame::Sink() { return ir_.Variable(ir_.getInt64Ty()); }

void Frame::Flag(uint32_t fault, Value* condition) {
  Value* bits = ir_.CreateSelect(ir_.Any(condition), ir_.getInt32(fault), ir_.getInt32(0));
  ir_.CreateStore(ir_.CreateOr(ir_.Get(faults_), bits), faults_);
}

}  // namespace crossfuse::cpu
