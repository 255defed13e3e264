// Writes stores: wide ones, atomic ones, and those that wait in the workspace.
#include "simt/emit/body.h"

namespace crossfuse::simt {
namespace {

void EmitAtomic(Part& code, Combiner combiner, DType dtype, const Value& address,
                const Value& value) {
  for (const auto& [own, atomic] : {std::pair(Combiner::kSum, Intrinsic::kAtomicSum),
                                    std::pair(Combiner::kMin, Intrinsic::kAtomicMin),
                                    std::pair(Combiner::kMax, Intrinsic::kAtomicMax)}) {
    if (combiner != own || !code.resources.library.Has({atomic, dtype})) continue;
    return code.Do(c::Call({atomic, dtype}, {c::Reinterpret(c::TypeOf(dtype), address), value}));
  }

  // A narrow element is swapped as part of the aligned word that holds it.
  const c::Type type = c::BitsTypeOf(dtype);
  const bool narrow = ByteSize(dtype) < 4;
  const Value byte = narrow ? code.Let(c::Cast(c::kU32, c::Cast(c::kU64, address)) % 4) : 0;
  const Value shift = narrow ? 8 * byte : 0;
  const Value word = code.Let(c::Reinterpret(type, c::Reinterpret(c::kU8, address) - byte));
  const Intrinsic peek = type == c::kU64 ? Intrinsic::kPeek64 : Intrinsic::kPeek32;
  const Value latest = code.Variable(c::Call({peek}, {word}));
  code.While(true, [&] {
    const Value seen = code.Let(latest);
    const Value old = code.Let(c::FromBits(dtype, seen >> shift));
    Value wanted = c::ToBits(dtype, c::Combine(combiner, dtype, old, value)) << shift;
    if (narrow)
      wanted = (seen & ~(c::Constant(type, (1 << BitWidth(dtype)) - 1) << shift)) | wanted;
    const Intrinsic swap = type == c::kU64 ? Intrinsic::kCompareSwap64 : Intrinsic::kCompareSwap32;
    code.Assign(latest, c::Call({swap}, {word, seen, wanted}));
    code.Break(latest == seen);
  });
}

}  // namespace

void BodyEmitter::EmitStores(const std::vector<int>& stores, const Position& position) {
  Compute(StoreInputs(section, stores), position);
  for (int store : stores) EmitStore(store, position);
}

void BodyEmitter::EmitStore(int number, const Position& position) {
  const Store& store = section.stores[number];
  const MemoryAccess& access = facts.accesses()[facts.AccessOfStore(number)];
  const Lanes values = Get(store.value, position);
  const bool deferred = arrays.deferred.contains(number);
  const bool direct = !deferred && store.mode == Store::Mode::kAssign;
  const int width = direct && position.lanes() > 1 ? layout.widths[facts.AccessOfStore(number)] : 1;

  for (int lane = 0; lane < position.lanes(); lane += width) {
    const Value allowed = MayAccess(access, position, lane);
    const Value address = Address(access, position, lane);
    const Value value = Pack(access.dtype, values, lane, width);
    if (direct) {
      code.Assign(PackedAt(address, access.dtype, width), value, position.valid() & allowed);
    } else if (!deferred) {
      code.If(position.valid() & allowed,
              [&] { EmitAtomic(code, store.combiner, access.dtype, address, value); });
    } else {
      const auto& [targets, waiting] = arrays.deferred.at(number);
      const Value target = code.AsSigned(Index(store.index, position, lane));
      const Value entry = Index(LinearPosition(section, ScopeAxes(section, store)), position, lane);
      code.If(position.valid(), [&] {
        code.Assign(c::Load(targets + entry), c::Select(allowed, target, -1));
        code.Assign(c::Load(waiting + entry), value);
      });
    }
  }
}

void BodyEmitter::EmitCommit(int number) {
  const Store& store = section.stores[number];
  const DType dtype = section.body[store.value].dtype;
  const auto& [targets, values] = arrays.deferred.at(number);
  const Expr count = facts.Count(ScopeAxes(section, store));
  const auto target_of = [&](const Value& entry) {
    const Value exists = entry < code.Uniform(count);
    return code.Let(c::Cast(c::kI64, c::Select(exists, c::Load(targets + entry), -1)));
  };
  const auto apply = [&](const Value& entry, const Value& target) {
    const auto read = [&](const Value& place) { return code.Let(Unpack(dtype, 1, place, 0)); };
    const Value element =
        c::Load(code.resources.Parameter(plugin::Parameter::Kind::kBuffer, store.buffer) + target);
    const Value value = read(c::Load(values + entry));
    const bool combines = store.mode == Store::Mode::kCombine;
    code.Assign(element,
                combines ? c::Combine(store.combiner, dtype, read(element), value) : value);
  };

  if (!facts.MayCollide(number)) {
    code.blocks = CeilDiv(count, code.threads);
    const Value entry = code.Let(code.AsIndex(code.block) * code.threads + code.thread);
    const Value target = target_of(entry);
    return code.If(target >= 0, [&] { apply(entry, target); });
  }

  // Each element belongs to one subgroup, by a hash of its index. Every subgroup reads the whole
  // list, and its first thread applies the entries that it owns. So nothing waits in the inner
  // loop, whose length differs between subgroups: compilers for CPUs get such a wait wrong.
  const auto [width, units] = code.resources.device;
  code.blocks = Min(CeilDiv(count, 16 * code.threads), units);
  const Value owners = code.resources.Uniform(code.blocks * (code.threads / width), c::kU32);
  const Value self = code.Let((code.block * code.threads + code.thread) / width);
  const Value lane = code.Let(code.thread % width);
  code.For(code.AsIndex(0), code.Uniform(count), width, [&](const Value& base) {
    const Value target = target_of(code.Let(base + lane));
    const Value hash = c::Cast(c::kU32, target) * c::Constant(c::kU32, 0x9e3779b9);
    const Value is_own = (target >= 0) & (c::Call({Intrinsic::kMulHigh32}, {hash, owners}) == self);
    const Value owned = code.Let(c::Call({Intrinsic::kBallot}, {is_own}));
    const Value waiting = code.Variable(c::Select(lane == 0, owned, 0));
    const Value entry = code.Variable(base);
    code.While(waiting != 0, [&] {
      code.If((waiting & 1) != 0,
              [&] { apply(entry, code.Let(c::Cast(c::kI64, c::Load(targets + entry)))); });
      code.Assign(waiting, waiting >> 1);
      code.Assign(entry, entry + 1);
    });
  });
}

}  // namespace crossfuse::simt
