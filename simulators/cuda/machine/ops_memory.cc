// Loads, stores, atomics and address conversions. One thread runs the whole grid, so memory is
// sequentially consistent. Orderings and scopes matter only to the race detector.

#include <cmath>
#include <cstring>

#include "machine/access.h"
#include "machine/decoder.h"
#include "machine/lanewise.h"
#include "machine/profiler.h"
#include "machine/races.h"

namespace crossfuse::cudasim {
namespace {

template <typename F>
[[gnu::always_inline]] inline void ForActiveLanes(Mask lanes, F f) {
  if (lanes != kAllLanes) return ForEachLane(lanes, f);
  for (int i = 0; i < kLanes; ++i) f(i);
}

template <typename T, int kCount, AccessKind kKind>
void Transfer(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Access access(warp, instruction, lanes, kKind, kCount * sizeof(T));
  Cell<T>* data[kCount];
  for (int i = 0; i < kCount; ++i) data[i] = warp.lanes<Cell<T>>(instruction.operands[i + 1]);
  ForActiveLanes(lanes, [&](int lane) {
    // The host's copy need not be as aligned as the device's address.
    T elements[kCount];
    if constexpr (kKind == AccessKind::kRead) {
      std::memcpy(elements, access.host[lane], sizeof(elements));
      for (int i = 0; i < kCount; ++i) data[i][lane] = elements[i];
    } else {
      for (int i = 0; i < kCount; ++i) elements[i] = data[i][lane];
      std::memcpy(access.host[lane], elements, sizeof(elements));
    }
  });
}

template <AccessKind kKind>
Handler TransferHandler(Type type, int count) {
  if (type.kind != Type::kSigned || type.bits >= 32) type.kind = Type::kBits;
  return ForIntegerOrByte(type, [count]<typename T>() -> Handler {
    using U = std::conditional_t<sizeof(T) >= 4 || kKind == AccessKind::kWrite,
                                 std::make_unsigned_t<T>, T>;
    switch (count) {
      case 1: return Transfer<U, 1, kKind>;
      case 2: return Transfer<U, 2, kKind>;
      case 4: return Transfer<U, 4, kKind>;
      default: return Transfer<U, 8, kKind>;
    }
  });
}

uint8_t TakeOrdering(Decoder& d) {
  const int ordering = d.TakeMatch<int>({{"weak", 0},
                                         {"nc", kNonCoherent},
                                         {"volatile", kStrong},
                                         {"relaxed", kStrong},
                                         {"acquire", kStrong | kAcquire},
                                         {"release", kStrong | kRelease},
                                         {"acq_rel", kStrong | kAcquire | kRelease}});
  d.IgnoreAll({"mmio", "gpu", "sys"});
  return ordering | (d.TakeOneOf({"cta", "cluster"}) < 0 ? 0 : kNarrowScope);
}

void IgnoreHints(Decoder& d) {
  d.IgnoreAll({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.IgnoreAll({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
               "L1::no_allocate", "L2::evict_normal", "L2::evict_first", "L2::evict_last",
               "L2::cache_hint", "L2::64B", "L2::128B", "L2::256B"});
}

int TakeVectorCount(Decoder& d) { return d.TakeMatch({{"v2", 2}, {"v4", 4}, {"v8", 8}}, 1); }

const Operand& Element(const Decoder& d, const Operand& data, int index, int count) {
  if (data.kind != Operand::kVector && count == 1) return data;
  if (data.parts.size() != count) d.Refuse();
  return data.parts[index];
}

void DecodeTransfer(Decoder& d, bool is_load) {
  const Space space = d.TakeSpace();
  const Type type = d.TakeType();
  const int count = TakeVectorCount(d);
  const uint8_t ordering = TakeOrdering(d);
  IgnoreHints(d);
  const Operand &address = d.operand(is_load ? 1 : 0), &data = d.operand(is_load ? 0 : 1);
  if (is_load && d.ParameterRegister(address, (count - 1) * type.bytes(), type)) {
    for (int i = 0; i < count; ++i) {
      const std::optional<Register> value = d.ParameterRegister(address, i * type.bytes(), type);
      if (!value) d.Refuse("a read before the first parameter");
      d.EmitMove(d.Out(Element(d, data, i, count), type), *value, type);
    }
    return;
  }
  Instruction access = d.Access(address, space);
  access.role = is_load ? Role::kLoad : Role::kStore;
  access.ordering = ordering;
  access.element_bytes = type.bytes();
  if (!is_load) d.NoteStore(access.space, count * type.bytes());
  access.handler = is_load ? TransferHandler<AccessKind::kRead>(type, count)
                           : TransferHandler<AccessKind::kWrite>(type, count);
  for (int i = 0; i < count; ++i) {
    const Operand& element = Element(d, data, i, count);
    access.operands[i + 1] = is_load ? d.Out(element, type) : d.In(element, type);
  }
  d.Emit(access);
}

// Operands: address, old value, b and c. `update` is (old, b, c) -> new.
template <typename T, typename F>
Handler Atomic(F) {
  return [](Warp& warp, const Instruction& instruction, Mask lanes) {
    const Access access(warp, instruction, lanes, AccessKind::kAtomic, sizeof(T));
    ForEachLane(lanes, [&](int lane) {
      T& memory = *reinterpret_cast<T*>(access.host[lane]);
      const T old = memory;
      memory = F{}(old, ReadLane<T>(warp.registers + instruction.operands[2], lane),
                   ReadLane<T>(warp.registers + instruction.operands[3], lane));
      warp.lanes<T>(instruction.operands[1] + lane * sizeof(Cell<T>))[0] = old;
    });
  };
}

float Flushed(float a) { return std::fpclassify(a) == FP_SUBNORMAL ? std::copysign(0.f, a) : a; }

template <typename Format>
Handler AtomicHalfAdd(Type type) {
  const auto add = [](auto a, auto b, auto) {
    decltype(a) sums = 0;
    for (size_t shift = 0; shift < 8 * sizeof(a); shift += 16) {
      const double sum = double{Format::Widen(a >> shift)} + Format::Widen(b >> shift);
      sums |= uint32_t{simulator::RoundToHalf<Format>(sum)} << shift;
    }
    return sums;
  };
  return type.bits == 16 ? Atomic<uint16_t>(add) : Atomic<uint32_t>(add);
}

Handler TakeAtomic(Decoder& d, Type type, Space space) {
  if (!type.is_integer()) {
    d.Take("noftz");
    if (!d.Take("add")) return nullptr;
    if (type.kind == Type::kHalf) return AtomicHalfAdd<Half>(type);
    if (type.kind == Type::kBfloat) return AtomicHalfAdd<Bfloat>(type);
    if (type == kF64) return Atomic<double>([](double a, double b, double) { return a + b; });
    if (space == Space::kShared)
      return Atomic<float>([](float a, float b, float) { return a + b; });
    return Atomic<float>([](float a, float b, float) { return Flushed(Flushed(a) + Flushed(b)); });
  }
#define ATOMIC(modifier, result)                                                                \
  if (d.Take(modifier)) {                                                                       \
    return ForInteger(type, []<typename T>() {                                                  \
      return Atomic<T>([]([[maybe_unused]] T a, T b, [[maybe_unused]] T c) { return result; }); \
    });                                                                                         \
  }
  ATOMIC("add", a + b)
  ATOMIC("and", a & b)
  ATOMIC("or", a | b)
  ATOMIC("xor", a ^ b)
  ATOMIC("min", a < b ? a : b)
  ATOMIC("max", a > b ? a : b)
  ATOMIC("exch", b)
  ATOMIC("cas", a == b ? c : a)
  ATOMIC("inc", a >= b ? 0 : a + 1)
  ATOMIC("dec", a == 0 || a > b ? b : a - 1)
#undef ATOMIC
  return nullptr;
}

void CheckWholeVector(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t bytes = warp.lanes<uint32_t>(instruction.operands[1])[0];
  [[maybe_unused]] const Access access(warp, instruction, lanes, AccessKind::kAtomic, bytes);
}

void DecodeAtomic(Decoder& d, bool returns) {
  const Space space = d.TakeSpace();
  const Type type = d.TakeType();
  const int count = TakeVectorCount(d);
  const bool has_policy = d.Take("L2::cache_hint");
  IgnoreHints(d);
  const size_t first = returns ? 1 : 0;
  Instruction access = d.Access(d.operand(first), space);
  access.ordering = TakeOrdering(d) | kStrong;
  d.NoteStore(access.space, type.bytes());
  if (count > 1) {
    access.handler = CheckWholeVector;
    access.operands[1] = d.Constant(count * type.bytes(), kB32);
    d.Emit(access);
  }
  access.handler = TakeAtomic(d, type, space);
  for (int i = 0; i < count; ++i, access.immediate += type.bytes()) {
    access.operands[1] = returns ? d.Out(Element(d, d.operand(0), i, count), type) : d.Temporary();
    access.operands[2] = d.In(Element(d, d.operand(first + 1), i, count), type);
    access.operands[3] =
        d.operand_count() - has_policy > first + 2 ? d.In(first + 2, type) : access.operands[2];
    d.Emit(access);
  }
}

// A cp.async is two instructions: this one notes each lane's destination, and the next one reads
// the source. Operands: address, size.
void BeginAsyncCopy(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t size = warp.lanes<uint32_t>(instruction.operands[1])[0];
  const Access access(warp, instruction, lanes, AccessKind::kWrite, size);
  ForEachLane(lanes, [&](int lane) {
    warp.async_copies.push_back({.lane = lane, .to = access.host[lane], .size = size});
  });
}

// Operands: address, the number of bytes to read. The rest are zero.
void ReadForAsyncCopy(Warp& warp, const Instruction& instruction, Mask lanes) {
  const std::span<AsyncCopy> copies = std::span(warp.async_copies).last(std::popcount(lanes));
  const uint32_t* const sizes = warp.lanes<uint32_t>(instruction.operands[1]);
  while (lanes != 0) {
    const uint32_t size = sizes[std::countr_zero(lanes)];
    Mask alike = 0;
    ForEachLane(lanes, [&](int lane) { alike |= Mask{sizes[lane] == size} << lane; });
    lanes &= ~alike;
    if (size == 0) continue;
    if (size > copies[0].size) {
      FailAt(warp, instruction, std::countr_zero(alike), CUDA_ERROR_ILLEGAL_INSTRUCTION,
             "the source of a copy is larger than its destination");
    }
    const Access access(warp, instruction, alike, AccessKind::kRead, size, copies[0].size);
    for (AsyncCopy& copy : copies) {
      if ((alike >> copy.lane) & 1) std::memcpy(copy.data.data(), access.host[copy.lane], size);
    }
  }
}

void CommitAsyncCopies(Warp& warp, const Instruction&, Mask lanes) {
  for (AsyncCopy& copy : warp.async_copies) copy.commits += (lanes >> copy.lane) & 1;
}

// Lands all but the newest `immediate` groups.
void WaitForAsyncCopies(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (warp.profiler != nullptr) warp.profiler->AwaitAsyncCopies(warp);
  std::erase_if(warp.async_copies, [&](const AsyncCopy& copy) {
    if (!((lanes >> copy.lane) & 1) || copy.commits <= instruction.immediate) return false;
    std::memcpy(copy.to, copy.data.data(), copy.size);
    if (warp.races != nullptr) warp.races->LandAsyncCopy(warp, instruction, copy);
    return true;
  });
}

void DecodeAsyncCopy(Decoder& d) {
  if (d.Take("commit_group")) {
    d.Emit(CommitAsyncCopies, {});
  } else if (d.Take("wait_all")) {
    d.Emit(WaitForAsyncCopies, {}).immediate = -1;
  } else if (d.Take("wait_group")) {
    d.Emit(WaitForAsyncCopies, {}).immediate = d.operand(0).value;
  } else {
    const bool has_source_size = d.operand_count() - d.Take("L2::cache_hint") > 3;
    IgnoreHints(d);
    Instruction to = d.Access(d.operand(0), d.TakeSpace());
    Instruction from = d.Access(d.operand(1), d.TakeSpace());
    to.ordering = from.ordering = kAsynchronous;
    d.NoteStore(Space::kShared, d.operand(2).value);
    to.handler = BeginAsyncCopy;
    to.operands[1] = d.In(2, kB32);
    from.handler = ReadForAsyncCopy;
    from.operands[1] = d.In(has_source_size ? 3 : 2, kB32);
    d.Emit(to);
    d.Emit(from);
  }
}

// Any address is allowed.
void Prefetch(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (warp.profiler == nullptr) return;
  const uint64_t* const base = warp.lanes<uint64_t>(instruction.operands[0]);
  ForEachLane(lanes, [&](int lane) {
    warp.profiler->CountPrefetch(warp, base[lane] + instruction.immediate);
  });
}

void Fence(Warp& warp, const Instruction& instruction, Mask) {
  if (warp.races == nullptr) return;
  warp.races->causality().Fence(warp, !(instruction.ordering & kNarrowScope));
}

}  // namespace

bool DecodeMemory(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "ld" || op == "ldu" || op == "st") {
    DecodeTransfer(d, op != "st");
  } else if (op == "atom" || op == "red") {
    DecodeAtomic(d, op == "atom");
  } else if (op == "cp" && d.Take("async")) {
    DecodeAsyncCopy(d);
  } else if (op == "cvta") {
    const uint64_t window = GenericWindow(d.TakeSpace());
    const Type type = d.TakeType();
    d.Emit(ForCell(type, LANEWISE([](T a, T b) { return a + b; })),
           {d.Out(0, type), d.In(1, type), d.Constant(d.Take("to") ? -window : window, type)});
  } else if (op == "isspacep") {
    d.Emit(Lanewise([](uint64_t a, uint64_t window) { return a >> 56 == window >> 56; }),
           {d.Out(0, kPred), d.In(1, kB64), d.Constant(GenericWindow(d.TakeSpace()), kB64)});
  } else if (op == "mapa") {
    d.TakeSpace();
    const Type type = d.TakeType();
    d.Emit(ForCell(type, LANEWISE([](T a, uint32_t rank) -> T {
                     return (a & ~(T{0xff} << kClusterRankShift)) | T{std::min(rank, 0xfeu) + 1}
                                                                        << kClusterRankShift;
                   })),
           {d.Out(0, type), d.In(1, type), d.In(2, kB32)});
  } else if (op == "membar" || op == "fence") {
    d.IgnoreAll({"gl", "sc"});
    d.Emit(Fence, {}).ordering = TakeOrdering(d);
  } else if (op == "prefetch" || op == "prefetchu") {
    Instruction prefetch = d.Access(d.operand(0), d.TakeSpace());
    prefetch.handler = Prefetch;
    d.Emit(prefetch);
    d.IgnoreAll({"L1", "L2"});
    IgnoreHints(d);
  } else if (op == "createpolicy") {
    d.IgnoreAll({"fractional", "L2::evict_unchanged"});
    IgnoreHints(d);
    const Type type = d.TakeType();
    d.EmitMove(d.Out(0, type), d.Constant(0, type), type);
  } else {
    return false;
  }
  return true;
}

}  // namespace crossfuse::cudasim
