#include "simt/store_emitter.h"

#include "simt/packing.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

void EmitAtomic(Code& code, const Dialect& dialect, Combiner combiner, DType dtype,
                const std::string& address, const std::string& value) {
  const std::string native = StrCat("xf_atomic_", Name(combiner), "_", Name(dtype));
  if (dialect.Function(native)) return code.Line(Call(native, address, value), ";");

  // A narrow element is swapped as part of the aligned word that holds it.
  const absl::string_view type = BitsTypeName(dtype);
  const bool narrow = ByteSize(dtype) < 4;
  const std::string byte = narrow ? code.Let("u32", "(u32)(u64)(", address, ") % 4") : "0";
  const std::string pointer = StrCat("XF_GLOBAL ", type, "*");
  const std::string word =
      code.Let(pointer, "(", pointer, ")((XF_GLOBAL u8*)(", address, ") - ", byte, ")");
  const std::string latest = code.Variable(type, StrCat("*(volatile ", pointer, ")", word));
  code.OpenLoop("for (;;)");
  const std::string seen = code.Read(type, latest);
  const std::string old =
      code.Let(TypeName(dtype), FromBits(dtype, StrCat(seen, " >> 8 * ", byte)));
  std::string wanted = ToBits(dtype, Combine(dialect, combiner, dtype, old, value));
  if (narrow) {
    wanted = StrCat("(", seen, " & ~(", (1 << BitWidth(dtype)) - 1, "u << 8 * ", byte, ")) | ",
                    wanted, " << 8 * ", byte);
  }
  code.Line(latest, " = ", Call(StrCat("xf_compare_swap_", type), word, seen, wanted), ";");
  code.When(StrCat(latest, " == ", seen), "break;");
  code.Close();
}

void EmitStore(BodyEmitter& body, int number, const Position& position) {
  const SectionContext& context = body.context();
  const SectionFacts& facts = context.facts;
  Code& code = body.code();
  const Store& store = facts.section().stores[number];
  const DType dtype = facts.kernel().buffers[store.buffer].dtype;
  const Site& site = facts.sites()[facts.SiteOfStore(number)];
  const Lanes values = body.Value(store.value, position);
  const auto deferred = context.deferred_stores.find(number);
  const bool direct =
      deferred == context.deferred_stores.end() && store.mode == Store::Mode::kAssign;
  const int width =
      direct && position.lanes() > 1 ? context.schedule.widths[facts.SiteOfStore(number)] : 1;

  for (int lane = 0; lane < position.lanes(); lane += width) {
    const std::string allowed = body.MayAccess(site, position, lane);
    const std::string index = body.Index(store.index, position, lane);
    const std::string address = body.Address(site, position, lane);
    if (direct) {
      code.When(Both(position.valid(), allowed),
                StrCat("*(XF_GLOBAL ", ChunkType(dtype, width), "*)(", address,
                       ") = ", Pack(dtype, values, lane, width), ";"));
    } else if (deferred == context.deferred_stores.end()) {
      code.OpenIf(Both(position.valid(), allowed));
      EmitAtomic(code, context.dialect, store.combiner, dtype, address, At(values, lane));
      code.Close();
    } else {
      const std::string entry = body.Index(facts.Linear(facts.AxesOf(store.scope)), position, lane);
      code.OpenIf(position.valid());
      code.Line(deferred->second.indices, "[", entry,
                "] = ", Choose(allowed, body.index().Signed(index), "-1"), ";");
      code.Line(deferred->second.values, "[", entry, "] = ", At(values, lane), ";");
      code.Close();
    }
  }
}

}  // namespace

void EmitStores(BodyEmitter& body, const std::vector<int>& stores, const Position& position) {
  body.Compute(body.context().facts.Roots(stores), position);
  for (int store : stores) EmitStore(body, store, position);
}

Expr EmitCommit(BodyEmitter& body, int number) {
  const SectionContext& context = body.context();
  const SectionFacts& facts = context.facts;
  Code& code = body.code();
  IndexEmitter& index = body.index();
  const Store& store = facts.section().stores[number];
  const DType dtype = facts.kernel().buffers[store.buffer].dtype;
  const DeferredStore& deferred = context.deferred_stores.at(number);
  const Expr count = facts.Count(facts.AxesOf(store.scope));
  const auto target_of = [&](const std::string& entry) {
    return code.Read("i64", StrCat(entry, " < ", index.Uniform(count), " ? ", deferred.indices, "[",
                                   entry, "] : -1"));
  };
  const auto apply = [&](const std::string& entry, const std::string& target) {
    const std::string element = StrCat("b", store.buffer, "[", target, "]");
    std::string value = code.Read(TypeName(dtype), StrCat(deferred.values, "[", entry, "]"));
    if (store.mode == Store::Mode::kCombine) {
      value = Combine(context.dialect, store.combiner, dtype, code.Read(TypeName(dtype), element),
                      value);
    }
    code.Line(element, " = ", value, ";");
  };

  if (!facts.MayCollide(number)) {
    const std::string entry = index.Let("(", index.type(), ")block * ", kBlockThreads, " + thread");
    const std::string target = target_of(entry);
    code.OpenIf(target + " >= 0");
    apply(entry, target);
    code.Close();
    return CeilDiv(count, kBlockThreads);
  }

  // Each element belongs to one subgroup, by a hash of its index. Every subgroup reads the whole
  // list, and its first thread applies the entries that it owns. So nothing waits in the inner
  // loop, whose length differs between subgroups: compilers for CPUs get such a wait wrong.
  const int width = context.subgroup_width;
  const Expr blocks = Min(CeilDiv(count, 16 * kBlockThreads), context.compute_units);
  const std::string owners = context.resources.Value(blocks * (kBlockThreads / width), false);
  const std::string self = code.Let("u32", "(block * ", kBlockThreads, " + thread) / ", width);
  const std::string lane = code.Let("u32", "thread % ", width);
  const std::string base = code.NewName();
  code.OpenLoop(StrCat("for (", index.type(), " ", base, " = 0; ", base, " < ",
                       index.Uniform(count), "; ", base, " += ", width, ")"));
  const std::string target = target_of(index.Let(base, " + ", lane));
  const std::string owner = Call("xf_mulhi_u32", StrCat("(u32)", target, " * 0x9e3779b9u"), owners);
  const std::string owned = code.Read(
      "u64", Call("xf_ballot", StrCat("(", target, " >= 0) & (", owner, " == ", self, ")")));
  const std::string waiting = code.Variable("u64", Choose(lane + " == 0", owned, "0"));
  const std::string entry = code.NewName();
  code.OpenLoop(StrCat("for (", index.type(), " ", entry, " = ", base, "; ", waiting, " != 0; ",
                       waiting, " >>= 1, ++", entry, ")"));
  code.OpenIf(StrCat("(", waiting, " & 1) != 0"));
  apply(entry, code.Read("i64", StrCat(deferred.indices, "[", entry, "]")));
  code.Close();
  code.Close();
  code.Close();
  return blocks;
}

}  // namespace crossfuse::simt
