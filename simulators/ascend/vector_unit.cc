// The vector instructions, with the types and limits that the vendor publishes for the 910B.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <limits>

#include "core.h"
#include "crossfuse/simulator/half.h"

namespace crossfuse::ascendsim {
namespace {

using simulator::Bfloat;
using simulator::Half;

// In the order of kernel_operator.inc.
enum Rounding { kNone, kNearest, kFloor, kCeil, kTrunc };
enum Comparison { kLt, kGt, kEq, kLe, kGe, kNe };

constexpr int Set(std::initializer_list<int> members) {
  int set = 0;
  for (const int member : members) set |= 1 << member;
  return set;
}
constexpr int kFloats = Set({sim_f16, sim_f32});
constexpr int kArithmetic = kFloats | Set({sim_i16, sim_i32});
constexpr int kShorts = Set({sim_i16, sim_u16});
constexpr int kShifted = kShorts | Set({sim_i32, sim_u32});
constexpr int kMoved = kShifted | kFloats | Set({sim_bf16});

struct Rule {
  const char* name;
  int types;
};
// In the order of sim_op.
constexpr Rule kRules[] = {{"Add", kArithmetic},
                           {"Sub", kArithmetic},
                           {"Mul", kArithmetic},
                           {"Div", kFloats},
                           {"Min", kArithmetic},
                           {"Max", kArithmetic},
                           {"And", kShorts},
                           {"Or", kShorts},
                           {"Not", kShorts},
                           {"ShiftLeft", kShifted},
                           {"ShiftRight", kShifted},
                           {"Exp", kFloats},
                           {"Ln", kFloats},
                           {"Sqrt", kFloats},
                           {"Duplicate", kMoved},
                           {"DataCopy", ~0},
                           {"Cast", ~0},
                           {"Compare", kFloats | Set({sim_i32})},
                           {"Select", kFloats},
                           {"Gather", kMoved}};

struct Conversion {
  int from, to, roundings;
};
constexpr int kExact = Set({kNone}), kRounded = Set({kNearest, kFloor, kCeil, kTrunc});
// Of the roundings to a narrower float, only that to nearest is modelled.
constexpr int kToNearest = Set({kNone, kNearest});
constexpr Conversion kConversions[] = {{sim_i8, sim_f16, kExact},
                                       {sim_u8, sim_f16, kExact},
                                       {sim_i16, sim_f32, kExact},
                                       {sim_f16, sim_i8, kRounded},
                                       {sim_f16, sim_u8, kRounded},
                                       {sim_f16, sim_i32, kRounded},
                                       {sim_f16, sim_f32, kExact},
                                       {sim_bf16, sim_f32, kExact},
                                       {sim_i32, sim_i16, kExact},
                                       {sim_i32, sim_f32, kToNearest},
                                       {sim_i32, sim_i64, kExact},
                                       {sim_f32, sim_f16, kToNearest},
                                       {sim_f32, sim_bf16, Set({kNearest})},
                                       {sim_f32, sim_i32, kRounded},
                                       {sim_f32, sim_f32, kRounded},
                                       {sim_f32, sim_i64, kRounded},
                                       {sim_i64, sim_f32, Set({kNearest})}};

template <typename T>
T Get(const char* elements, size_t i) {
  T x;
  std::memcpy(&x, elements + i * sizeof(T), sizeof(T));
  return x;
}
template <typename T>
void Put(char* elements, size_t i, T x) {
  std::memcpy(elements + i * sizeof(T), &x, sizeof(T));
}

template <typename T>
T Saturate(double x) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(x)) return 0;
  if (x >= static_cast<double>(Limits::max())) return Limits::max();
  return x <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<T>(x);
}

// Exact, but that an int64_t becomes the nearest float, which is all that it converts to.
double Decode(int type, const char* elements, size_t i) {
  switch (type) {
    case sim_i8: return Get<int8_t>(elements, i);
    case sim_u8: return Get<uint8_t>(elements, i);
    case sim_i16: return Get<int16_t>(elements, i);
    case sim_i32: return Get<int32_t>(elements, i);
    case sim_i64: return static_cast<float>(Get<int64_t>(elements, i));
    case sim_f16: return Half::Widen(Get<uint16_t>(elements, i));
    case sim_bf16: return Bfloat::Widen(Get<uint16_t>(elements, i));
    default: return Get<float>(elements, i);
  }
}

void Encode(int type, char* elements, size_t i, double x) {
  switch (type) {
    case sim_i8: return Put(elements, i, Saturate<int8_t>(x));
    case sim_u8: return Put(elements, i, Saturate<uint8_t>(x));
    case sim_i16: return Put(elements, i, Saturate<int16_t>(x));
    case sim_i32: return Put(elements, i, Saturate<int32_t>(x));
    case sim_i64: return Put(elements, i, Saturate<int64_t>(x));
    case sim_f16: return Put(elements, i, Half::Nearest(static_cast<float>(x)));
    case sim_bf16: return Put(elements, i, Bfloat::Nearest(static_cast<float>(x)));
    default: return Put(elements, i, static_cast<float>(x));
  }
}

float Least(float a, float b) { return a < b || std::isnan(a) ? a : b; }
float Greatest(float a, float b) { return a > b || std::isnan(a) ? a : b; }

// The operands of one instruction. `b` is one element if `b_step` is 0.
struct Vectors {
  char* to;
  const char *a, *b;
  size_t b_step, count;

  template <typename T, typename Function>
  void Map(Function f) const {
    const Vectors v = *this;  // Stores through char* could otherwise change the members.
    if (v.b_step == 0) {
      const T y = Get<T>(v.b, 0);
      for (size_t i = 0; i < v.count; ++i) Put<T>(v.to, i, f(Get<T>(v.a, i), y));
    } else {
      for (size_t i = 0; i < v.count; ++i) Put<T>(v.to, i, f(Get<T>(v.a, i), Get<T>(v.b, i)));
    }
  }
};

void OnFloats(int op, const Vectors& v) {
  switch (op) {
    case sim_add: return v.Map<float>([](float x, float y) { return x + y; });
    case sim_sub: return v.Map<float>([](float x, float y) { return x - y; });
    case sim_mul: return v.Map<float>([](float x, float y) { return x * y; });
    case sim_div: return v.Map<float>([](float x, float y) { return x / y; });
    case sim_min: return v.Map<float>(Least);
    case sim_max: return v.Map<float>(Greatest);
    case sim_exp: return v.Map<float>([](float x, float) { return std::exp(x); });
    case sim_ln: return v.Map<float>([](float x, float) { return std::log(x); });
    default: return v.Map<float>([](float x, float) { return std::sqrt(x); });
  }
}

void OnWords(int op, bool is_signed, const Vectors& v) {
  using U = uint32_t;
  switch (op) {
    case sim_add: return v.Map<U>([](U x, U y) { return x + y; });
    case sim_sub: return v.Map<U>([](U x, U y) { return x - y; });
    case sim_mul: return v.Map<U>([](U x, U y) { return x * y; });
    case sim_min: return v.Map<int32_t>([](int32_t x, int32_t y) { return std::min(x, y); });
    case sim_max: return v.Map<int32_t>([](int32_t x, int32_t y) { return std::max(x, y); });
    default: break;
  }
  if (Get<U>(v.b, 0) > 32) Violation("a shift by %u is outside 0 to 32", Get<U>(v.b, 0));
  if (op == sim_shift_left) return v.Map<U>([](uint64_t x, U y) { return x << y; });
  if (is_signed) return v.Map<int32_t>([](int64_t x, int32_t y) { return x >> y; });
  v.Map<U>([](uint64_t x, U y) { return x >> y; });
}

void Convert(int from, int to, int rounding, const Vectors& v) {
  if (std::ranges::none_of(kConversions, [&](const Conversion& c) {
        return c.from == from && c.to == to && (c.roundings >> rounding & 1);
      })) {
    Violation("Cast does not take %s to %s with that rounding", kTypes[from].name, kTypes[to].name);
  }
  const bool whole = kTypes[to].is_integer || to == from;
  for (size_t i = 0; i < v.count; ++i) {
    double x = Decode(from, v.a, i);
    if (whole) {
      x = rounding == kFloor   ? std::floor(x)
          : rounding == kCeil  ? std::ceil(x)
          : rounding == kTrunc ? std::trunc(x)
                               : std::rint(x);
      x += 0.0;  // The vendor notes that -0 becomes +0.
    }
    Encode(to, v.to, i, x);
  }
}

void Compare(int type, int mode, const Vectors& v) {
  if (type == sim_i32 && mode != kEq) Violation("Compare takes int32_t only for equality");
  std::memset(v.to, 0, v.count / 8);
  for (size_t i = 0; i < v.count; ++i) {
    const double x = Decode(type, v.a, i), y = Decode(type, v.b, i * v.b_step);
    const int holds = (x < y) << kLt | (x > y) << kGt | (x == y) << kEq | (x <= y) << kLe |
                      (x >= y) << kGe | (x != y) << kNe;
    v.to[i / 8] = static_cast<char>(v.to[i / 8] | (holds >> mode & 1) << i % 8);
  }
}

template <typename T>
void Select(const char* mask, const Vectors& v) {
  for (size_t i = 0; i < v.count; ++i) {
    Put(v.to, i, mask[i / 8] >> i % 8 & 1 ? Get<T>(v.a, i) : Get<T>(v.b, i * v.b_step));
  }
}

template <typename T>
void Gather(Core& core, sim_operand to, sim_operand from, uint32_t base, const Vectors& v) {
  if (v.count * sizeof(T) / 256 > 255) Violation("Gather has more than 255 repeats");
  for (size_t i = 0; i < v.count; ++i) {
    const size_t offset = size_t{base} + Get<uint32_t>(v.b, i), address = from.address + offset;
    if (offset % sizeof(T) != 0)
      Violation("Gather has the offset %zu, which splits an element", offset);
    if (address - to.address < v.count * sizeof(T)) Violation("Gather reads its own result");
    core.Read(address, sizeof(T));
    Put(v.to, i, Get<T>(v.a + offset, 0));
  }
}

}  // namespace
}  // namespace crossfuse::ascendsim

using namespace crossfuse::ascendsim;

void __sim_vector(int op, sim_operand to, sim_operand a, sim_operand b, sim_operand c, int mode,
                  int count) {
  Core& core = Core::Running();
  const auto [name, types] = kRules[op];
  const int type = op == sim_duplicate ? to.type : a.type, size = kTypes[type].size;
  core.Issue(sim_vector, name);
  if (!(types >> type & 1)) Violation("%s does not take %s", name, kTypes[type].name);
  if (count < 0) Violation("%s has the count %d", name, count);
  // Hardware would silently leave out the last elements.
  if (const int unit = op == sim_compare ? 256
                       : op == sim_copy  ? kBlock
                                         : 1;
      count * size % unit != 0) {
    Violation("%s has %d bytes, which is not a multiple of %d", name, count * size, unit);
  }
  const size_t n = count, to_bytes = op == sim_compare ? n / 8 : n * kTypes[to.type].size;
  const auto source = [&](const sim_operand& x, size_t bytes) -> const char* {
    if (x.type < 0) return reinterpret_cast<const char*>(&x.address);
    const char* const start = core.Operand(x, bytes);
    const bool same = x.address == to.address && bytes == to_bytes;
    if (!same && x.address < to.address + to_bytes && to.address < x.address + bytes) {
      Violation("%s has an operand that partly overlaps its result", name);
    }
    core.Read(x.address, bytes);
    return start;
  };
  const Vectors v{.to = core.Operand(to, to_bytes),
                  .a = op == sim_gather ? core.Operand(a, 0) : source(a, n * size),
                  .b = source(b, b.type < 0 ? 0 : n * kTypes[b.type].size),
                  .b_step = b.type < 0 ? 0u : 1u,
                  .count = n};
  switch (op) {
    case sim_and: v.Map<uint16_t>([](uint16_t x, uint16_t y) { return x & y; }); break;
    case sim_or: v.Map<uint16_t>([](uint16_t x, uint16_t y) { return x | y; }); break;
    case sim_not: v.Map<uint16_t>([](uint16_t x, uint16_t) { return ~x; }); break;
    case sim_copy: std::memmove(v.to, v.a, to_bytes); break;
    case sim_cast: Convert(type, to.type, mode, v); break;
    case sim_compare: Compare(type, mode, v); break;
    case sim_duplicate:
      for (size_t i = 0; i < n; ++i) {
        size == 2 ? Put(v.to, i, Get<uint16_t>(v.b, 0)) : Put(v.to, i, b.address);
      }
      break;
    case sim_select:
      if (mode != (b.type < 0 ? 1 : 2)) Violation("Select's mode does not fit its operands");
      (size == 2 ? Select<uint16_t> : Select<uint32_t>)(source(c, (n + 7) / 8), v);
      core.ClobberReserved();
      break;
    case sim_gather: (size == 2 ? Gather<uint16_t> : Gather<uint32_t>)(core, to, a, mode, v); break;
    default:
      if (size != 4) Violation("%s of %s is not modelled", name, kTypes[type].name);
      type == sim_f32 ? OnFloats(op, v) : OnWords(op, type == sim_i32, v);
  }
  core.Write(to.address, to_bytes);
}

void __sim_reduce(int op, sim_operand to, sim_operand a, int lanes, int repeats, int to_step,
                  int block_step, int repeat_step, int order) {
  Core& core = Core::Running();
  core.Issue(sim_vector, "WholeReduce");
  if (!(kFloats >> a.type & 1)) Violation("WholeReduce does not take %s", kTypes[a.type].name);
  if (a.type != sim_f32 || to_step != 1 || block_step != 1 || (op != sim_add && order == 0)) {
    Violation("this form of WholeReduce is not modelled");
  }
  if (lanes < 1 || lanes > 64 || repeats < 1 || repeats > 255 || repeat_step < 0 ||
      repeat_step > 65535) {
    Violation("WholeReduce cannot take %d lanes, %d repeats and a stride of %d", lanes, repeats,
              repeat_step);
  }
  const size_t pitch = size_t{kBlock} * repeat_step, bytes = sizeof(float) * lanes;
  const char* const from = core.Operand(a, (repeats - 1) * pitch + bytes);
  char* const results = core.Operand(to, sizeof(float) * repeats, sizeof(float));
  for (int i = 0; i < repeats; ++i) {
    core.Read(a.address + i * pitch, bytes);
    float x[64];
    std::memcpy(x, from + i * pitch, bytes);
    for (int step = 1; step < lanes; step *= 2) {
      for (int j = 0; j + step < lanes; j += 2 * step) {
        x[j] = op == sim_add ? x[j] + x[j + step]
                             : (op == sim_min ? Least : Greatest)(x[j], x[j + step]);
      }
    }
    Put(results, i, x[0]);
  }
  core.Write(to.address, sizeof(float) * repeats);
}
