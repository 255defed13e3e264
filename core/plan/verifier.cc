// The rules of plan.h, as code.
#include <algorithm>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/match.h"
#include "crossfuse/device_api/status.h"
#include "plan/plan.h"

namespace crossfuse {
namespace {

class PlanVerifier {
 public:
  explicit PlanVerifier(const Plan& plan) : plan_(plan), states_(plan.slots.size()) {}

  absl::Status Run() {
    if (plan_.inputs != std::ssize(plan_.updated) || plan_.inputs > std::ssize(plan_.slots)) {
      return Invalid("plan: it lacks entries for its ", plan_.inputs, " inputs");
    }
    std::fill_n(states_.begin(), plan_.inputs, State::kLive);
    for (int input : plan_.donated) Has(plan_.updated, input, "input");
    CheckExprs(plan_.call_symbols, plan_.symbols);
    for (const Slot& slot : plan_.slots) CheckLayouts({slot.layout});
    for (const Region& region : plan_.regions) CheckLayouts({region.elements, region.buffer});
    for (size_t i = 0; i < plan_.steps.size() && status_.ok(); ++i) {
      CheckStep(plan_.steps[i]);
      if (!status_.ok()) return WithContext(status_, absl::StrCat("plan: step ", i));
    }
    for (int slot : plan_.outputs) {
      Need(Use(slot, /*defines=*/false) && plan_.slots[slot].visible, "an output is scratch");
    }
    return status_.ok() ? status_ : WithContext(status_, "plan");
  }

 private:
  enum class State { kUndefined, kLive, kFreed };

  // Keeps the first complaint.
  bool Need(bool holds, const auto&... complaint) {
    if (!holds) status_.Update(Invalid(complaint...));
    return holds;
  }
  bool Has(const auto& list, int i, const char* what) {
    return Need(i >= 0 && i < std::ssize(list), "there is no ", what, " ", i);
  }

  void CheckExprs(absl::Span<const Expr> exprs, int64_t symbols) {
    for (const Expr& e : exprs) {
      Walk(e, [&](const Expr& part) {
        if (part.kind() != Expr::Kind::kVar) return;
        Need(part.var().kind == VarKind::kSymbol && part.var().index < symbols, ToString(part),
             " is not one of its symbols");
      });
    }
  }

  void CheckLayouts(absl::Span<const Layout> layouts) {
    for (const auto& [dtype, sizes, strides, offset] : layouts) {
      Need(sizes.size() == strides.size(), ToString(sizes), " has the strides ", ToString(strides));
      for (const auto& exprs : {sizes, strides, {offset}}) CheckExprs(exprs, plan_.symbols);
    }
  }

  bool Use(int slot, bool defines) {
    if (!Has(plan_.slots, slot, "slot")) return false;
    const State state = std::exchange(states_[slot], State::kLive);
    return defines ? Need(state == State::kUndefined, "t", slot, " is given memory twice")
                   : Need(state == State::kLive, "t", slot, " has no memory");
  }

  void CheckStep(const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    const auto* call = std::get_if<step::Call>(&step);
    if (launch && !Has(plan_.launches, launch->index, "launch")) return;
    if (call && !Has(plan_.calls, call->index, "call")) return;
    ForEachSlot(plan_, step, [&](int slot, bool defines) {
      if (Use(slot, defines) && call) Need(plan_.slots[slot].visible, "a call sees scratch");
    });
    if (const auto* free = std::get_if<step::Free>(&step); free && Use(free->slot, false)) {
      states_[free->slot] = State::kFreed;
    }
    if (launch && status_.ok()) CheckLaunch(plan_.launches[launch->index]);
  }

  void CheckLaunch(const Launch& launch) {
    CheckExprs({launch.bytes_read, launch.bytes_written}, plan_.symbols);
    const std::vector<DType> types =
        Match(launch.work, [&](const auto& work) { return CheckWork(work); });
    if (!Need(types.size() == launch.buffers.size(), "it takes ", types.size(), " buffers")) return;
    for (int i = 0; i < std::ssize(types); ++i) {
      const int slot = launch.buffers[i];
      Need(plan_.slots[slot].layout.dtype == types[i], "t", slot, " is not ", Name(types[i]));
      Need(!plan_.offloaded || !plan_.slots[slot].visible, "t", slot, " is in host memory");
      Need(slot >= plan_.inputs || plan_.updated[slot] || !launch.Writes(i), "it writes to t", slot,
           ", which is not an updated input");
    }
  }

  // These return the types of the buffers.
  std::vector<DType> CheckWork(const LibraryMatmul& matmul) {
    CheckLayouts(matmul.matrices);
    std::vector<DType> types;
    for (const Layout& matrix : matmul.matrices) {
      Need(matrix.sizes.size() == 3, "an operand is not a batch of matrices");
      types.push_back(matrix.dtype);
    }
    return types;
  }

  std::vector<DType> CheckWork(const GeneratedKernel& kernel) {
    const Kernel& description = kernel.description;
    status_.Update(Verify(description));
    Need(status_.ok() && kernel.bytes == Serialize(description), "its bytes are another kernel's");
    Need(kernel.symbols.size() == description.symbols.size(), "it lacks its kernel's symbols");
    CheckExprs(kernel.symbols, plan_.symbols);
    std::vector<DType> scalars, types;
    for (int scalar : kernel.scalars) {
      if (Has(plan_.scalars, scalar, "scalar")) scalars.push_back(plan_.scalars[scalar]);
    }
    Need(scalars == description.scalars, "it lacks its kernel's scalars");
    size_t checks = 0;
    for (const Section& section : description.sections) checks += CountChecks(section);
    Need(kernel.checks.empty() || kernel.checks.size() == checks, "it lacks its kernel's checks");
    for (const Check& check : kernel.checks) CheckExprs({check.size}, std::ssize(kernel.symbols));
    for (const Buffer& buffer : description.buffers) types.push_back(buffer.dtype);
    return types;
  }

  const Plan& plan_;
  std::vector<State> states_;
  absl::Status status_;
};

}  // namespace

absl::Status Verify(const Plan& plan) { return PlanVerifier(plan).Run(); }

}  // namespace crossfuse
