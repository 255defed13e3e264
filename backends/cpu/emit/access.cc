#include "emit/access.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "emit/ops.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

std::vector<int> Narrow(const std::vector<int64_t>& offsets) {
  return {offsets.begin(), offsets.end()};
}

std::vector<int> Inverse(const std::vector<int64_t>& permutation) {
  std::vector<int> inverse(permutation.size());
  for (int i = 0; i < permutation.size(); ++i) inverse[permutation[i]] = i;
  return inverse;
}

// One load or store at one point.
class AccessEmitter {
 public:
  AccessEmitter(const Point& point, int buffer, const Expr& index, const Guard& guard)
      : point_(point),
        ir_(point.ir()),
        lanes_(point.lanes()),
        index_(index),
        dtype_(point.frame().nest().kernel->buffers[buffer].dtype),
        element_(ir_.MemoryType(dtype_)),
        buffer_(point.frame().Buffer(buffer)),
        guard_(point.Test(WithRanges(guard))) {}

  Value* Load() {
    if (!point_.Varies(index_) && (!guard_ || LaneCount(guard_) == 1)) {
      Value* address = guard_ ? ir_.CreateSelect(guard_, First(), point_.frame().Zeros()) : First();
      return ir_.FromMemory(ir_.Read(element_, address), dtype_);
    }
    pattern_ = point_.Pattern(index_);
    // A window has many such loads. With a branch for each, LLVM would do them all first.
    if (guard_ && LaneCount(guard_) == 1 && !lanes_.mask && IsDense() && Lowest() == 0) {
      first_ = ir_.CreateSelect(guard_, First(), point_.frame().Zeros());
      return LoadAll();
    }
    Value* zero = llvm::Constant::getNullValue(Ir::Vector(ir_.RegisterType(dtype_), lanes_.count));
    return Dispatch([&] { return LoadAll(); }, [&](Value* mask) { return LoadSome(mask); }, zero);
  }

  // `streams` is null, or says whether to store around the cache.
  void Write(const Store& store, Value* streams) {
    Value* value = ir_.Splat(point_.Get(store.value), lanes_.count);
    const auto combined = [&](Value* old, Value* x) {
      return EmitCombine(ir_, store.combiner, dtype_, old, x);
    };
    const bool combines = store.mode == Store::Mode::kCombine;
    if (lanes_.count > 1) pattern_ = point_.Pattern(index_);
    if (!IsDense()) {
      const std::vector<Value*> addresses =
          LaneAddresses(ir_.Both(guard_, lanes_.mask), point_.frame().Sink());
      if (!combines) value = ir_.ToMemory(value, dtype_);
      for (int lane = 0; lane < lanes_.count; ++lane) {
        Value* x = ir_.Extract(value, lane, 1);
        if (combines) {
          Value* old = ir_.FromMemory(ir_.Read(element_, addresses[lane]), dtype_);
          x = ir_.ToMemory(combined(old, x), dtype_);
        }
        ir_.Write(x, addresses[lane]);
      }
      return;
    }
    Dispatch(
        [&]() -> Value* {
          StoreAll(combines ? combined(LoadAll(), value) : value, streams);
          return nullptr;
        },
        [&](Value* mask) -> Value* {
          StoreSome(combines ? combined(LoadSome(mask), value) : value, mask);
          return nullptr;
        },
        nullptr);
  }

 private:
  // A checked index is 0 when it is out of range, which is itself out of an empty range.
  Guard WithRanges(Guard guard) const {
    if (!index_.Contains(VarKind::kValue)) return guard;
    Walk(index_, [&](const Expr& e) {
      if (e.kind() == Expr::Kind::kVar && e.var().kind == VarKind::kValue) {
        guard.push_back(e.limit() - 1);
      }
    });
    return guard;
  }

  // Most steps lie wholly inside or wholly outside a guard, and a branch makes those cheap.
  Value* Dispatch(absl::FunctionRef<Value*()> all, absl::FunctionRef<Value*(Value*)> some,
                  Value* none) {
    const auto masked = [&](Value* mask) {
      if (!mask) return all();
      if (!pattern_ || (mask == lanes_.mask && HasMaskedAccess() && !IsKnownTail(mask)))
        return some(mask);
      return ir_.IfElse(ir_.All(mask), all, [&] {
        if (mask == lanes_.mask) return some(mask);
        return ir_.IfElse(ir_.Any(mask), [&] { return some(mask); }, [&] { return none; });
      });
    };
    if (!guard_ || LaneCount(guard_) > 1) return masked(ir_.Both(guard_, lanes_.mask));
    return ir_.IfElse(guard_, [&] { return masked(lanes_.mask); }, [&] { return none; });
  }

  Value* Offset(Value* address, int64_t elements) {
    return ir_.CreateGEP(element_, address, ir_.getInt64(elements));
  }
  Value* First() {
    return first_ ? first_ : ir_.CreateGEP(element_, buffer_, point_.EvaluateFirst(index_));
  }
  int64_t Lowest() const { return *std::min_element(pattern_->begin(), pattern_->end()); }

  // Whether the lanes are consecutive elements, in any order.
  bool IsDense() const {
    if (!pattern_) return false;
    std::vector<int64_t> sorted = *pattern_;
    std::sort(sorted.begin(), sorted.end());
    return std::adjacent_find(sorted.begin(), sorted.end(),
                              [](int64_t a, int64_t b) { return b != a + 1; }) == sorted.end();
  }
  std::vector<int64_t> Permutation() const {
    std::vector<int64_t> permutation = *pattern_;
    for (int64_t& offset : permutation) offset -= Lowest();
    return permutation;
  }
  bool IsPaired() const { return lanes_.pair_width > 0 && pattern_ == lanes_.Offsets(); }
  // Whether the mask leaves a fixed number of leading elements, which a shorter vector can move.
  bool IsKnownTail(const Value* mask) const {
    return mask == lanes_.mask && lanes_.active > 0 && pattern_ == lanes_.Offsets() &&
           ir_.target().isa != Target::Isa::kAvx512;
  }
  bool HasMaskedAccess() const {
    return IsDense() && ir_.target().has_masked_access(ByteSize(dtype_));
  }

  // Inactive lanes get `elsewhere`, so that they need no branch.
  std::vector<Value*> LaneAddresses(Value* mask, Value* elsewhere) {
    std::vector<Value*> addresses;
    const bool vector_mask = mask && LaneCount(mask) > 1;
    const std::optional<Expr> stride = lanes_.count > 1 ? point_.Stride(index_) : Expr(0);
    if (!vector_mask && (pattern_ || stride)) {
      Value* first = First();
      const std::vector<int64_t> offsets = pattern_ ? *pattern_ : lanes_.Offsets();
      Value* scale = pattern_ ? ir_.getInt64(1) : point_.EvaluateFirst(*stride);
      for (int64_t offset : offsets) {
        Value* address = ir_.CreateGEP(element_, first, ir_.CreateMul(scale, ir_.getInt64(offset)));
        addresses.push_back(mask ? ir_.CreateSelect(mask, address, elsewhere) : address);
      }
      return addresses;
    }
    Value* all = ir_.CreateGEP(element_, buffer_, ir_.Splat(point_.Evaluate(index_), lanes_.count));
    if (mask) all = ir_.CreateSelect(mask, all, ir_.Splat(elsewhere, lanes_.count));
    for (int lane = 0; lane < lanes_.count; ++lane) addresses.push_back(ir_.Extract(all, lane, 1));
    return addresses;
  }

  Value* Gather(Value* mask) {
    Value* result = llvm::PoisonValue::get(Ir::Vector(element_, lanes_.count));
    int lane = 0;
    for (Value* address : LaneAddresses(mask, mask ? point_.frame().Zeros() : nullptr)) {
      result = ir_.CreateInsertElement(result, ir_.Read(element_, address), lane++);
    }
    return ir_.FromMemory(result, dtype_);
  }

  // Computed indices, such as a reflected pad's, are often consecutive for most steps.
  Value* LoadRunOrGather() {
    const std::vector<int64_t> offsets = lanes_.Offsets();
    Value* indices = ir_.Splat(point_.Evaluate(index_), lanes_.count);
    Value* first = ir_.Extract(indices, 0, 1);
    Value* run =
        ir_.CreateAdd(ir_.Splat(first, lanes_.count), ir_.Lanewise(ir_.getInt64Ty(), offsets));
    const auto load_run = [&] {
      Value* bits =
          ir_.Read(Ir::Vector(element_, lanes_.count), ir_.CreateGEP(element_, buffer_, first));
      return ir_.FromMemory(ir_.CreateShuffleVector(bits, Narrow(offsets)), dtype_);
    };
    return ir_.IfElse(ir_.All(ir_.CreateICmpEQ(indices, run)), load_run,
                      [&] { return Gather(nullptr); });
  }

  // Two neighbours share a word, from which a shift and a mask take them.
  Value* LoadPairs() {
    const int bits = BitWidth(dtype_), width = lanes_.pair_width;
    std::vector<Value*> parts;
    for (int first = 0; first < lanes_.count; first += 2 * width) {
      Value* words = ir_.Read(Ir::Vector(ir_.getIntNTy(2 * bits), width), Offset(First(), first));
      words = ir_.CreateZExt(words, Ir::Like(ir_.getInt32Ty(), words));
      parts.push_back(bits == 16 ? ir_.CreateShl(words, 16) : ir_.CreateAnd(words, 0xff));
      parts.push_back(ir_.CreateAnd(words, bits == 16 ? 0xffff0000 : 0xff00));
    }
    Value* all = ir_.Concat(parts);
    return bits == 16 ? ir_.AsFloat(all) : ir_.CreateIsNotNull(all);
  }

  // Covers the lanes with a few vectors and shuffles those, unless the lanes are far apart.
  Value* LoadAll() {
    if (!pattern_) return point_.Stride(index_) ? Gather(nullptr) : LoadRunOrGather();
    if (IsPaired() && (dtype_ == DType::kBF16 || dtype_ == DType::kBool)) return LoadPairs();
    std::vector<int64_t> sorted = *pattern_;
    std::sort(sorted.begin(), sorted.end());
    const int64_t span = sorted.back() - sorted.front() + 1;
    if (span == 1) {
      return ir_.Splat(ir_.FromMemory(ir_.Read(element_, First()), dtype_), lanes_.count);
    }
    const int64_t width = IsDense()
                              ? span
                              : std::min<int64_t>(std::bit_floor<uint64_t>(span),
                                                  4 * ir_.target().width() / ByteSize(dtype_));
    std::vector<int64_t> starts;
    for (int64_t offset : sorted) {
      if (!starts.empty() && offset < starts.back() + width) continue;
      starts.push_back(std::min(offset, sorted.back() - width + 1));
    }
    if (2 * starts.size() > lanes_.count + 2 ||
        starts.size() * width > 8 * size_t{1} * lanes_.count) {
      return Gather(nullptr);
    }
    std::vector<Value*> pieces;
    for (int64_t start : starts) {
      pieces.push_back(ir_.Read(Ir::Vector(element_, width), Offset(First(), start)));
    }
    std::vector<int> picks;
    for (int64_t offset : *pattern_) {
      const int64_t piece =
          std::upper_bound(starts.begin(), starts.end(), offset - width) - starts.begin();
      picks.push_back(static_cast<int>(piece * width + offset - starts[piece]));
    }
    return ir_.FromMemory(ir_.CreateShuffleVector(ir_.Concat(pieces), picks), dtype_);
  }

  // Copies the longest piece of up to `count` elements, from `lane` on, whose bits are all set in
  // `active`. Returns those bits.
  Value* CopyRun(Value* to, Value* from, Value* lane, Value* active, int count) {
    Value* piece = ir_.getInt64((1 << count) - 1);
    const auto copy = [&] {
      ir_.Write(ir_.Read(Ir::Vector(element_, count), ir_.CreateGEP(element_, from, lane)),
                ir_.CreateGEP(element_, to, lane));
      return piece;
    };
    if (count == 1) return copy();
    const auto shorter = [&] { return CopyRun(to, from, lane, active, count == 8 ? 2 : 1); };
    if (count >= lanes_.count) return shorter();
    return ir_.IfElse(ir_.CreateICmpEQ(ir_.CreateAnd(active, piece), piece), copy, shorter);
  }

  // Copies the elements whose lanes are active. The mask is in the order of memory.
  void CopySome(Value* to, Value* from, Value* mask) {
    llvm::AllocaInst* left = ir_.Variable(
        ir_.CreateZExt(ir_.CreateBitCast(mask, ir_.getIntNTy(lanes_.count)), ir_.getInt64Ty()));
    ir_.DoWhile([&] {
      Value* bits = ir_.Get(left);
      Value* lane = ir_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, bits, ir_.getTrue());
      bits = ir_.CreateXor(
          bits, ir_.CreateShl(CopyRun(to, from, lane, ir_.CreateLShr(bits, lane), 8), lane));
      ir_.CreateStore(bits, left);
      return ir_.CreateIsNotNull(bits);
    });
  }

  // For a dense pattern, some lane is active.
  Value* LoadSome(Value* mask) {
    if (!IsDense()) return Gather(mask);
    if (IsKnownTail(mask)) {
      Value* head = ir_.Read(llvm::FixedVectorType::get(element_, lanes_.active), First());
      std::vector<int> picks(lanes_.count);
      for (int i = 0; i < lanes_.count; ++i) picks[i] = std::min(i, lanes_.active);
      Value* zero = llvm::Constant::getNullValue(head->getType());
      return ir_.FromMemory(ir_.CreateShuffleVector(head, zero, picks), dtype_);
    }
    mask = ir_.CreateShuffleVector(mask, Inverse(Permutation()));
    Value* address = Offset(First(), Lowest());
    Value* bits = llvm::Constant::getNullValue(Ir::Vector(element_, lanes_.count));
    if (HasMaskedAccess()) {
      bits = ir_.CreateMaskedLoad(bits->getType(), address, llvm::Align(1), mask, bits);
    } else {
      llvm::AllocaInst* copy = ir_.Variable(bits);
      CopySome(copy, address, mask);
      bits = ir_.Get(copy);
    }
    return ir_.FromMemory(ir_.CreateShuffleVector(bits, Narrow(Permutation())), dtype_);
  }

  void StoreSome(Value* value, Value* mask) {
    if (IsKnownTail(mask)) {
      ir_.Write(ir_.Extract(ir_.ToMemory(value, dtype_), 0, lanes_.active), First());
      return;
    }
    const std::vector<int> order = Inverse(Permutation());
    mask = ir_.CreateShuffleVector(mask, order);
    Value* bits = ir_.CreateShuffleVector(ir_.ToMemory(value, dtype_), order);
    Value* address = Offset(First(), Lowest());
    if (HasMaskedAccess()) {
      ir_.CreateMaskedStore(bits, address, llvm::Align(1), mask);
    } else {
      CopySome(address, ir_.Variable(bits), mask);
    }
  }

  Value* PackPairs(Value* value) {
    const int width = lanes_.pair_width;
    std::vector<Value*> parts;
    for (int first = 0; first < lanes_.count; first += 2 * width) {
      Type* halves = Ir::Vector(ir_.getInt16Ty(), 2 * width);
      Value* even = ir_.CreateLShr(ir_.AsInt(ir_.Extract(value, first, width)), 16);
      Value* odd = ir_.Extract(value, first + width, width);
      std::vector<int> picks(2 * size_t{1} * width);
      for (int i = 0; i < 2 * width; ++i) picks[i] = i + i % 2 * 2 * width;
      parts.push_back(ir_.CreateShuffleVector(ir_.CreateBitCast(even, halves),
                                              ir_.CreateBitCast(odd, halves), picks));
    }
    return ir_.Concat(parts);
  }

  void StoreAll(Value* value, Value* streams) {
    Value* bits =
        IsPaired() && dtype_ == DType::kBF16
            ? PackPairs(value)
            : ir_.CreateShuffleVector(ir_.ToMemory(value, dtype_), Inverse(Permutation()));
    Value* address = Offset(First(), Lowest());
    const int bytes = lanes_.count * ByteSize(dtype_);

    const int alignment = std::min(bytes, 4 * ir_.target().width());
    const auto plain = [&]() -> Value* {
      ir_.Write(bits, address);
      return nullptr;
    };
    const auto streaming = [&]() -> Value* {
      llvm::Metadata* one = llvm::ConstantAsMetadata::get(ir_.getInt32(1));
      ir_.CreateAlignedStore(bits, address, llvm::Align(alignment))
          ->setMetadata(llvm::LLVMContext::MD_nontemporal,
                        llvm::MDNode::get(ir_.getContext(), one));
      return nullptr;
    };
    Value* aligned = ir_.getFalse();
    if (streams && alignment >= 16 && std::has_single_bit<unsigned>(alignment) &&
        bytes % alignment == 0) {
      Value* excess = ir_.CreateAnd(ir_.CreatePtrToInt(address, ir_.getInt64Ty()), alignment - 1);
      aligned = ir_.CreateAnd(ir_.CreateIsNull(excess), streams);
    }
    ir_.IfElse(aligned, streaming, plain);
  }

  const Point& point_;
  Ir& ir_;
  const Lanes& lanes_;
  const Expr& index_;
  DType dtype_;
  Type* element_;
  Value* buffer_;
  Value* guard_;
  Value* first_ = nullptr;  // If set, it stands for the first lane's address.
  std::optional<std::vector<int64_t>> pattern_;
};

// Whether a store writes long runs of a large buffer that is not otherwise in the cache.
Value* Streams(const Point& point, const Store& store) {
  const LoopNest& nest = point.frame().nest();
  const Schedule& schedule = nest.schedule;
  if (!schedule.stream || !point.ir().target().has_streaming_stores() ||
      point.lanes().count != schedule.lanes || point.lanes().mask ||
      !CanStream(*nest.kernel, store, schedule.axis())) {
    return nullptr;
  }
  Expr run = 1;
  for (int axis : llvm::reverse(nest.schedule.order)) {
    if (StrideOf(store.index, axis) != run) break;
    run = run * nest.section->extents[axis];
  }
  const Expr& extent = nest.section->extents[schedule.axis()];
  const Expr ragged = schedule.peel ? 1 : Min(Mod(extent, schedule.lanes), 1);
  const int bytes = ByteSize(nest.kernel->buffers[store.buffer].dtype);
  const Expr spare = (run * bytes - kShortestStream) * (1 - ragged) +
                     (extent * bytes - kShortestRaggedStream) * ragged;
  return spare.max() < 0 ? nullptr : point.ir().CreateIsNotNeg(point.EvaluateFirst(spare));
}

// The stores that take turns with this one to fill a run of memory, as the parts of a stack along
// the last dim do, in the order of their addresses. Empty unless this is the first of such a set.
std::vector<int> Interleaved(const Point& point, int first, absl::Span<const int> stores) {
  constexpr int kMostParts = 8;
  const std::vector<Store>& all = point.frame().section().stores;
  const auto is_plain = [&](int i) {
    return all[i].buffer == all[first].buffer && all[i].mode == Store::Mode::kAssign &&
           all[i].guard.empty() && !all[i].index.Contains(VarKind::kValue);
  };
  if (point.lanes().count == 1 || point.lanes().mask || !is_plain(first)) return {};
  const std::optional<Expr> stride = point.Stride(all[first].index);
  if (!stride || !stride->is_constant() || stride->min() < 2 || stride->min() > kMostParts) {
    return {};
  }
  std::vector<int> parts;
  for (int64_t offset = 0; offset < stride->constant(); ++offset) {
    const auto* part = llvm::find_if(
        stores, [&](int i) { return is_plain(i) && all[i].index == all[first].index + offset; });
    if (part == stores.end()) return {};
    parts.push_back(*part);
  }
  // Any other store to the buffer would have to keep its place among them.
  const auto shares = [&](int i) { return all[i].buffer == all[first].buffer; };
  return llvm::count_if(stores, shares) == parts.size() ? parts : std::vector<int>();
}

void StoreInterleaved(const Point& point, const std::vector<int>& parts) {
  Ir& ir = point.ir();
  const std::vector<Store>& all = point.frame().section().stores;
  const Store& first = all[parts[0]];
  const DType dtype = point.frame().nest().kernel->buffers[first.buffer].dtype;
  const std::vector<int64_t> offsets = point.lanes().Offsets();
  std::vector<Value*> values;
  std::vector<int64_t> places;
  for (int part : parts) {
    for (int64_t offset : offsets)
      places.push_back(offset * std::ssize(parts) + std::ssize(values));
    values.push_back(ir.ToMemory(ir.Splat(point.Get(all[part].value), point.lanes().count), dtype));
  }
  ir.Write(ir.CreateShuffleVector(ir.Concat(values), Inverse(places)),
           ir.CreateGEP(ir.MemoryType(dtype), point.frame().Buffer(first.buffer),
                        point.EvaluateFirst(first.index)));
}

}  // namespace

Value* EmitLoad(const Point& point, const Instr& load) {
  return AccessEmitter(point, load.ref, load.index, load.guard).Load();
}

void EmitStores(const Point& point, absl::Span<const int> stores) {
  std::vector<int> done;
  for (int i : stores) {
    const std::vector<int> parts = Interleaved(point, i, stores);
    if (!parts.empty()) StoreInterleaved(point, parts);
    done.insert(done.end(), parts.begin(), parts.end());
  }
  for (int i : stores) {
    if (llvm::is_contained(done, i)) continue;
    const Store& store = point.frame().section().stores[i];
    AccessEmitter(point, store.buffer, store.index, store.guard)
        .Write(store, Streams(point, store));
  }
}

}  // namespace crossfuse::cpu
