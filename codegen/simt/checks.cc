#include "simt/checks.h"

#include <cstddef>

#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

static_assert(kFaultWords == 2 && sizeof(xf_check) == 24 && offsetof(xf_check, value) == 8 &&
                  offsetof(xf_check, message) == 16 && XF_MESSAGE_VALUE == 1 &&
                  XF_MESSAGE_SIZE == 2,
              "xf_report has these numbers");

bool IsNeverZero(const Instr& instr) {
  return (instr.kind == Instr::Kind::kConstant && instr.literal.bits != 0) ||
         (instr.kind == Instr::Kind::kIndex && instr.dtype == DType::kI64 && instr.index.min() > 0);
}

}  // namespace

std::string FailCheck(const Section& section, const Instr& check, const std::string& condition,
                      const std::string& value, const Dialect& dialect, Resources& resources) {
  const bool is_index = check.kind == Instr::Kind::kCheckIndex;
  if (!is_index && IsNeverZero(section.body[check.operands[1]])) return "";
  const int word = is_index ? kIndexFaultWord : kDivisionFaultWord;
  if (!dialect.Function("xf_abort")) return StrCat("if (", condition, ") faults[", word, "] = 1;");
  const uint32_t code = check.tag * kFaultWords + word;
  resources.AddCheck(code, resources.Value(is_index ? check.index : 0, /*wide=*/true));
  const std::string lowest = check.tag == 0 ? "" : StrCat("(", code, "u <= failed)");
  return StrCat("if (", Both(condition, lowest), ") { failed = ", code, "u;",
                is_index ? StrCat(" bad_value = ", value, ";") : "", " }");
}

std::string WithReport(const std::string& body, const Resources& resources) {
  if (resources.checks().empty()) return body;
  std::string size;
  for (const auto& [code, own] : resources.checks()) {
    size = size.empty() ? own : StrCat("failed == ", code, "u ? ", own, " : ", size);
  }
  return StrCat("  u32 failed = ~0u;\n  i64 bad_value = 0;\n", body,
                "  if (failed != ~0u) xf_report(faults, checks, failed, bad_value, ", size, ");\n");
}

// Records are in host memory, where not every device has atomics. They need none, since all who
// write to one write the same size, and any one's value will do.
std::string ReportFunction() {
  return R"(void xf_report(u32* faults, i64* checks, u32 failed, i64 value, u64 size) {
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
  xf_abort(text);
})";
}

}  // namespace crossfuse::simt
