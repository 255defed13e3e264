#include "simt/window_loads.h"

#include <algorithm>

#include "simt/limits.h"
#include "simt/packing.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

// What FetchWindow gives: two values, and then the accesses.
constexpr int kSkipped = 0;  // The condition that the vector is wanted and was not fetched.
constexpr int kShift = 1;    // The bytes before the window in its first access, or nothing.
constexpr int kAccesses = 2;

// The site's index at the first or the last position at which it is sure to load.
Expr EndOf(const Site& site, int axis, bool last) {
  return Substitute(site.index, [&](const Expr& variable) -> Expr {
    const Var var = variable.var();
    if (var.kind != VarKind::kAxis || (var.index != axis && !site.IsPlain())) return variable;
    return last ? variable.limit() - 1 : 0;
  });
}

}  // namespace

Lanes FetchWindow(BodyEmitter& body, int leader, const Position& position,
                  const std::string& wanted) {
  const SectionContext& context = body.context();
  Code& code = body.code();
  const Site& site = context.facts.sites()[leader];
  const int axis = context.schedule.axis;
  const bool realigns = std::ranges::count(context.schedule.realigned_sites, leader) != 0;
  const int elements = position.lanes() * context.facts.WindowOf(leader, axis).stride;
  const int margin = realigns ? kMaxAccessBytes / site.element_bytes : 0;

  // Memory is known to exist only between two elements that the site loads.
  const std::string start = body.Index(site.index, position, 0);
  const auto distance = [&](const std::string& from, const std::string& to) {
    return body.index().Signed(body.index().Let(to, " - ", from));
  };
  const std::string before = distance(body.Index(EndOf(site, axis, false), position, 0), start);
  const std::string after = distance(start, body.Index(EndOf(site, axis, true), position, 0));
  const std::string inside = code.Let("bool", "(", before, " >= ", margin, ") & (", after,
                                      " >= ", elements + margin - 1, ")");

  Lanes fetched = {Both(wanted, "!" + inside), ""};
  std::string address = StrCat("(XF_GLOBAL const u8*)(", body.Address(site, position, 0), ")");
  if (realigns) {
    fetched[kShift] =
        code.Let("u32", "(u32)(u64)", address, " & ", kMaxAccessBytes - site.element_bytes);
    absl::StrAppend(&address, " - ", fetched[kShift]);
  }
  for (int i = 0; i < (elements + margin) * site.element_bytes / kMaxAccessBytes; ++i) {
    fetched.push_back(code.Variable("u32x4", ZeroChunk(kMaxAccessBytes)));
    code.When(Both(wanted, inside),
              StrCat(fetched.back(), " = ((XF_GLOBAL const u32x4*)(", address, "))[", i, "];"));
  }
  return fetched;
}

std::string CutFromWindow(BodyEmitter& body, int number, const Position& position,
                          const Lanes& fetched) {
  const SectionFacts& facts = body.context().facts;
  Code& code = body.code();
  const Site& site = facts.sites()[number];
  const DType dtype = facts.section().body[site.instr].dtype;
  const Window window = facts.WindowOf(number, body.context().schedule.axis);
  const int width = kMaxAccessBytes / site.element_bytes;

  Lanes cut, single;
  for (int lane = 0; lane < position.lanes(); ++lane) {
    const int element = window.offset + lane * window.stride;
    const int access = kAccesses + element / width;
    const std::string chunk = fetched[kShift].empty()
                                  ? fetched[access]
                                  : code.Let("u32x4", Call("xf_realign", fetched[access],
                                                           fetched[access + 1], fetched[kShift]));
    cut.push_back(Unpack(dtype, width, chunk, element % width));
    single.push_back(StrCat("(", body.Address(site, position, 0), ")[", lane * window.stride, "]"));
  }
  std::string packed =
      code.Variable(ChunkType(dtype, position.lanes()), Pack(dtype, cut, 0, position.lanes()));
  code.When(fetched[kSkipped],
            StrCat(packed, " = ", Pack(dtype, single, 0, position.lanes()), ";"));
  return packed;
}

}  // namespace crossfuse::simt
