#include "emit/microkernel.h"

#include <numeric>

#include "emit/multiply.h"
#include "runtime/task.h"

namespace crossfuse::cpu {
namespace {

class MicrokernelEmitter {
 public:
  MicrokernelEmitter(Ir& ir, const Microkernel& kernel, Value* block)
      : ir_(ir),
        kernel_(kernel),
        block_(block),
        word_(ir.MemoryType(kernel.multiply.sum)),
        vector_(Ir::Vector(word_, kernel.lanes)),
        word_bytes_(ByteSize(kernel.multiply.sum)),
        a_line_(Number(offsetof(Block, a_line), kernel.a_line)),
        a_step_(Number(offsetof(Block, a_step), kernel.a_step)),
        b_step_(Number(offsetof(Block, b_step), kernel.b_step)) {}

  void Emit() {
    Value* row = ir_.getInt64(0);
    for (int height : kernel_.heights) {
      row = Cover(row, Number(offsetof(Block, rows)), height, [&](Value* at) { Rows(at, height); });
    }
  }

 private:
  using Tile = std::vector<Value*>;  // Row-major.

  // Fields are loaded where they are used, which leaves the registers to the innermost loop.
  Value* Field(Type* type, size_t offset) {
    return ir_.CreateLoad(type, ir_.CreatePtrAdd(block_, ir_.getInt64(offset)));
  }
  Value* Number(size_t offset, std::optional<int64_t> known = std::nullopt) {
    return known ? ir_.getInt64(*known) : Field(ir_.getInt64Ty(), offset);
  }
  Value* Pointer(size_t offset) { return Field(ir_.getPtrTy(), offset); }
  Value* Move(Value* pointer, Value* count, Value* stride) {
    return ir_.CreatePtrAdd(pointer, ir_.CreateMul(count, stride));
  }
  Value* Move(Value* pointer, int64_t count, Value* stride) {
    return Move(pointer, ir_.getInt64(count), stride);
  }
  Value* VectorAt(Value* pointer, int number) {
    return ir_.CreatePtrAdd(pointer, ir_.getInt64(int64_t{number} * kernel_.lanes * word_bytes_));
  }

  // Takes as many steps of this size as fit, and gives the place where they end.
  Value* Cover(Value* begin, Value* end, int size, absl::FunctionRef<void(Value*)> body) {
    Value* stop = ir_.CreateSub(end, ir_.CreateURem(ir_.CreateSub(end, begin), ir_.getInt64(size)));
    ir_.For(begin, stop, size, body);
    return stop;
  }

  void Rows(Value* row, int height) {
    Tile bias;
    if (kernel_.multiply.biased) {
      bias = Multiply(row, height, [&](Value*) {
        return Tile{llvm::ConstantInt::get(vector_, 0x80808080)};
      }, 1);
    }
    Value* columns = Number(offsetof(Block, columns));
    // A packed panel is padded to whole vectors.
    Value* end = kernel_.masked ? columns : ir_.RoundUp(columns, kernel_.lanes);
    Value* column = ir_.getInt64(0);
    for (int width : kernel_.widths) {
      column = Cover(column, end, width * kernel_.lanes,
                     [&](Value* at) { RegisterTile(row, at, height, width, nullptr, bias); });
    }
    if (!kernel_.masked) return;
    ir_.If(ir_.CreateICmpSLT(column, columns), [&] {
      std::vector<int64_t> lanes(kernel_.lanes);
      std::iota(lanes.begin(), lanes.end(), 0);
      Value* left = ir_.CreateTrunc(ir_.CreateSub(columns, column), ir_.getInt32Ty());
      Value* mask = ir_.CreateICmpSLT(ir_.Lanewise(ir_.getInt32Ty(), lanes), ir_.Splat(left, kernel_.lanes));
      RegisterTile(row, column, height, 1, mask, bias);
    });
  }

  void RegisterTile(Value* row, Value* column, int height, int width, Value* mask, const Tile& bias) {
    Value* panel = ir_.getInt64(kernel_.columns);
    Value* word = ir_.getInt64(word_bytes_);
    Value* b = Move(Move(Pointer(offsetof(Block, b)), ir_.CreateUDiv(column, panel),
                         Number(offsetof(Block, b_panel))),
                    ir_.CreateURem(column, panel), word);
    const auto for_each_sum = [&](absl::FunctionRef<void(int, Value*)> visit) {
      Value* line = Number(offsetof(Block, sums_line));
      Value* sums = Move(Move(Pointer(offsetof(Block, sums)), row, line), column, word);
      for (int i = 0; i < height * width; ++i) visit(i, VectorAt(Move(sums, i / width, line), i % width));
    };
    for_each_sum([&](int i, Value* address) {
      if (i % width * kernel_.lanes * word_bytes_ % kCacheLineBytes == 0) ir_.Prefetch(address, 2);
    });
    Tile tile = Multiply(row, height, [&](Value* step) {
      Tile vectors;
      for (int j = 0; j < width; ++j) {
        Value* address = VectorAt(Move(b, step, b_step_), j);
        if (kernel_.b_ahead && j * kernel_.lanes * word_bytes_ % kCacheLineBytes == 0) {
          ir_.Prefetch(ir_.CreatePtrAdd(address, ir_.getInt64(kernel_.b_ahead)), 1);
        }
        vectors.push_back(mask ? static_cast<Value*>(ir_.CreateMaskedLoad(vector_, address, llvm::Align(1), mask,
                                                      llvm::Constant::getNullValue(vector_)))
                               : ir_.Read(vector_, address));
      }
      return vectors;
    }, width);
    for (int i = 0; i < height * width && !bias.empty(); ++i) tile[i] = ir_.CreateSub(tile[i], bias[i / width]);
    const auto store = [&](bool accumulate) -> Value* {
      for_each_sum([&](int i, Value* address) {
        const auto add = word_->isIntegerTy() ? llvm::Instruction::Add : llvm::Instruction::FAdd;
        ir_.Write(accumulate ? ir_.CreateBinOp(add, ir_.Read(vector_, address), tile[i]) : tile[i], address);
      });
      return nullptr;
    };
    ir_.IfElse(ir_.CreateIsNotNull(Number(offsetof(Block, accumulate))), [&] { return store(true); },
               [&] { return store(false); });
  }

  // The sums over the block of these rows of a, times the vectors of each step.
  Tile Multiply(Value* row, int height, absl::FunctionRef<Tile(Value* step)> vectors_at, int width) {
    std::vector<llvm::AllocaInst*> sums(size_t{1} * height * width);
    for (llvm::AllocaInst*& sum : sums) sum = ir_.Variable(llvm::Constant::getNullValue(vector_));
    Value* a = Move(Pointer(offsetof(Block, a)), row, a_line_);
    const auto step = [&](Value* k) {
      const Tile vectors = vectors_at(k);
      for (int i = 0; i < height; ++i) {
        Value* x = ir_.Splat(ir_.Read(word_, Move(Move(a, i, a_line_), k, a_step_)), kernel_.lanes);
        for (int j = 0; j < width; ++j) {
          llvm::AllocaInst* sum = sums[i * width + j];
          ir_.CreateStore(EmitMultiply(ir_, kernel_.multiply, ir_.Get(sum), x, vectors[j]), sum);
        }
      }
    };
    Value* steps = Number(offsetof(Block, steps));
    if (kernel_.ahead_bytes == 0) {
      ir_.For(ir_.getInt64(0), steps, 1, step);
    } else {
      // While these rows are multiplied, the next ones are on their way from memory.
      Value* line = Number(offsetof(Block, ahead_line));
      Value* ahead = Move(Pointer(offsetof(Block, ahead)), row, line);
      const int run = std::max(kCacheLineBytes / kernel_.ahead_bytes, 1);
      ir_.For(ir_.getInt64(0), steps, run, [&](Value* first) {
        Value* address = Move(ahead, first, ir_.getInt64(kernel_.ahead_bytes));
        for (int i = 0; i < height; ++i, address = ir_.CreatePtrAdd(address, line)) ir_.Prefetch(address, 2);
        Value* end = ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, steps,
                                               ir_.CreateAdd(first, ir_.getInt64(run)));
        ir_.For(first, end, 1, step);
      });
    }
    Tile tile;
    for (llvm::AllocaInst* sum : sums) tile.push_back(ir_.Get(sum));
    return tile;
  }

  Ir& ir_;
  const Microkernel& kernel_;
  Value* block_;
  Type *word_, *vector_;
  const int word_bytes_;
  Value *a_line_, *a_step_, *b_step_;
};

}  // namespace

void EmitMicrokernel(Ir& ir, const Microkernel& microkernel, const std::string& name) {
  llvm::Function* function =
      llvm::Function::Create(llvm::FunctionType::get(ir.getVoidTy(), {ir.getPtrTy()}, false),
                             llvm::Function::ExternalLinkage, name, ir.module());
  ir.SetInsertPoint(llvm::BasicBlock::Create(ir.getContext(), "", function));
  MicrokernelEmitter(ir, microkernel, function->getArg(0)).Emit();
  ir.CreateRetVoid();
}

}  // namespace crossfuse::cpu
