#include "simt/helpers.h"

#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"
#include "simt/checks.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {
namespace {

struct Portable {
  // A name that ends in _ stands for one function for each type: $N is the type's name, $T its C
  // type, $U its unsigned working type, and $B its width.
  absl::string_view name;
  absl::string_view text;
};

constexpr Portable kPortable[] = {
    {"xf_min_", "$T xf_min_$N($T a, $T b) { return ((a < b) | (a != a)) ? a : b; }"},
    {"xf_max_", "$T xf_max_$N($T a, $T b) { return ((a > b) | (a != a)) ? a : b; }"},
    {"xf_div_", R"($T xf_div_$N($T a, $T b) {
  if (b == 0) return 0;
  return (i64)b == -1 ? ($T)(0 - ($U)a) : ($T)(a / b);
})"},
    {"xf_rem_", "$T xf_rem_$N($T a, $T b) { return b == 0 || (i64)b == -1 ? 0 : ($T)(a % b); }"},
    {"xf_pow_", R"($T xf_pow_$N($T a, $T b) {
  if ((i64)b < 0) return (i64)a == -1 ? ((b & 1) ? a : 1) : a == 1;
  $U result = 1, base = ($U)a;
  for ($U rest = ($U)b; rest != 0; rest >>= 1, base *= base) {
    if (rest & 1) result *= base;
  }
  return ($T)result;
})"},
    {"xf_shl_", "$T xf_shl_$N($T a, $T b) { return ($U)b < $B ? ($T)(($U)a << b) : 0; }"},
    {"xf_shr_", "$T xf_shr_$N($T a, $T b) { return ($U)b < $B ? ($T)(a >> b) : -((i64)a < 0); }"},
    {"xf_to_i32_", R"(i32 xf_to_i32_$N($T x) {
  if (x >= 0x1p31f) return 0x7fffffff;
  return x > -0x1p31f ? (i32)x : x != x ? 0 : (i32)0x80000000u;
})"},
    {"xf_to_i64_", R"(i64 xf_to_i64_$N($T x) {
  if (x >= 0x1p63f) return 0x7fffffffffffffff;
  return x > -0x1p63f ? (i64)x : x != x ? 0 : (i64)0x8000000000000000u;
})"},
    // Of a count. It may be an ULP off, and the result for 0 is not used.
    {"xf_rough_reciprocal_", "$T xf_rough_reciprocal_$N($T x) { return 1 / x; }"},
    {"xf_widen_bf16", "f32 xf_widen_bf16(u16 x) { return xf_from_bits_f32((u32)x << 16); }"},
    {"xf_narrow_bf16", R"(u16 xf_narrow_bf16(f32 x) {
  const u32 bits = xf_bits_f32(x);
  return x != x ? 0x7fff : (u16)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
})"},
    {"xf_narrow_pair_", R"(u32 xf_narrow_pair_$N(f32 low, f32 high) {
  return (u32)xf_narrow_$N(low) | (u32)xf_narrow_$N(high) << 16;
})"},
    // A hint that the byte will soon be loaded.
    {"xf_prefetch", "void xf_prefetch(XF_GLOBAL const u8* p) { (void)p; }"},
    {"xf_words2", "u32x2 xf_words2(u32 x, u32 y) { u32x2 v; v.x = x; v.y = y; return v; }"},
    {"xf_words4", R"(u32x4 xf_words4(u32 x, u32 y, u32 z, u32 w) {
  u32x4 v; v.x = x; v.y = y; v.z = z; v.w = w;
  return v;
})"},
    // The 16 bytes that start so many bytes into `low`.
    {"xf_realign", R"(u32x4 xf_realign(u32x4 low, u32x4 high, u32 bytes) {
  u32 a = low.x, b = low.y, c = low.z, d = low.w, e = high.x, f = high.y;
  if (bytes & 8) { a = c; b = d; c = e; d = f; e = high.z; f = high.w; }
  if (bytes & 4) { a = b; b = c; c = d; d = e; e = f; }
  const u32 bits = bytes % 4 * 8;
  return xf_words4((u32)(((u64)b << 32 | a) >> bits), (u32)(((u64)c << 32 | b) >> bits),
                   (u32)(((u64)d << 32 | c) >> bits), (u32)(((u64)e << 32 | d) >> bits));
})"},
    {"xf_philox_block", R"(u32x4 xf_philox_block(i64 seed, i64 position) {
  const u64 block = (u64)position >> 2;
  u32 key0 = (u32)seed, key1 = (u32)((u64)seed >> 32);
  u32x4 c = xf_words4((u32)block, (u32)(block >> 32), 0, 0);
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9u, key1 += 0xbb67ae85u) {
    c = xf_words4(xf_mulhi_u32(0xcd9e8d57u, c.z) ^ c.y ^ key0, 0xcd9e8d57u * c.z,
                  xf_mulhi_u32(0xd2511f53u, c.x) ^ c.w ^ key1, 0xd2511f53u * c.x);
  }
  return c;
})"},
    {"xf_philox", R"(i32 xf_philox(i64 seed, i64 position) {
  const u32x4 c = xf_philox_block(seed, position);
  return (i32)((position & 2) ? ((position & 1) ? c.w : c.z) : ((position & 1) ? c.y : c.x));
})"},
};

std::optional<std::string> FindPortable(absl::string_view name) {
  if (name == "xf_report") return "XF_FUNCTION " + ReportFunction();
  const size_t suffix = name.rfind('_') + 1;
  const std::optional<DType> dtype = ParseDType(name.substr(suffix));
  for (const Portable& helper : kPortable) {
    if (helper.name == name) return absl::StrCat("XF_FUNCTION ", helper.text);
    if (!dtype || helper.name != name.substr(0, suffix)) continue;
    return "XF_FUNCTION " +
           absl::StrReplaceAll(helper.text, {{"$N", Name(*dtype)},
                                             {"$T", TypeName(*dtype)},
                                             {"$U", BitsTypeName(*dtype)},
                                             {"$B", absl::StrCat(BitWidth(*dtype))}});
  }
  return std::nullopt;
}

absl::Status Define(absl::string_view source, const Dialect& dialect, std::set<std::string>& seen,
                    std::string& out) {
  for (size_t start = source.find("xf_"); start != source.npos;) {
    size_t end = start;
    while (end < source.size() && (absl::ascii_isalnum(source[end]) || source[end] == '_')) ++end;
    const std::string name(source.substr(start, end - start));
    start = source.find("xf_", end);
    if (!seen.insert(name).second) continue;
    std::optional<std::string> text = dialect.Function(name);
    if (!text) text = FindPortable(name);
    if (!text) return absl::UnimplementedError(absl::StrCat("the dialect has no ", name));
    XF_RETURN_IF_ERROR(Define(*text, dialect, seen, out));
    absl::StrAppend(&out, *text, "\n");
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<std::string> FindFunction(absl::Span<const absl::string_view> definitions,
                                        absl::string_view name) {
  for (absl::string_view text : definitions) {
    const size_t begin = text.find(' ') + 1;
    if (text.substr(begin, text.find('(') - begin) == name) {
      return absl::StrCat("XF_FUNCTION ", text);
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::string> DefineHelpers(absl::string_view source, const Dialect& dialect) {
  std::set<std::string> seen;
  std::string definitions;
  XF_RETURN_IF_ERROR(Define(source, dialect, seen, definitions));
  return definitions;
}

}  // namespace crossfuse::simt
