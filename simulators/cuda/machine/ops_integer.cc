// Integer arithmetic, logic, moves, comparisons and selection.

#include <algorithm>
#include <functional>

#include "machine/decoder.h"
#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

template <typename T>
constexpr uint32_t kWidth = 8 * sizeof(T);
template <typename T>
using Unsigned = std::make_unsigned_t<T>;
template <typename T>
using Wide =
    std::conditional_t<std::is_signed_v<T>,
                       std::conditional_t<sizeof(T) == 8, __int128_t,
                                          std::conditional_t<sizeof(T) == 4, int64_t, int32_t>>,
                       std::conditional_t<sizeof(T) == 8, __uint128_t,
                                          std::conditional_t<sizeof(T) == 4, uint64_t, uint32_t>>>;

template <typename F>
Handler Predicatewise(F) {
  return [](Warp& warp, const Instruction& i, Mask lanes) {
    const Mask value = F{}(warp.predicate(i.operands[1]), warp.predicate(i.operands[2]));
    WritePredicate(warp.predicate(i.operands[0]), value, lanes);
  };
}

template <typename F>
Handler Bitwise(Type type, F f) {
  if (type == kPred) return Predicatewise(f);
  return ForCell(type, LANEWISE([](T a, T b) -> T { return F{}(a, b); }));
}

Handler And(Type type) { return Bitwise(type, std::bit_and()); }
Handler Or(Type type) { return Bitwise(type, std::bit_or()); }
Handler Xor(Type type) { return Bitwise(type, std::bit_xor()); }

Handler Not(Type type) {
  return Bitwise(type, [](auto a, auto) { return ~a; });
}

Handler Add(Type type) {
  return ForCell(type, LANEWISE([](T a, T b) { return a + b; }));
}

Handler MultiplyAdd(Type type) {
  return ForCell(type, LANEWISE([](T a, T b, T c) { return a * b + c; }));
}

Handler Select(Type type) {
  return ForCell(type, LANEWISE([](T a, T b, bool p) { return p ? a : b; }));
}

// A division by zero gives an unspecified value, and no fault.
template <typename T>
T Divide(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) return -a;
  return a / b;
}

template <typename T>
T LowBits(uint32_t count) {
  return count >= kWidth<T> ? static_cast<T>(-1) : static_cast<T>((Unsigned<T>{1} << count) - 1);
}

template <typename T>
T ShiftLeft(T a, uint32_t count) {
  return count >= kWidth<T> ? 0 : static_cast<T>(static_cast<Unsigned<T>>(a) << count);
}

template <typename T>
T ShiftRight(T a, uint32_t count) {
  if (std::is_signed_v<T>) return a >> std::min(count, kWidth<T> - 1);
  return count >= kWidth<T> ? 0 : a >> count;
}

template <typename T>
T ExtractField(T a, uint32_t position, uint32_t length) {
  length &= 0xff;
  const T field = ShiftRight(a, position & 0xff);
  const bool negative = std::is_signed_v<T> && length != 0 && (ShiftRight(field, length - 1) & 1);
  return negative ? field | ~LowBits<T>(length) : field & LowBits<T>(length);
}

Handler Extract(Type type) {
  return ForInteger(type, LANEWISE([](T a, uint32_t position, uint32_t length) {
                      return ExtractField(a, position, length);
                    }));
}

Handler Insert(Type type) {
  return ForCell(type, LANEWISE([](T a, T b, uint32_t position, uint32_t length) -> T {
                   const T field = ShiftLeft(LowBits<T>(length & 0xff), position & 0xff);
                   return (b & ~field) | (ShiftLeft(a, position & 0xff) & field);
                 }));
}

uint32_t Permute(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t selector = selectors >> (4 * i);
    const uint32_t byte = ((selector & 4 ? b : a) >> (8 * (selector & 3))) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << (8 * i);
  }
  return result;
}

uint32_t LookUp(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int i = 0; i < 8; ++i) {
    result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -((table >> i) & 1);
  }
  return result;
}

template <typename T>
T ReverseBits(T a) {
  T result = 0;
  for (uint32_t i = 0; i < kWidth<T>; ++i) result = (result << 1) | ((a >> i) & 1);
  return result;
}

int32_t SaturateToInt(int64_t value) { return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX); }

// Adds or subtracts with the carry flag, as the opcode's "c" and the .cc modifier ask.
void EmitCarrying(Decoder& d, Type type, bool subtract, bool carry_in, bool carry_out, Register a,
                  Register b) {
  const Register carry = carry_in ? kCarry : kFalse;
  const Register next = d.Compute(
      subtract ? ForCell(type, LANEWISE([](T a, T b, bool c) { return c ? a <= b : a < b; }))
               : ForCell(type, LANEWISE([](T a, T b, bool c) { return c ? a >= ~b : a > ~b; })),
      {a, b, carry});
  d.Emit(subtract ? ForCell(type, LANEWISE([](T a, T b, bool c) -> T { return a - b - c; }))
                  : ForCell(type, LANEWISE([](T a, T b, bool c) -> T { return a + b + c; })),
         {d.Out(0, type), a, b, carry});
  if (carry_out) d.EmitMove(kCarry, next, kPred);
}

void DecodeAdd(Decoder& d, Type type) {
  const bool subtract = d.opcode().starts_with("sub"), carry_in = d.opcode().ends_with('c');
  if (const bool carry_out = d.Take("cc"); carry_in || carry_out) {
    EmitCarrying(d, type, subtract, carry_in, carry_out, d.In(1, type), d.In(2, type));
  } else if (d.Take("sat")) {
    d.EmitSimple(subtract
                     ? Lanewise([](int32_t a, int32_t b) { return SaturateToInt(int64_t{a} - b); })
                     : Lanewise([](int32_t a, int32_t b) { return SaturateToInt(int64_t{a} + b); }),
                 type, {type, type});
  } else {
    d.EmitSimple(subtract ? ForCell(type, LANEWISE([](T a, T b) { return a - b; })) : Add(type),
                 type, {type, type});
  }
}

void DecodeMultiply(Decoder& d, Type type) {
  const bool carry_in = d.opcode() == "madc", carry_out = d.Take("cc");
  Type result = type;
  Handler multiply = nullptr;
  if (d.opcode().ends_with("24")) {
    if (!d.Take("lo")) d.Refuse();
    multiply = ForInteger(type, LANEWISE([](T a, T b) -> T {
                            return ExtractField(a, 0, 24) * ExtractField(b, 0, 24);
                          }));
  } else if (d.Take("lo")) {
    if (d.opcode() == "mad" && !carry_out) {
      return d.EmitSimple(MultiplyAdd(type), type, {type, type, type});
    }
    multiply = ForCell(type, LANEWISE([](T a, T b) { return a * b; }));
  } else if (d.Take("hi")) {
    multiply =
        ForInteger(type, LANEWISE([](T a, T b) -> T { return (Wide<T>{a} * b) >> kWidth<T>; }));
  } else if (type.bits < 64 && d.Take("wide")) {
    result.bits *= 2;
    multiply = ForInteger(
        type, LANEWISE([](T a, T b) -> Cell<std::array<T, 2>> { return Wide<T>{a} * b; }));
  }
  const Register a = d.In(1, type), b = d.In(2, type);
  if (d.opcode().starts_with("mul")) {
    d.Emit(multiply, {d.Out(0, result), a, b});
    return;
  }
  const Register product = d.Compute(multiply, {a, b}), c = d.In(3, result);
  if (carry_in || carry_out) return EmitCarrying(d, result, false, carry_in, carry_out, product, c);
  d.Emit(Add(result), {d.Out(0, result), product, c});
}

// Compares two operands into a predicate.
void EmitComparison(Decoder& d, Handler compare, Register to, Type type, bool flush, bool high) {
  Register a = d.FlushedIn(1, type, flush), b = d.FlushedIn(2, type, flush);
  if (type.is_half()) {
    a = WidenHalf(d, a, type, high);
    b = WidenHalf(d, b, type, high);
  }
  d.Emit(compare, {to, a, b});
}

Handler TakeComparison(Decoder& d, Type type) {
  if (!type.is_integer()) return TakeFloatComparison(d, type.is_half() ? kF32 : type);
  const auto take = [&](const char* name, const char* unsigned_name) {
    return d.Take(name) || d.Take(unsigned_name);
  };
  if (take("lt", "lo")) return ForInteger(type, LANEWISE([](T a, T b) { return a < b; }));
  if (take("le", "ls")) return ForInteger(type, LANEWISE([](T a, T b) { return a <= b; }));
  if (take("gt", "hi")) return ForInteger(type, LANEWISE([](T a, T b) { return a > b; }));
  if (take("ge", "hs")) return ForInteger(type, LANEWISE([](T a, T b) { return a >= b; }));
  if (d.Take("eq")) return ForInteger(type, LANEWISE([](T a, T b) { return a == b; }));
  return d.Take("ne") ? ForInteger(type, LANEWISE([](T a, T b) { return a != b; })) : nullptr;
}

// setp writes predicates. set writes all ones, or 1.0 if its result is a float.
void DecodeCompare(Decoder& d, Type first_type) {
  const bool is_setp = d.opcode() == "setp";
  const Type type = is_setp ? first_type : d.TakeType();
  const bool flush = d.Take("ftz"), paired = type.is_half() && type.bits == 32;
  const Handler compare = TakeComparison(d, type);
  const auto logic =
      d.TakeMatch<Handler>({{"and", And(kPred)}, {"or", Or(kPred)}, {"xor", Xor(kPred)}});
  const Operand& destination = d.operand(0);
  if (is_setp && logic == nullptr && destination.kind != Operand::kPair) {
    return EmitComparison(d, compare, d.Out(0, kPred), type, flush, false);
  }
  const Register p = d.Temporary(), q = d.Temporary();
  EmitComparison(d, compare, p, type, flush, false);
  if (paired) {
    EmitComparison(d, compare, q, type, flush, true);
  } else {
    d.Emit(Not(kPred), {q, p});
  }
  if (logic != nullptr) {
    for (Register s : {p, q}) d.Emit(logic, {s, s, d.In(3, kPred)});
  }
  if (is_setp) {
    const bool both = destination.kind == Operand::kPair;
    d.EmitMove(d.Out(both ? destination.parts[0] : destination, kPred), p, kPred);
    if (both) d.EmitMove(d.Out(destination.parts[1], kPred), q, kPred);
    return;
  }
  const uint32_t truth = first_type == kF32                 ? 0x3f800000
                         : first_type.kind == Type::kHalf   ? 0x3c00
                         : first_type.kind == Type::kBfloat ? 0x3f80
                         : paired                           ? 0xffff
                                                            : 0xffffffff;
  d.Emit(Lanewise([](uint32_t low, uint32_t high, bool p, bool q) {
           return (p ? low : 0) | (q ? high : 0);
         }),
         {d.Out(0, first_type), d.Constant(truth, kB32), d.Constant(paired ? truth << 16 : 0, kB32),
          p, q});
}

// A move may also pack several registers into one, or unpack one.
void DecodeMove(Decoder& d, Type type) {
  const Operand &to = d.operand(0), &from = d.operand(1);
  if (to.kind != Operand::kVector && from.kind != Operand::kVector) {
    return d.EmitMove(d.Out(to, type), d.In(from, type), type);
  }
  const auto& parts = to.kind == Operand::kVector ? to.parts : from.parts;
  if (parts.empty()) d.Refuse();
  const Type part{Type::kBits, static_cast<uint8_t>(type.bits / parts.size())};
  if (to.kind == Operand::kVector) {
    const Register whole = d.In(from, type);
    for (size_t i = 0; i < parts.size(); ++i) {
      d.Emit(ForCell(type, LANEWISE([](T a, uint32_t shift) -> uint32_t { return a >> shift; })),
             {d.Out(parts[i], part), whole, d.Constant(i * part.bits, kB32)});
    }
    return;
  }
  if (part.bits == 32 && parts.size() == 2) {
    d.Emit(Lanewise([](uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }),
           {d.Out(to, type), d.In(parts[0], part), d.In(parts[1], part)});
    return;
  }
  Register whole = d.Constant(0, type);
  for (size_t i = parts.size(); i-- > 0;) {
    const Register next = i == 0 ? d.Out(to, type) : d.Temporary();
    d.Emit(ForCell(type, LANEWISE([](T high, uint32_t low, uint32_t bits) -> T {
                     return ShiftLeft(high, bits) | (low & LowBits<uint32_t>(bits));
                   })),
           {next, whole, d.In(parts[i], part), d.Constant(part.bits, kB32)});
    whole = next;
  }
}

void DecodeFunnelShift(Decoder& d, Type type) {
  const bool left = d.TakeOneOf({"l", "r"}) == 0;
  const Register count = d.Compute(d.TakeOneOf({"clamp", "wrap"}) == 0
                                       ? Lanewise([](uint32_t n) { return std::min(n, 32u); })
                                       : Lanewise([](uint32_t n) { return n & 31; }),
                                   {d.In(3, type)});
  d.Emit(left ? Lanewise([](uint32_t a, uint32_t b, uint32_t n) {
           return ShiftLeft(b, n) | ShiftRight(a, 32 - n);
         })
              : Lanewise([](uint32_t a, uint32_t b, uint32_t n) {
                  return ShiftLeft(b, 32 - n) | ShiftRight(a, n);
                }),
         {d.Out(0, type), d.In(1, type), d.In(2, type), count});
}

template <typename T, typename F>
Handler Pairwise(F) {
  return Lanewise([](uint32_t a, uint32_t b) {
    const uint16_t low = F{}(static_cast<T>(a), static_cast<T>(b));
    const uint16_t high = F{}(static_cast<T>(a >> 16), static_cast<T>(b >> 16));
    return uint32_t{high} << 16 | low;
  });
}

// Two 16-bit integers in one register, from sm_90 on.
template <typename T>
Handler PairOperation(std::string_view op) {
  if (op == "add") return Pairwise<T>([](T a, T b) { return a + b; });
  if (op == "min") return Pairwise<T>([](T a, T b) { return std::min(a, b); });
  return op == "max" ? Pairwise<T>([](T a, T b) { return std::max(a, b); }) : nullptr;
}

// dp4a multiplies bytes by bytes, and dp2a multiplies halves by the low or high two bytes.
void DecodeDotProduct(Decoder& d, Type a_type) {
  const Type b_type = d.TakeType();
  const int count = d.opcode() == "dp4a" ? 4 : 2, first = d.TakeOneOf({"lo", "hi"}) == 1 ? 2 : 0;
  const auto field = [&](int operand, Type type, int index, int bits) {
    return d.Compute(Extract(type),
                     {d.In(operand, type), d.Constant(index * bits, kB32), d.Constant(bits, kB32)});
  };
  Register sum = d.In(3, kB32);
  for (int i = 0; i < count; ++i) {
    sum = d.Compute(MultiplyAdd(kB32),
                    {field(1, a_type, i, 32 / count), field(2, b_type, first + i, 8), sum});
  }
  d.EmitMove(d.Out(0, kB32), sum, kB32);
}

// The instructions that are one handler and have no modifier but their type.
bool DecodePlain(Decoder& d, Type t) {
  using U = uint32_t;
  struct Row {
    std::string_view opcode;
    Type result;
    std::initializer_list<Type> sources;
    Handler handler;
  };
  const Row table[] = {
      {"and", t, {t, t}, And(t)},
      {"or", t, {t, t}, Or(t)},
      {"xor", t, {t, t}, Xor(t)},
      {"not", t, {t}, Not(t)},
      {"cnot", t, {t}, ForInteger(t, LANEWISE([](T a) -> T { return a == 0; }))},
      {"neg", t, {t}, ForCell(t, LANEWISE([](T a) { return -a; }))},
      {"abs", t, {t}, ForInteger(t, LANEWISE([](T a) -> T { return a < 0 ? -a : a; }))},
      {"min", t, {t, t}, ForInteger(t, LANEWISE([](T a, T b) { return a < b ? a : b; }))},
      {"max", t, {t, t}, ForInteger(t, LANEWISE([](T a, T b) { return a > b ? a : b; }))},
      {"div", t, {t, t}, ForInteger(t, LANEWISE([](T a, T b) { return Divide(a, b); }))},
      {"rem", t, {t, t}, ForInteger(t, LANEWISE([](T a, T b) -> T {
                                      return b == 0 ? -1 : a - Divide(a, b) * b;
                                    }))},
      {"sad", t, {t, t, t}, ForInteger(t, LANEWISE([](T a, T b, T c) -> T {
                                         return c + (a < b ? b - a : a - b);
                                       }))},
      {"shl", t, {t, kB32}, ForCell(t, LANEWISE([](T a, U n) { return ShiftLeft(a, n); }))},
      {"shr", t, {t, kB32}, ForInteger(t, LANEWISE([](T a, U n) { return ShiftRight(a, n); }))},
      {"bfe", t, {t, kB32, kB32}, Extract(t)},
      {"bfi", t, {t, t, kB32, kB32}, Insert(t)},
      {"prmt", t, {t, t, t}, Lanewise([](U a, U b, U c) { return Permute(a, b, c); })},
      {"lop3", t, {t, t, t, t}, Lanewise([](U a, U b, U c, U lut) {
         return LookUp(a, b, c, lut);
       })},
      {"brev", t, {t}, ForCell(t, LANEWISE([](T a) { return ReverseBits(a); }))},
      {"popc", kB32, {t}, ForCell(t, LANEWISE([](T a) { return std::popcount(a); }))},
      {"clz", kB32, {t}, ForCell(t, LANEWISE([](T a) { return std::countl_zero(a); }))}};
  for (const auto& [opcode, result, sources, handler] : table) {
    if (opcode != d.opcode()) continue;
    d.EmitSimple(handler, result, sources);
    return true;
  }
  return false;
}

}  // namespace

bool DecodeInteger(Decoder& d) {
  const std::string_view op = d.opcode();
  if (const int pair = d.TakeOneOf({"s16x2", "u16x2"}); pair >= 0) {
    d.EmitSimple(pair == 0 ? PairOperation<int16_t>(op) : PairOperation<uint16_t>(op), kB32,
                 {kB32, kB32});
    return true;
  }
  const Type type = d.TakeType();
  if (op == "mov") {
    DecodeMove(d, type);
  } else if (op == "setp" || op == "set") {
    DecodeCompare(d, type);
  } else if (op == "selp") {
    d.EmitSimple(Select(type), type, {type, type, kPred});
  } else if (op == "slct") {
    const Type test = d.TakeType();
    const Register chosen = d.Compute(test == kF32 ? Lanewise([](float c) { return c >= 0; })
                                                   : Lanewise([](int32_t c) { return c >= 0; }),
                                      {d.In(3, test)});
    d.Emit(Select(type), {d.Out(0, type), d.In(1, type), d.In(2, type), chosen});
  } else if (!type.is_integer() && type != kPred) {
    return false;
  } else if (op == "add" || op == "sub" || op == "addc" || op == "subc") {
    DecodeAdd(d, type);
  } else if (op == "mul" || op == "mad" || op == "madc" || op == "mul24" || op == "mad24") {
    DecodeMultiply(d, type);
  } else if (op == "dp4a" || op == "dp2a") {
    DecodeDotProduct(d, type);
  } else if (op == "shf") {
    DecodeFunnelShift(d, type);
  } else if (op == "bmsk" && d.Take("clamp")) {
    d.EmitSimple(Lanewise([](uint32_t position, uint32_t length) {
                   return ShiftLeft(LowBits<uint32_t>(length), position);
                 }),
                 type, {type, type});
  } else if (op == "bfind") {
    d.Emit(ForInteger(type, LANEWISE([](T a, bool as_shift) -> uint32_t {
                        const uint32_t zeros = std::countl_zero<Unsigned<T>>(a < 0 ? ~a : a);
                        return as_shift && zeros < kWidth<T> ? zeros : kWidth<T> - 1 - zeros;
                      })),
           {d.Out(0, kB32), d.In(1, type), d.Constant(d.Take("shiftamt"), kPred)});
  } else {
    return DecodePlain(d, type);
  }
  return true;
}

}  // namespace crossfuse::cudasim
