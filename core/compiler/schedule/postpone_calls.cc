#include <algorithm>
#include <numeric>

#include "compiler/schedule/schedule.h"

namespace crossfuse {
namespace {

constexpr int kMaxMoves = 8;  // Each takes a walk over the plan.

// How much memory a plan holds during each step, counting only what it can give back.
class MemoryProfile {
 public:
  MemoryProfile(const PlanDraft& draft, absl::Span<const int> donated)
      : plan_(draft.plan),
        end_(static_cast<int>(plan_.steps.size())),
        last_(LastUses(plan_)),
        first_read_(last_.size(), end_),
        owner_(last_.size()),
        bytes_(last_.size()),
        fresh_(end_ + 1),
        live_(end_ + 2) {
    std::iota(owner_.begin(), owner_.end(), 0);
    for (int input : donated) live_[0] += bytes_[input] = draft.Bytes(input);
    for (int i = 0; i < end_; ++i) {
      const auto* view = std::get_if<step::View>(&plan_.steps[i]);
      ForEachSlot(plan_, plan_.steps[i], [&](int slot, bool defines) {
        if (!defines) {
          first_read_[slot] = std::min(first_read_[slot], i);
        } else if (view) {
          owner_[slot] = view->base;
          last_[view->base] = std::max(last_[view->base], last_[slot]);
        } else {
          fresh_[i] += bytes_[slot] = draft.Bytes(slot);
        }
      });
      live_[i] += fresh_[i];
    }
    for (size_t slot = 0; slot < last_.size(); ++slot) live_[last_[slot] + 1] -= bytes_[slot];
    std::partial_sum(live_.begin(), live_.end(), live_.begin());
  }

  // The step of a call, and the step before which it should go instead. Nothing if no move helps.
  std::optional<std::pair<int, int>> FindMove() const {
    // The highest step that a move could lower. A higher launch may yet write over a donated input.
    int peak = -1;
    for (int i = 0, reach = -1; i < end_; ++i) {
      reach = std::max(reach, Deadline(i));
      if (reach > i && (peak < 0 || live_[i] > live_[peak])) peak = i;
    }
    // Of the results that only lie in memory at the peak, the largest is put off.
    int from = -1;
    for (int i = 0; i <= peak; ++i) {
      if (Deadline(i) > peak && (from < 0 || fresh_[i] > fresh_[from])) from = i;
    }
    if (from < 0) return std::nullopt;
    std::vector<int> operands;
    for (int slot : CallAt(from)->operands) {
      if (std::ranges::count(operands, owner_[slot]) == 0) operands.push_back(owner_[slot]);
    }
    std::optional<std::pair<int, int>> best;
    double lowest = live_[peak], passed = 0;  // The highest step that the call has moved past.
    for (int to = from + 1, deadline = Deadline(from); to <= deadline; ++to) {
      double held = live_[to];  // The operands now have to last until the call.
      for (int slot : operands) held += last_[slot] < to ? bytes_[slot] : 0;
      const double height = std::max(passed, held - fresh_[to]);
      if (to > peak && height < lowest)
        std::tie(lowest, best) = std::pair(height, std::pair(from, to));
      passed = std::max(passed, held - fresh_[from]);
      if (to < end_ && MayOverwrite(plan_.steps[to], operands)) break;
    }
    return best;
  }

 private:
  const Call* CallAt(int i) const {
    const auto* call = std::get_if<step::Call>(&plan_.steps[i]);
    return call ? &plan_.calls[call->index] : nullptr;
  }

  // The first step that needs a result of this one, or -1 if this one cannot move.
  int Deadline(int i) const {
    if (!CallAt(i) || !CallAt(i)->pure) return -1;
    int deadline = end_;
    for (int slot : CallAt(i)->results) {
      if (slot >= 0) deadline = std::min({deadline, first_read_[slot], last_[slot]});
    }
    return deadline;
  }

  bool MayOverwrite(const Step& step, const std::vector<int>& slots) const {
    const auto* own = std::get_if<step::Launch>(&step);
    if (!own) return false;
    const Launch& launch = plan_.launches[own->index];
    for (int i = 0; i < std::ssize(launch.buffers); ++i) {
      if (launch.Writes(i) && std::ranges::count(slots, launch.buffers[i]) > 0) return true;
    }
    return false;
  }

  const Plan& plan_;
  const int end_;
  // For each slot. A view has no bytes, and keeps its owner alive.
  std::vector<int> last_, first_read_, owner_;
  std::vector<double> bytes_;
  // For each step, and for the end: the bytes that it gives memory to, and all that are alive.
  std::vector<double> fresh_, live_;
};

}  // namespace

void PostponeCalls(PlanDraft& draft, absl::Span<const int> donated) {
  if (std::ranges::none_of(draft.plan.calls, &Call::pure)) return;
  const auto steps = draft.plan.steps.begin();
  for (int moves = 0; moves < kMaxMoves; ++moves) {
    const auto move = MemoryProfile(draft, donated).FindMove();
    if (!move) return;
    std::rotate(steps + move->first, steps + move->first + 1, steps + move->second);
  }
}

}  // namespace crossfuse
