#include "emit/nibble_table.h"

#include <numeric>

#include "crossfuse/internal/grid.h"
#include "llvm/IR/IntrinsicsX86.h"

namespace crossfuse::cpu {
namespace {

constexpr int kEntries = 16;

bool Is(const Instr& instr, Op op) { return instr.kind == Instr::Kind::kOp && instr.op == op; }

// Of a second operand that is a constant, or else -1.
int64_t SecondConstant(const Section& section, const Instr& instr) {
  const Instr& second = section.body[instr.operands[1]];
  return second.kind == Instr::Kind::kConstant ? second.literal.AsInt() : -1;
}

bool IsNibble(const Section& section, int32_t id) {
  const Instr& instr = section.body[id];
  if (!IsInteger(instr.dtype)) return false;
  if (Is(instr, Op::kSelect)) {
    return IsNibble(section, instr.operands[1]) && IsNibble(section, instr.operands[2]);
  }
  if (Is(instr, Op::kAnd)) return SecondConstant(section, instr) == kEntries - 1;
  return Is(instr, Op::kShr) && instr.dtype == DType::kU8 && SecondConstant(section, instr) == 4;
}

// An i32 with the value's four lowest bits. Bytes are widened first, and both halves share that.
Value* LowBits(Point& point, int32_t id) {
  Ir& ir = point.ir();
  const Section& section = point.frame().section();
  const Instr& instr = section.body[id];
  const auto value = [&](int32_t which) {
    point.Compute({which});
    return point.Get(which);
  };
  const auto widened = [&](int32_t which) {
    return ir.CreateZExtOrTrunc(ir.Splat(value(which), kEntries),
                                Ir::Vector(ir.getInt32Ty(), kEntries));
  };
  const auto known = [&](int operand) {
    return llvm::dyn_cast<llvm::ConstantInt>(value(instr.operands[operand]));
  };
  if (Is(instr, Op::kAnd) && SecondConstant(section, instr) == kEntries - 1) {
    return LowBits(point, instr.operands[0]);
  }
  if (const auto* choice = Is(instr, Op::kSelect) ? known(0) : nullptr) {
    return LowBits(point, instr.operands[choice->isOne() ? 1 : 2]);
  }
  if (const auto* shift = Is(instr, Op::kShr) ? known(1) : nullptr;
      shift && shift->getZExtValue() <= 4) {
    return ir.CreateLShr(widened(instr.operands[0]), shift->getZExtValue());
  }
  return widened(id);
}

}  // namespace

std::optional<NibbleTable> FindNibbleTable(Frame& frame, int32_t operand) {
  const Section& section = frame.section();
  const LoopNest& nest = frame.nest();
  if (frame.ir().target().isa != Target::Isa::kAvx512 || nest.schedule.tail_lanes != kEntries) {
    return std::nullopt;
  }
  const uint64_t inner = AxisBit(nest.schedule.axis()) | AxisBit(section.rank() - 1);
  const auto varies = [&](int32_t id) { return nest.dependence[id].axes & inner; };
  std::optional<NibbleTable> last;
  std::vector<int32_t> codes(section.body.size(), -1);  // What each value is a function of.
  for (int32_t id : Slice(section, {operand})) {
    const Instr& instr = section.body[id];
    if (instr.kind != Instr::Kind::kOp || CanFault(instr.op, instr.dtype)) continue;
    if (varies(id) == inner && IsNibble(section, id)) {
      codes[id] = id;
      continue;
    }
    const auto first = std::ranges::find_if(instr.operands, varies);
    if (first == instr.operands.end() || codes[*first] < 0) continue;
    const auto fits = [&](int32_t x) { return !varies(x) || codes[x] == codes[*first]; };
    if (!std::ranges::all_of(instr.operands, fits)) continue;
    codes[id] = codes[*first];
    if (frame.ir().RegisterType(instr.dtype)->isFloatTy()) last = {codes[id], id};
  }
  return last;
}

void LookUp(const NibbleTable& table, Point& point) {
  Ir& ir = point.ir();
  std::vector<int64_t> all(kEntries);
  std::iota(all.begin(), all.end(), 0);
  Point entries = point;
  const DType dtype = point.frame().section().body[table.code].dtype;
  entries.Set(table.code, ir.Lanewise(ir.RegisterType(dtype), all));
  entries.Compute({table.value});
  point.Set(table.value,
            ir.CreateIntrinsic(llvm::Intrinsic::x86_avx512_permvar_sf_512, {},
                               {entries.Get(table.value), LowBits(point, table.code)}));
}

}  // namespace crossfuse::cpu
