#include "emit/microkernel.h"

#include <numeric>

#include "emit/multiply.h"
#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/InlineAsm.h"
#include "runtime/task.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

// For each step, so that a round of the unrolled loop asks for one cache line of a panel.
constexpr int kPanelShareBytes = kCacheLineBytes / kUnrolledSteps;

class MicrokernelEmitter {
 public:
  MicrokernelEmitter(Ir& ir, const Microkernel& kernel, Value* block)
      : ir_(ir),
        kernel_(kernel),
        block_(block),
        word_(ir.MemoryType(kernel.multiply.sum)),
        fold_(kernel.multiply.fold),
        vector_(Ir::Vector(word_, kernel.lanes * fold_)),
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
      bias = Multiply(row, nullptr, height, 1,
                      [&](Value*) { return Tile{llvm::ConstantInt::get(vector_, 0x80808080)}; });
    }
    Value* end = ir_.RoundUp(Number(offsetof(Block, columns)), kernel_.lanes);
    Value* column = ir_.getInt64(0);
    for (int width : kernel_.widths) {
      column = Cover(column, end, width * kernel_.lanes,
                     [&](Value* at) { RegisterTile(row, at, height, width, bias); });
    }
  }

  // The lanes of the vector at this column that lie within the block.
  Value* Mask(Value* column) {
    std::vector<int64_t> lanes(kernel_.lanes);
    std::iota(lanes.begin(), lanes.end(), 0);
    Value* left =
        ir_.CreateTrunc(ir_.CreateSub(Number(offsetof(Block, columns)), column), ir_.getInt32Ty());
    return ir_.CreateICmpSLT(ir_.Lanewise(ir_.getInt32Ty(), lanes), ir_.Splat(left, kernel_.lanes));
  }

  Value* Read(Type* type, Value* address, Value* mask) {
    if (!mask) return ir_.Read(type, address);
    return ir_.CreateMaskedLoad(type, address, llvm::Align(1), mask,
                                llvm::Constant::getNullValue(type));
  }

  // A masked load that the processor lacks would branch for each lane, in every step. So lanes
  // beyond the block repeat its last column, from these offsets. Nothing reads their sums.
  Tile ClampedOffsets(Value* column) {
    Value* last =
        ir_.CreateSub(Number(offsetof(Block, columns)), ir_.CreateAdd(column, ir_.getInt64(1)));
    Tile offsets = {ir_.getInt64(0)};
    for (int lane = 1; lane < kernel_.lanes; ++lane) {
      offsets.push_back(
          ir_.CreateMul(ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, last, ir_.getInt64(lane)),
                        ir_.getInt64(word_bytes_)));
    }
    return offsets;
  }

  Value* Gather(Value* address, const Tile& offsets) {
    Value* vector = llvm::PoisonValue::get(vector_);
    for (int lane = 0; Value * offset : offsets) {
      vector = ir_.CreateInsertElement(vector, ir_.Read(word_, ir_.CreatePtrAdd(address, offset)),
                                       lane++);
    }
    return vector;
  }

  Value* Add(Value* x, Value* y) {
    return word_->isIntegerTy() ? ir_.CreateAdd(x, y) : ir_.CreateFAdd(x, y);
  }

  // One group of a, for each column.
  Value* Broadcast(Value* address) {
    Value* group = ir_.Read(Ir::Vector(word_, fold_), address);
    if (fold_ == 1 && ir_.target().isa == Target::Isa::kNeon && kernel_.multiply.a != DType::kF32 &&
        kernel_.multiply.a != DType::kF64) {
      // NEON multiplies by a lane of a register. Except for an FMA, LLVM would rather load with a
      // broadcast, which also occupies a vector unit. So the load is hidden from it.
      auto* type = llvm::FunctionType::get(vector_, {vector_}, false);
      Value* first = ir_.CreateCall(llvm::InlineAsm::get(type, "", "=w,0", false),
                                    ir_.CreateInsertElement(vector_, group, uint64_t{0}));
      return ir_.CreateShuffleVector(first, std::vector(kernel_.lanes, 0));
    }
    if (fold_ == 1) return ir_.Splat(group, kernel_.lanes);
    std::vector<int> picks(size_t{1} * kernel_.lanes * fold_);
    for (int i = 0; i < std::ssize(picks); ++i) picks[i] = i % fold_;
    return ir_.CreateShuffleVector(group, picks);
  }

  // Adds up the lanes of each column, two vectors at a time.
  Tile Fold(Tile tile) {
    Tile sums = tile;
    const int lanes = kernel_.lanes * fold_;
    for (int left = fold_; left > 1; left /= 2) {
      if (sums.size() % 2 != 0) sums.push_back(sums.back());
      for (size_t i = 0; i < sums.size(); i += 2) {
        sums[i / 2] =
            Add(ir_.CreateShuffleVector(sums[i], sums[i + 1], llvm::createStrideMask(0, 2, lanes)),
                ir_.CreateShuffleVector(sums[i], sums[i + 1], llvm::createStrideMask(1, 2, lanes)));
      }
      sums.resize(sums.size() / 2);
    }
    for (int i = 0; i < std::ssize(tile); ++i) {
      tile[i] = ir_.Extract(sums[i / fold_], i % fold_ * kernel_.lanes, kernel_.lanes);
    }
    return tile;
  }

  bool StartsLine(int vector) const {
    return vector * kernel_.lanes * word_bytes_ % kCacheLineBytes == 0;
  }

  // Of a tile's vector, within one step.
  int64_t OffsetInB(int vector) const {
    const int64_t column = int64_t{vector} * kernel_.lanes;
    if (kernel_.panel_bytes == 0) return column * fold_ * word_bytes_;
    return column / kPanelColumns * kernel_.panel_bytes + column % kPanelColumns * word_bytes_;
  }

  void RegisterTile(Value* row, Value* column, int height, int width, const Tile& bias) {
    Value* panel = ir_.getInt64(kernel_.columns);
    Value* word = ir_.getInt64(word_bytes_);
    Value* b = Move(Move(Pointer(offsetof(Block, b)), ir_.CreateUDiv(column, panel),
                         Number(offsetof(Block, b_panel))),
                    ir_.CreateURem(column, panel), ir_.getInt64(int64_t{word_bytes_} * fold_));
    Value* last = ir_.CreateAdd(column, ir_.getInt64(int64_t{width - 1} * kernel_.lanes));
    const auto mask_if = [&](bool ragged) { return ragged ? Mask(last) : nullptr; };
    const auto for_each_sum = [&](absl::FunctionRef<void(int, Value*)> visit) {
      Value* line = Number(offsetof(Block, sums_line));
      Value* sums = Move(Move(Pointer(offsetof(Block, sums)), row, line), column, word);
      for (int i = 0; i < height * width; ++i) {
        visit(i, VectorAt(sums, i % width));
        if (i % width == width - 1) sums = ir_.CreatePtrAdd(sums, line);
      }
    };
    for_each_sum([&](int i, Value* address) {
      if (StartsLine(i % width)) ir_.Prefetch(address, 1);
    });
    Value* ahead =
        kernel_.b_ahead ? ir_.CreateMul(Number(offsetof(Block, steps)), b_step_) : nullptr;
    const bool gathers = kernel_.ragged_b && !ir_.target().has_masked_access(word_bytes_);
    const Tile offsets = gathers ? ClampedOffsets(last) : Tile();
    Value* b_mask = mask_if(kernel_.ragged_b && !gathers);
    Tile tile = Multiply(row, column, height, width, [&](Value* step) {
      Tile vectors;
      for (int j = 0; j < width; ++j) {
        Value* address = ir_.CreatePtrAdd(Move(b, step, b_step_), ir_.getInt64(OffsetInB(j)));
        if (ahead && StartsLine(j)) ir_.Prefetch(ir_.CreatePtrAdd(address, ahead), 2);
        vectors.push_back(j < width - 1 ? ir_.Read(vector_, address)
                          : gathers     ? Gather(address, offsets)
                                        : Read(vector_, address, b_mask));
      }
      return vectors;
    });
    for (int i = 0; i < height * width && !bias.empty(); ++i)
      tile[i] = ir_.CreateSub(tile[i], bias[i / width]);

    const auto store = [&](bool accumulate, Value* mask) -> Value* {
      for_each_sum([&](int i, Value* address) {
        Value* own = i % width == width - 1 ? mask : nullptr;
        Value* sum = accumulate ? Add(Read(tile[i]->getType(), address, own), tile[i]) : tile[i];
        if (own && kernel_.last_lanes > 0) {
          ir_.Write(ir_.Extract(sum, 0, kernel_.last_lanes), address);
        } else if (own) {
          ir_.CreateMaskedStore(sum, address, llvm::Align(1), own);
        } else {
          ir_.Write(sum, address);
        }
      });
      return nullptr;
    };
    const auto finish = [&](bool masked) {
      Value* mask = mask_if(masked);
      return ir_.IfElse(
          ir_.CreateIsNotNull(Number(offsetof(Block, accumulate))),
          [&] { return store(true, mask); }, [&] { return store(false, mask); });
    };
    if (!kernel_.ragged_sums) return static_cast<void>(finish(false));
    // On some processors a masked store is far slower, even with all its lanes set.
    Value* end = ir_.CreateAdd(column, ir_.getInt64(int64_t{width} * kernel_.lanes));
    ir_.IfElse(
        ir_.CreateICmpSGT(end, Number(offsetof(Block, columns))), [&] { return finish(true); },
        [&] { return finish(false); });
  }

  // While these rows are multiplied, later ones are on their way from memory. Along k, a few steps
  // take only part of a cache line, so the rows take turns.
  void PrefetchSource(Value* ahead, Value* line, Value* k, int height) {
    const int turns = std::clamp(kCacheLineBytes / kUnrolledSteps / kernel_.ahead_bytes, 1, 4);
    Value* turn =
        ir_.CreateURem(ir_.CreateUDiv(k, ir_.getInt64(kUnrolledSteps)), ir_.getInt64(turns));
    Value* address = Move(Move(ahead, k, ir_.getInt64(kernel_.ahead_bytes)), turn, line);
    const auto prefetch = [&](int level) {
      for (int i = 0; i < height; i += turns) ir_.Prefetch(Move(address, i, line), level);
    };
    if (!kernel_.streams) return prefetch(2);
    address = ir_.CreatePtrAdd(address, ir_.getInt64(StreamLeadBytes(ir_.target(), height)));
    if (ir_.target().needs_deep_prefetch()) return prefetch(1);
    ir_.IfStreaming(
        Number(offsetof(Block, run_input_bytes)), [&] { prefetch(Ir::kNonTemporal); },
        [&] { prefetch(1); });
  }

  // The first tiles of rows each prefetch a share of b's next block, and the others the last again.
  Value* Share(Value* row, int height, int shares) {
    Value* tile = ir_.CreateAdd(ir_.CreateUDiv(row, ir_.getInt64(height)),
                                Number(offsetof(Block, first_tile)));
    return ir_.CreateBinaryIntrinsic(llvm::Intrinsic::umin, tile, ir_.getInt64(shares - 1));
  }

  Value* NextColumn(Value* column) {
    return Move(Pointer(offsetof(Block, next_b)), column, Number(offsetof(Block, next_b_line)));
  }

  // Where this tile begins to prefetch, or null. A share is a column, or else part of a panel.
  Value* NextB(Value* row, Value* column, int height) {
    if (kernel_.panel_bytes > 0) {
      Value* share = ir_.CreateMul(Number(offsetof(Block, steps)), ir_.getInt64(kPanelShareBytes));
      return Move(NextColumn(column), Share(row, height, kUnrolledSteps), share);
    }
    if (kernel_.next_b_bytes == 0) return nullptr;
    return NextColumn(ir_.CreateAdd(column, Share(row, height, kernel_.columns)));
  }

  void PrefetchB(Value* next, Value* k, int width) {
    if (kernel_.panel_bytes == 0) {
      return ir_.Prefetch(Move(next, k, ir_.getInt64(kernel_.next_b_bytes)), 2);
    }
    next = Move(next, k, ir_.getInt64(kPanelShareBytes));
    for (int j = 0; j < width; ++j) {
      if (StartsLine(j)) ir_.Prefetch(ir_.CreatePtrAdd(next, ir_.getInt64(OffsetInB(j))), 2);
    }
  }

  // The sums over the block of these rows of a, times the vectors of each step.
  Tile Multiply(Value* row, Value* column, int height, int width,
                absl::FunctionRef<Tile(Value* step)> vectors_at) {
    std::vector<llvm::AllocaInst*> sums(size_t{1} * height * width);
    for (llvm::AllocaInst*& sum : sums) sum = ir_.Variable(llvm::Constant::getNullValue(vector_));
    const auto listed = [&](Value* list, Value* number) {
      return ir_.CreateLoad(ir_.getInt64Ty(), ir_.CreateGEP(ir_.getInt64Ty(), list, number));
    };
    Value* a = Move(Pointer(offsetof(Block, a)), row, a_line_);
    Value* offsets = kernel_.listed_a ? Pointer(offsetof(Block, a_steps)) : nullptr;
    Tile lines;
    for (int i = 0; i < height && offsets; ++i) {
      Value* number = ir_.CreateAdd(row, ir_.getInt64(i));
      lines.push_back(ir_.CreatePtrAdd(a, listed(Pointer(offsetof(Block, a_lines)), number)));
    }
    const auto step = [&](Value* k) {
      ir_.KeepLoadsBelow();
      const Tile vectors = vectors_at(k);
      Value* offset = offsets ? listed(offsets, k) : nullptr;
      for (int i = 0; i < height; ++i) {
        Value* x = Broadcast(offset ? ir_.CreatePtrAdd(lines[i], offset)
                                    : Move(Move(a, i, a_line_), k, a_step_));
        for (int j = 0; j < width; ++j) {
          llvm::AllocaInst* sum = sums[i * width + j];
          ir_.CreateStore(EmitMultiply(ir_, kernel_.multiply, ir_.Get(sum), x, vectors[j]), sum);
        }
      }
    };
    Value* steps = Number(offsetof(Block, steps));
    Value* rest = ir_.getInt64(0);
    if (height == kernel_.heights[0]) {
      Value* line = Number(offsetof(Block, ahead_line));
      Value* ahead = Move(Pointer(offsetof(Block, ahead)), row, line);
      if (column && kernel_.ahead_bytes > 0) {
        // Later rows could push these out of the cache, so only a row's last tiles ask for them.
        Value* left = ir_.CreateSub(Number(offsetof(Block, columns)), column);
        Value* due = ir_.CreateICmpSLE(left, ir_.getInt64(kPrefetchingPanels * kernel_.columns));
        ahead = ir_.CreateSelect(due, ahead, a);
        line = ir_.CreateSelect(due, line, ir_.getInt64(0));
      }
      Value* next = column ? NextB(row, column, height) : nullptr;
      rest = Cover(rest, steps, kUnrolledSteps, [&](Value* k) {
        if (next) PrefetchB(next, k, width);
        if (kernel_.ahead_bytes > 0) PrefetchSource(ahead, line, k, height);
        for (int i = 0; i < kUnrolledSteps; ++i) step(ir_.CreateAdd(k, ir_.getInt64(i)));
      });
    }
    ir_.For(rest, steps, 1, step);
    Tile tile;
    for (llvm::AllocaInst* sum : sums) tile.push_back(ir_.Get(sum));
    return Fold(std::move(tile));
  }

  Ir& ir_;
  const Microkernel& kernel_;
  Value* block_;
  Type* word_;
  const int fold_;
  Type* vector_;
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
