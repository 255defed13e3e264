#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/match.h"
#include "plan/plan.h"

namespace crossfuse {
namespace {

using absl::StrCat;

std::string Slots(const std::vector<int>& slots) {
  return absl::StrJoin(
      slots, "", [](std::string* out, int slot) { *out += slot < 0 ? " _" : StrCat(" t", slot); });
}

std::string Describe(const Launch& launch) {
  std::vector<int> read, written;
  for (int i = 0; i < std::ssize(launch.buffers); ++i) {
    (launch.Writes(i) ? written : read).push_back(launch.buffers[i]);
  }
  return StrCat("launch ", launch.kernel() ? "" : "the library's ", launch.name,
                read.empty() ? "" : " reads", Slots(read), " writes", Slots(written));
}

std::string Describe(const Plan& plan, const Step& step) {
  return Match(
      step, [](step::Allocate s) { return StrCat("allocate t", s.slot); },
      [](step::Reuse s) { return StrCat("reuse t", s.input, " as t", s.slot); },
      [](step::View s) { return StrCat("view t", s.base, " as t", s.slot); },
      [](step::Upload s) { return StrCat("upload t", s.source, " to t", s.slot); },
      [](step::Download s) { return StrCat("download t", s.source, " to t", s.slot); },
      [&](step::Launch s) { return Describe(plan.launches[s.index]); },
      [&](step::Call s) {
        const Call& call = plan.calls[s.index];
        return StrCat("call ", call.name, Slots(call.operands), " ->", Slots(call.results));
      },
      [](step::Free s) { return StrCat("free t", s.slot); });
}

}  // namespace

std::string ToString(const std::vector<Expr>& list) {
  const auto append = [](std::string* out, const Expr& e) { *out += ToString(e); };
  return StrCat("[", absl::StrJoin(list, ", ", append), "]");
}

std::string ToString(const Plan& plan) {
  std::string out;
  for (int slot = 0; slot < std::ssize(plan.slots); ++slot) {
    const auto& [dtype, sizes, strides, offset] = plan.slots[slot].layout;
    absl::StrAppend(&out, "  t", slot, ": ", Name(dtype), ToString(sizes), " strides ",
                    ToString(strides), offset == 0 ? "" : " offset " + ToString(offset),
                    slot < plan.inputs ? " input" : "", plan.slots[slot].visible ? "" : " scratch",
                    "\n");
  }
  for (const Step& step : plan.steps) absl::StrAppend(&out, "  ", Describe(plan, step), "\n");
  return StrCat(out, "  return", Slots(plan.outputs), "\n");
}

}  // namespace crossfuse
