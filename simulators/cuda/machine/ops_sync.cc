// Instructions that involve several threads: shuffles, votes, reductions and barriers.

#include <algorithm>
#include <functional>

#include "machine/decoder.h"
#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

constexpr int kPredicateResult = 4;  // The operand for the p of a destination "d|p".

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

template <Shuffle kMode>
void ShuffleLanes(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t* const a = warp.lanes<uint32_t>(instruction.operands[1]);
  const int* const b = warp.lanes<int>(instruction.operands[2]);
  const int* const c = warp.lanes<int>(instruction.operands[3]);
  const Mask* const members = warp.lanes<Mask>(instruction.operands[kMemberOperand]);
  int sources[kLanes];
  Mask in_range = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int delta = b[lane] & 31, segment = (c[lane] >> 8) & 31;
    const int bound = (lane & segment) | (c[lane] & 31 & ~segment);
    const int source = kMode == Shuffle::kUp          ? lane - delta
                       : kMode == Shuffle::kDown      ? lane + delta
                       : kMode == Shuffle::kButterfly ? lane ^ delta
                                                      : (lane & segment) | (delta & ~segment);
    const bool valid = kMode == Shuffle::kUp ? source >= bound : source <= bound;
    sources[lane] = valid ? source : lane;
    in_range |= Mask{valid} << lane;
  }
  // A value from a lane that takes no part is undefined, so it is poisoned.
  uint32_t result[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    result[lane] = a[sources[lane]] | ((((lanes & members[lane]) >> sources[lane]) & 1) - 1);
  }
  WriteLanes(warp.lanes<uint32_t>(instruction.operands[0]), result, lanes);
  WritePredicate(warp.predicate(instruction.operands[kPredicateResult]), in_range, lanes);
}

// `f` is (source register, lane, the lanes that take part with it) -> that lane's result.
template <typename F>
Handler AcrossLanes(F) {
  return [](Warp& warp, const Instruction& instruction, Mask lanes) {
    const Mask* const members = warp.lanes<Mask>(instruction.operands[kMemberOperand]);
    uint32_t result[kLanes] = {};
    ForEachLane(lanes, [&](int lane) {
      result[lane] = F{}(warp.registers + instruction.operands[1], lane, members[lane] & lanes);
    });
    WriteLanes(warp.lanes<uint32_t>(instruction.operands[0]), result, lanes);
  };
}

template <typename T, typename F>
Handler Reduce(F) {
  return AcrossLanes([](const char* a, int, Mask group) {
    T result = ReadLane<T>(a, std::countr_zero(group));
    ForEachLane(group & (group - 1), [&](int i) { result = F{}(result, ReadLane<T>(a, i)); });
    return result;
  });
}

template <typename T>
Handler TakeReduction(Decoder& d) {
  return d.TakeMatch<Handler>({{"add", Reduce<T>(std::plus())},
                               {"min", Reduce<T>([](T a, T b) { return std::min(a, b); })},
                               {"max", Reduce<T>([](T a, T b) { return std::max(a, b); })},
                               {"and", Reduce<T>(std::bit_and())},
                               {"or", Reduce<T>(std::bit_or())},
                               {"xor", Reduce<T>(std::bit_xor())}});
}

template <typename T>
Mask LanesLike(const char* a, int lane, Mask group) {
  Mask same = 0;
  for (int i = 0; i < kLanes; ++i) same |= Mask{ReadLane<T>(a, i) == ReadLane<T>(a, lane)} << i;
  return same & group;
}

Mask Ballot(const char* a, Mask group) { return *reinterpret_cast<const Mask*>(a) & group; }

// The member mask is always the statement's last operand.
void EmitCollective(Decoder& d, Handler handler, std::initializer_list<Register> operands) {
  if (handler == nullptr || !d.Take("sync")) d.Refuse();
  const Register members = d.In(d.operand_count() - 1, kB32);
  Instruction& instruction = d.EmitFlow(Flow::kCollective, operands);
  instruction.handler = handler;
  instruction.operands[kMemberOperand] = members;
}

void EmitIsNonzero(Decoder& d, const Operand& to, Register value) {
  d.Emit(Lanewise([](uint32_t a) { return a != 0; }), {d.Out(to, kPred), value});
}

void DecodeShuffle(Decoder& d) {
  const auto shuffle = d.TakeMatch<Handler>({{"up", ShuffleLanes<Shuffle::kUp>},
                                             {"down", ShuffleLanes<Shuffle::kDown>},
                                             {"bfly", ShuffleLanes<Shuffle::kButterfly>},
                                             {"idx", ShuffleLanes<Shuffle::kIndex>}});
  const Type type = d.TakeType();
  const Operand& to = d.operand(0);
  const bool paired = to.kind == Operand::kPair;
  EmitCollective(d, shuffle,
                 {d.Out(paired ? to.parts[0] : to, type), d.In(1, type), d.In(2, type),
                  d.In(3, type), paired ? d.Out(to.parts[1], kPred) : kUnreadPredicate});
}

void DecodeVote(Decoder& d) {
  const Type type = d.TakeType();
  const Handler ballot = AcrossLanes([](const char* a, int, Mask g) { return Ballot(a, g); });
  const auto vote = d.TakeMatch<Handler>(
      {{"ballot", ballot},
       {"any", ballot},
       {"all", AcrossLanes([](const char* a, int, Mask g) { return Ballot(a, g) == g; })},
       {"uni",
        AcrossLanes([](const char* a, int i, Mask g) { return LanesLike<bool>(a, i, g) == g; })}});
  const Register result = type == kPred ? d.Temporary() : d.Out(0, type);
  EmitCollective(d, vote, {result, d.In(1, kPred)});
  if (type == kPred) EmitIsNonzero(d, d.operand(0), result);
}

void DecodeMatch(Decoder& d) {
  const Type type = d.TakeType();
  const bool all = d.TakeOneOf({"all", "any"}) == 0;
  const Handler match = ForCell(type, [all]<typename T>() {
    if (!all)
      return AcrossLanes([](const char* a, int i, Mask g) { return LanesLike<T>(a, i, g); });
    return AcrossLanes(
        [](const char* a, int i, Mask g) { return LanesLike<T>(a, i, g) == g ? g : 0; });
  });
  const Operand& to = d.operand(0);
  const Register result = d.Out(to.kind == Operand::kPair ? to.parts[0] : to, kB32);
  EmitCollective(d, match, {result, d.In(1, type)});
  if (to.kind == Operand::kPair) EmitIsNonzero(d, to.parts[1], result);
}

void DecodeBarrier(Decoder& d) {
  int flags = d.Take("aligned") || d.opcode() == "bar" ? kBarrierAligned : 0;
  if (d.Take("warp") && d.Take("sync")) {
    const Register members = d.In(0, kB32);
    d.EmitFlow(Flow::kCollective).operands[kMemberOperand] = members;
    return;
  }
  if (d.Take("cluster")) {
    d.IgnoreAll({"release", "acquire"});
    d.EmitFlow(d.TakeOneOf({"arrive", "wait"}) == 0 ? Flow::kClusterArrive : Flow::kClusterWait)
        .ordering = d.Take("relaxed") ? 0 : kRelease;
    return;
  }
  d.Take("cta");
  if (!d.Take("red")) {
    if (d.TakeOneOf({"arrive", "sync"}) == 0) flags |= kBarrierArriveOnly;
    const Register threads = d.operand_count() > 1 ? d.In(1, kB32) : d.Constant(0, kB32);
    d.EmitFlow(Flow::kBarrier, {0, d.In(0, kB32), threads, kFalse}).immediate = flags;
    return;
  }
  // All three reductions count: "or" the true predicates, and "and" the false ones.
  const Type type = d.TakeType();
  const bool is_and = d.TakeOneOf({"and", "or", "popc"}) == 0;
  Operand vote = d.operand(d.operand_count() - 1);
  vote.negated ^= is_and;
  const Register threads = d.operand_count() > 3 ? d.In(2, kB32) : d.Constant(0, kB32);
  const Register count = type == kPred ? d.Temporary() : d.Out(0, type);
  d.EmitFlow(Flow::kBarrier, {count, d.In(1, kB32), threads, d.In(vote, kPred)}).immediate =
      flags | kBarrierCounts;
  if (type != kPred) return;
  d.Emit(Lanewise([](uint32_t n, bool none) { return (n == 0) == none; }),
         {d.Out(0, kPred), count, d.Constant(is_and, kPred)});
}

void ActiveMask(Warp& warp, const Instruction& instruction, Mask lanes) {
  ForEachLane(lanes, [&](int lane) { warp.lanes<Mask>(instruction.operands[0])[lane] = lanes; });
}

void AwaitPreviousGrid(Warp& warp, const Instruction&, Mask lanes) {
  warp.ahead_of_previous_grid &= ~lanes;
}

}  // namespace

bool DecodeSync(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "shfl" || op == "bar" || op == "barrier" || op == "vote" || op == "match" ||
      op == "redux") {
    d.MayBeInterrupted();
  }
  if (op == "shfl") {
    DecodeShuffle(d);
  } else if (op == "bar" || op == "barrier") {
    DecodeBarrier(d);
  } else if (op == "vote") {
    DecodeVote(d);
  } else if (op == "match") {
    DecodeMatch(d);
  } else if (op == "redux") {
    const Type type = d.TakeType();
    if (!type.is_integer()) d.Refuse();
    EmitCollective(
        d, type.kind == Type::kSigned ? TakeReduction<int32_t>(d) : TakeReduction<uint32_t>(d),
        {d.Out(0, type), d.In(1, type)});
  } else if (op == "activemask") {
    d.Emit(ActiveMask, {d.Out(0, d.TakeType())});
  } else if (op == "nanosleep") {
    d.TakeType();
  } else if (op == "griddepcontrol") {
    if (d.TakeOneOf({"wait", "launch_dependents"}) == 0) d.Emit(AwaitPreviousGrid, {});
  } else {
    return false;
  }
  return true;
}

}  // namespace crossfuse::cudasim
