// The functions that are the same in every dialect, unless it has a faster one.
#include <cstddef>

#include "absl/strings/str_replace.h"
#include "c/library.h"
#include "c/printer.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse::c {
namespace {

using enum Intrinsic;

// In these bodies $T is the type, $U its unsigned working type, and $B its width.
struct Generic {
  std::variant<Intrinsic, Op> id;
  TypeClass types;
  absl::string_view body;
};

constexpr Generic kGeneric[] = {
    {Op::kMin, TypeClass::kAny, "return ((a < b) | (a != a)) ? a : b;"},
    {Op::kMax, TypeClass::kAny, "return ((a > b) | (a != a)) ? a : b;"},
    {Op::kDiv, TypeClass::kInteger, R"(
  if (b == 0) return 0;
  return (i64)b == -1 ? ($T)(0 - ($U)a) : ($T)(a / b);)"},
    {Op::kRem, TypeClass::kInteger, "return b == 0 || (i64)b == -1 ? 0 : ($T)(a % b);"},
    {Op::kPow, TypeClass::kInteger, R"(
  if ((i64)b < 0) return (i64)a == -1 ? ((b & 1) ? a : 1) : a == 1;
  $U result = 1, base = ($U)a;
  for ($U rest = ($U)b; rest != 0; rest >>= 1, base *= base) {
    if (rest & 1) result *= base;
  }
  return ($T)result;)"},
    {Op::kShl, TypeClass::kInteger, "return ($U)b < $B ? ($T)(($U)a << b) : 0;"},
    {Op::kShr, TypeClass::kInteger, "return ($U)b < $B ? ($T)(a >> b) : -((i64)a < 0);"},
    {kToI32, TypeClass::kFloat, R"(
  if (x >= 0x1p31f) return 0x7fffffff;
  return x > -0x1p31f ? (i32)x : x != x ? 0 : (i32)0x80000000u;)"},
    {kToI64, TypeClass::kFloat, R"(
  if (x >= 0x1p63f) return 0x7fffffffffffffff;
  return x > -0x1p63f ? (i64)x : x != x ? 0 : (i64)0x8000000000000000u;)"},
    {kRoughReciprocal, TypeClass::kFloat, "return 1 / x;"},
};

static_assert(sizeof(xf_check) == 24 && offsetof(xf_check, value) == 8 &&
                  offsetof(xf_check, message) == 16 && XF_MESSAGE_VALUE == 1 &&
                  XF_MESSAGE_SIZE == 2,
              "kReportBody has these numbers");

// `failed` is twice the check's number, plus its fault word. Records are in host memory, where not
// every device has atomics. They need none, since all threads that write to one write the same
// size, and any one's value will do.
constexpr char kReportBody[] = R"(
  static u32 stopping;
  static char text[1024];
  if (checks == 0) { faults[failed % 2] = 1; return; }
  volatile i64* const check = checks + failed / 2 * 3;
  const i64 message = check[2];
  if (message != 0 && xf_compare_swap_u32(&stopping, 0, 1) != 0) return;
  check[1] = value;
  check[0] = (i64)size;
  if (message == 0) return;
  u32 length = 0;
  XF_NO_UNROLL
  for (volatile char* next = (volatile char*)check + message; length < 1000; ++next) {
    const char c = *next;
    if (c == 0) break;
    if (c != 1 && c != 2) { text[length++] = c; continue; }
    u64 number = c == 1 ? (u64)value : size;
    if ((i64)number < 0) { text[length++] = '-'; number = 0 - number; }
    XF_NO_UNROLL
    for (u64 rest = number; ++length, rest >= 10;) rest /= 10;
    u32 digit = length;
    XF_NO_UNROLL
    do text[--digit] = (char)('0' + number % 10); while ((number /= 10) != 0);
  }
  xf_abort(text);)";

}  // namespace

std::vector<Definition> PortableDefinitions() {
  // clang-format off
  std::vector<Definition> all = {
      {{kWidenBF16}, "return xf_from_bits_f32((u32)x << 16);", {{kFromBits, DType::kF32}}},
      {{kNarrowBF16}, R"(
  const u32 bits = xf_bits_f32(x);
  return x != x ? 0x7fff : (u16)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);)",
       {{kToBits, DType::kF32}}},
      {{kNarrowPair, DType::kF16},
       "return (u32)xf_narrow_f16(low) | (u32)xf_narrow_f16(high) << 16;", {{kNarrowF16}}},
      {{kNarrowPair, DType::kBF16},
       "return (u32)xf_narrow_bf16(low) | (u32)xf_narrow_bf16(high) << 16;", {{kNarrowBF16}}},
      {{kPrefetch}, "(void)p;"},
      {{kPeek32}, "return *(XF_GLOBAL volatile u32*)p;"},
      {{kPeek64}, "return *(XF_GLOBAL volatile u64*)p;"},
      {{kWords2}, "u32x2 v; v.x = x; v.y = y; return v;"},
      {{kWords4}, "u32x4 v; v.x = x; v.y = y; v.z = z; v.w = w; return v;"},
      {{kRealign}, R"(
  u32 a = low.x, b = low.y, c = low.z, d = low.w, e = high.x, f = high.y;
  if (bytes & 8) { a = c; b = d; c = e; d = f; e = high.z; f = high.w; }
  if (bytes & 4) { a = b; b = c; c = d; d = e; e = f; }
  const u32 bits = bytes % 4 * 8;
  return xf_words4((u32)(((u64)b << 32 | a) >> bits), (u32)(((u64)c << 32 | b) >> bits),
                   (u32)(((u64)d << 32 | c) >> bits), (u32)(((u64)e << 32 | d) >> bits));)",
       {{kWords4}}},
      {{kPhiloxBlock}, R"(
  const u64 block = (u64)position >> 2;
  u32 key0 = (u32)seed, key1 = (u32)((u64)seed >> 32);
  u32x4 c = xf_words4((u32)block, (u32)(block >> 32), 0, 0);
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9u, key1 += 0xbb67ae85u) {
    c = xf_words4(xf_mulhi_u32(0xcd9e8d57u, c.z) ^ c.y ^ key0, 0xcd9e8d57u * c.z,
                  xf_mulhi_u32(0xd2511f53u, c.x) ^ c.w ^ key1, 0xd2511f53u * c.x);
  }
  return c;)", {{kWords4}, {kMulHigh32}}},
      {{Op::kPhilox, DType::kI64}, R"(
  const u32x4 c = xf_philox_block(a, b);
  return (i32)((b & 2) ? ((b & 1) ? c.w : c.z) : ((b & 1) ? c.y : c.x));)", {{kPhiloxBlock}}},
      {{kReport}, kReportBody, {{kCompareSwap32}, {kAbort}}},
  };
  // clang-format on
  for (const Generic& generic : kGeneric) {
    for (DType dtype : kAllDTypes) {
      if (ComputeType(dtype) != dtype || !Accepts(generic.types, dtype)) continue;
      all.push_back({{generic.id, dtype},
                     absl::StrReplaceAll(generic.body, {{"$T", ToString(TypeOf(dtype))},
                                                        {"$U", ToString(BitsTypeOf(dtype))},
                                                        {"$B", absl::StrCat(BitWidth(dtype))}})});
    }
  }
  return all;
}

}  // namespace crossfuse::c
